"""Finding a wrong number: the error against eager, op by op."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from npu_codegen.ir.graph import origins_of
from npu_codegen.passes.simplify import simplify
from torch_npu_backend._api.one_call import call_once, in_eager, written_inputs
from torch_npu_backend._api.quantization.losses import LayerLoss, format_losses, layer_losses
from torch_npu_backend._base import tables
from torch_npu_backend._base.options import Options, read_options
from torch_npu_backend._base.quantized_ops import QUANTIZE
from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._base.uncompiled import Uncompiled, format_uncompiled
from torch_npu_backend._compile.job import Purpose
from torch_npu_backend._compile.pipeline import compile_graph
from torch_npu_backend._devices import choose_device, open_device
from torch_npu_backend._devices.contract import keep_saturated
from torch_npu_backend._frontend import nodes
from torch_npu_backend._frontend.capture import AtenGraph
from torch_npu_backend._frontend.partition import Region, partition
from torch_npu_backend._frontend.placement import place
from torch_npu_backend._frontend.quantized import schemes
from torch_npu_backend._frontend.regions import lower_region
from torch_npu_backend._frontend.symbols import Sizes, examples_of
from torch_npu_backend._run.agreement import (
    FULL_TOLERANCE,
    HALF_TOLERANCE,
    MASK,
    differences,
    largest_error,
    magnitudes,
)
from torch_npu_backend._run.replay import copied

SHOWN, SHOWN_AFTER = 20, 4  # ops in all, and after the first mismatch
NOTHING_COMPARED = "No op was compared: torch.compile traced none that computes a tensor."


@dataclass(frozen=True)
class OpError:
    op: str
    source: str
    module: str
    error: float  # the largest, over eager's largest value; it includes what earlier ops passed on
    mismatch: bool
    snr_db: float  # eager's power over that of the difference; infinite if they are equal
    eager_range: tuple[float, float]  # the least and the greatest value
    device_range: tuple[float, float]


@dataclass(frozen=True)
class Comparison:
    ops: list[OpError]  # in order of execution
    layers: list[LayerLoss] = field(default_factory=list)  # quantized ones, the worst first
    uncompiled: list[Uncompiled] = field(default_factory=list)
    cpu_modules: Sequence[str] = ()  # as in the options

    @property
    def first_mismatch(self) -> OpError | None:
        return next((op for op in self.ops if op.mismatch), None)

    def __str__(self) -> str:
        losses = [format_losses(self.layers)] if self.layers else []
        return "\n\n".join([self._format_ops(), *losses, *format_uncompiled(self.uncompiled)])

    def _format_ops(self) -> str:
        if not self.ops:
            return NOTHING_COMPARED
        first = self.first_mismatch
        if first is None:
            worst = sorted(range(len(self.ops)), key=lambda at: self.ops[at].snr_db)
            shown, which = [self.ops[at] for at in sorted(worst[:SHOWN])], "with the most noise"
        else:
            end = max(self.ops.index(first) + 1 + SHOWN_AFTER, SHOWN)
            shown, which = self.ops[end - SHOWN : end], "around the first mismatch"
        headers = ("op", "module", "source", "eager's range", "device's", "SNR dB", "error", "")
        formats = ("",) * 5 + (".0f", ".1e")
        parts = [tables.table(list(map(_row, shown)), headers, SHOWN, floatfmt=formats)]
        if len(shown) < len(self.ops):
            parts[0] += f"\nThese are the {len(shown)} of {len(self.ops)} ops {which}."
        parts.append(self._advice(first) if first else "No op departs from eager.")
        return "\n\n".join(parts)

    def _advice(self, first: OpError) -> str:
        where, option = "", f"cpu_ops=[{first.op!r}]"
        if first.module:
            modules = list(dict.fromkeys([*self.cpu_modules, first.module]))
            where, option = f" in {first.module}", f"cpu_modules={modules!r}"
        return (
            f"The first op to depart from eager is {first.op}{where} at {first.source}.\n"
            f"To keep it off the device, set {option}."
        )


def _row(op: OpError) -> tuple[Any, ...]:
    names = tables.shortened(tables.short_op(op.op), 20), tables.shortened(op.module, 32), op.source
    ranges = (f"{low:.3g} to {high:.3g}" for low, high in (op.eager_range, op.device_range))
    return *names, *ranges, op.snr_db, op.error, "mismatch" * op.mismatch


def compare(
    model: Callable[..., Any],
    *args: Any,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Call `model` once without gradients, running each graph in eager and on the device."""
    model, chosen, errors = in_eager(model), read_options(options), []
    layers = layer_losses(model, args, kwargs or {})

    def run_graph(graph: AtenGraph, arguments: list[Any]) -> Any:
        result, found = _run_both(graph, arguments, chosen, tolerance)
        errors.extend(found)
        return result

    left = call_once(model, args, kwargs or {}, chosen, run_graph)
    if not errors:
        warnings.warn(f"npu.compare: {NOTHING_COMPARED}", stacklevel=2)
    return Comparison(errors, layers, left, chosen.cpu_modules)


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
    with torch.random.fork_rng(devices=[]), keep_saturated():
        torch.set_rng_state(generator)
        showing = replace(graph, module=_returning(graph.module, shown))
        got = compile_graph(showing, options, Purpose.compare)(copies)

    errors = []
    for node, ours in zip(shown, got, strict=True):
        origin = nodes.origin_of(node.all_input_nodes[0] if nodes.is_item(node) else node)
        narrow = narrow or ours.dtype in (torch.float16, torch.bfloat16)
        limit = (HALF_TOLERANCE if narrow else FULL_TOLERANCE) if tolerance is None else tolerance
        error, want = largest_error(ours, eager.env[node]), eager.env[node]
        figures = error > limit, _signal_to_noise(ours, want), _range(want), _range(ours)
        errors.append(OpError(origin.op, origin.source, origin.module, error, *figures))
    return result, errors


def _signal_to_noise(got: torch.Tensor, want: torch.Tensor) -> float:
    noise = float(differences(got, want).double().square().sum())
    if not noise:
        return math.inf
    ratio = float(magnitudes(want).double().square().sum()) / noise if noise < math.inf else 0
    return 10 * math.log10(ratio) if ratio else -math.inf


def _range(tensor: torch.Tensor) -> tuple[float, float]:
    """Of a complex tensor's magnitudes."""
    values = tensor.abs() if tensor.is_complex() else tensor
    return (float(values.min()), float(values.max())) if values.numel() else (0.0, 0.0)


def _comparable(module: fx.GraphModule, options: Options) -> list[fx.Node]:
    """The tensors that ops compute. Those inside a pattern that is compiled whole, such as the
    squares of an RMS norm, never exist on the device, and might overflow if asked for."""
    device = open_device(DEFAULT, options)
    placement = place(module, device, options, None)
    examples = examples_of(placement.sources)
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
    return tensor.is_floating_point() and bool((tensor < MASK).any())
