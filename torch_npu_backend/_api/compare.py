"""Finding a wrong number: the error against eager, op by op."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tabulate import tabulate
from torch import fx

from npu_codegen.ir.graph import origins_of
from npu_codegen.passes.simplify import simplify
from torch_npu_backend._api.one_call import call_once, uncompiled, written_inputs
from torch_npu_backend._api.quantization.losses import LayerLoss, format_losses, layer_losses
from torch_npu_backend._api.quantization.scales import MASKED
from torch_npu_backend._base.options import Options, read_options
from torch_npu_backend._base.quantized_ops import QUANTIZE
from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._base.report import records
from torch_npu_backend._compile.pipeline import compile_graph
from torch_npu_backend._devices import choose_device, open_device
from torch_npu_backend._devices.contract import keep_saturated
from torch_npu_backend._frontend import nodes
from torch_npu_backend._frontend.capture import AtenGraph
from torch_npu_backend._frontend.partition import Region, partition
from torch_npu_backend._frontend.placement import place
from torch_npu_backend._frontend.quantized import schemes
from torch_npu_backend._frontend.regions import lower_region
from torch_npu_backend._frontend.symbols import Sizes
from torch_npu_backend._run.agreement import FULL_TOLERANCE, HALF_TOLERANCE, largest_error
from torch_npu_backend._run.replay import copied

NOTHING_COMPARED = "No op was compared: torch.compile traced none that computes a tensor."


@dataclass(frozen=True)
class OpError:
    op: str
    source: str
    module: str
    error: float  # the largest, over eager's largest value; it includes what earlier ops passed on
    mismatch: bool


@dataclass(frozen=True)
class Comparison:
    ops: list[OpError]  # in order of execution
    layers: list[LayerLoss] = field(default_factory=list)  # quantized ones, the worst first

    @property
    def first_mismatch(self) -> OpError | None:
        return next((op for op in self.ops if op.mismatch), None)

    def __str__(self) -> str:
        losses = [format_losses(self.layers)] if self.layers else []
        return "\n\n".join([self._format_ops(), *losses])

    def _format_ops(self) -> str:
        if not self.ops:
            return NOTHING_COMPARED
        rows = [(o.op, o.module, o.source, o.error, "mismatch" * o.mismatch) for o in self.ops]
        table = tabulate(rows, ("op", "module", "source", "error", ""), floatfmt=".1e")
        if (first := self.first_mismatch) is None:
            return f"{table}\n\nNo op departs from eager."
        return (
            f"{table}\n\nThe first op to depart from eager is {first.op} at {first.source}. "
            f"To keep it off the device, set cpu_ops=[{first.op!r}]."
        )


def compare(
    model: Callable[..., Any],
    *args: Any,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Call `model` once without gradients, running each graph in eager and on the device."""
    model, chosen, errors = uncompiled(model), read_options(options), []
    layers = layer_losses(model, args, kwargs or {})

    def run_graph(graph: AtenGraph, arguments: list[Any]) -> Any:
        result, found = _run_both(graph, arguments, chosen, tolerance)
        errors.extend(found)
        return result

    call_once(model, args, kwargs or {}, run_graph)
    if not errors:
        warnings.warn(f"npu.compare: {NOTHING_COMPARED}", stacklevel=2)
    return Comparison(errors, layers)


def _run_both(
    graph: AtenGraph, arguments: list[Any], options: Options, tolerance: float | None
) -> tuple[Any, list[OpError]]:
    """Eager's result, and the errors."""
    copies = copied(arguments, written_inputs(graph.module))

    generator = torch.get_rng_state()
    eager = fx.Interpreter(graph.module, garbage_collect_values=False)
    result = eager.run(*arguments)

    device = choose_device(options)
    narrow = device.narrows()
    shown = [
        node
        for node in _comparable(graph.module, options)
        if not (device.target.computes_in_float16 and narrow and _is_mask(eager.env[node]))
    ]
    # A sum in another order can round to the next integer.
    narrow = narrow or bool(graph.module.graph.find_nodes(op="call_function", target=QUANTIZE))
    known = len(records)
    with torch.random.fork_rng(devices=[]), keep_saturated():
        torch.set_rng_state(generator)
        showing = replace(graph, module=_returning(graph.module, shown))
        got = compile_graph(showing, options, tried=False)(copies)
    del records[known:]  # this is not the program that the user would run

    errors = []
    for node, ours in zip(shown, got, strict=True):
        origin = nodes.origin_of(node.all_input_nodes[0] if nodes.is_item(node) else node)
        narrow = narrow or ours.dtype in (torch.float16, torch.bfloat16)
        limit = (HALF_TOLERANCE if narrow else FULL_TOLERANCE) if tolerance is None else tolerance
        error = largest_error(ours, eager.env[node])
        errors.append(OpError(origin.op, origin.source, origin.module, error, error > limit))
    return result, errors


def _comparable(module: fx.GraphModule, options: Options) -> list[fx.Node]:
    """The tensors that ops compute. Those inside a pattern that is compiled whole, such as the
    squares of an RMS norm, never exist on the device, and might overflow if asked for."""
    device = open_device(DEFAULT, options)
    placement = place(module, device, options, None)
    examples = {symbol: source.example for symbol, source in placement.sources.items()}
    vanished = set()
    for region in partition(placement, 1):
        if isinstance(region, Region):
            graph = lower_region(region, placement, device.refusal, Sizes(examples))
            vanished |= {o.name for o in set(origins_of(graph)) - set(origins_of(simplify(graph)))}

    def computes(node: fx.Node) -> bool:
        op = node.all_input_nodes[0] if nodes.is_item(node) else node
        shows = op.name not in vanished and "empty" not in nodes.op_name(op)
        shows = shows and not schemes.stays_integer(op)
        return (
            shows and op.op == "call_function" and not nodes.is_view(op) and not nodes.mutates(op)
        )

    tensors = (n for n in module.graph.nodes if isinstance(nodes.value_of(n), torch.Tensor))
    return [n for n in tensors if computes(n) and not nodes.why_not_plain(nodes.value_of(n))]


def _returning(module: fx.GraphModule, results: list[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.graph_copy(module.graph, copies)
    graph.output([copies[node] for node in results])
    return fx.GraphModule(module, graph)


def _is_mask(tensor: torch.Tensor) -> bool:
    """An NPU holds masks in its own way, so they are judged by the softmax that follows."""
    return tensor.is_floating_point() and bool((tensor < MASKED).any())
