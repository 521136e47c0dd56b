"""From a model to one functional ATen graph, of the kind that `torch.compile` hands the backend."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.values import SYMBOLIC
from torch_npu_backend._frontend.assignments import keeping_assignments
from torch_npu_backend._frontend.capture import tracing_rules
from torch_npu_backend._frontend.example import Example, require_plain
from torch_npu_backend._frontend.expressions import conditions_on, expression_of, spec_of
from torch_npu_backend._frontend.holders import tracing_holders
from torch_npu_backend._frontend.lower import WRITE_INPUT
from torch_npu_backend._frontend.nodes import value_of
from torch_npu_backend._frontend.symbols import Source
from torch_npu_backend._run import structure
from torch_npu_backend._run.arguments import Input, Signature, Symbol
from torch_npu_backend._run.expressions import Expr
from torch_npu_backend._run.plan import input_name

WRITES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


@dataclass(frozen=True)
class Traced:
    module: fx.GraphModule  # its output is the leaves of the model's result
    weights: dict[int, tuple[str, torch.Tensor]]  # by position among the graph's inputs
    sources: dict[sympy.Symbol, Source]
    signature: Signature
    example: Example
    written: list[torch.Tensor]  # the weights that it writes to
    replaced: dict[str, torch.Tensor]  # by assignments that a package can't repeat

    def reads(self, tensor: torch.Tensor) -> bool:
        inputs = self.module.graph.find_nodes(op="placeholder")
        used = (weight for at, (_, weight) in self.weights.items() if _is_read(inputs[at]))
        return any(weight.untyped_storage() is tensor.untyped_storage() for weight in used)


def _is_read(node: fx.Node) -> bool:
    """Being overwritten is no read."""
    overwrites = (WRITE_INPUT, torch.ops.aten.copy.default)
    return any(user.target not in overwrites or user.args[1] is node for user in node.users)


def trace(example: Example) -> Traced:
    positional = _positional_names(example.module, example.args, example.kwargs)
    with keeping_assignments(example.module) as lost, tracing_holders(example.module) as replaced:
        program = _export(example)
    replaced |= {path: attribute.tensor for path, attribute in lost.items()}
    graph = program.graph_module.graph
    state = {**program.state_dict, **program.constants}
    weights, inputs, by_name = {}, {}, {}
    specs = zip(
        graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    for position, (node, spec) in enumerate(specs):
        if spec.kind is InputKind.USER_INPUT:
            inputs[node] = input_name(position)
        elif isinstance(tensor := state.get(str(spec.target)), torch.Tensor):
            require_plain(f"the weight {spec.target!r}", tensor)
            weights[position] = str(spec.target), tensor.detach()
        else:
            raise UnsupportedError(f"a package can't hold {spec.target or node.name}: not a tensor")
        by_name[spec.target or node.name] = node
    written = _write_back(program, by_name)
    program.graph_module.recompile()

    given, named = program.call_spec.in_spec.children()
    names = [*positional[: len(example.args)], *named.context]
    trees = map(structure.describe, [*given.children(), *named.children()])
    arguments = dict(zip(names, trees, strict=True))
    labels = [label for name in names for label in structure.leaf_names(arguments[name], name)]
    sources, symbols = _symbols(list(inputs), program.range_constraints, example)
    signature = Signature(
        positional,
        arguments,
        [
            _input(n, inputs[n], label, n in written)
            for n, label in zip(inputs, labels, strict=True)
        ],
        symbols,
        _conditions(list(inputs), sources),
        structure.describe(program.call_spec.out_spec),
    )
    placeholders = graph.find_nodes(op="placeholder")
    state_written = [tensor for at, (_, tensor) in weights.items() if placeholders[at] in written]
    return Traced(
        program.graph_module, weights, sources, signature, example, state_written, replaced
    )


def _positional_names(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[str]:
    signature = inspect.signature(module.forward)
    signature.bind(*args, **kwargs)  # raises as the model would
    names: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}[{index}]" for index in range(len(args) - len(names))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    return names


def _export(example: Example) -> Any:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        tracing_rules() as decompositions,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's own use of it
        try:
            program = torch.export.export(
                example.module, example.args, example.kwargs, dynamic_shapes=example.dynamic_shapes
            )
            # Split only what eager itself splits, as AOTAutograd does for torch.compile.
            table = {
                op: torch_private.composite_decomposition(op)
                for op in torch_private.composite_ops()
            }
            return program.run_decompositions(table | decompositions)
        except Exception as error:  # torch.export's errors have no narrower base
            raise UnsupportedError(f"torch.export can't trace the model: {error}") from error


def _write_back(program: Any, inputs: Mapping[str, fx.Node]) -> set[fx.Node]:
    """torch.export returns the new values of what the model writes to. Make them writes again."""
    graph = program.graph_module.graph
    output, results, written = graph.output_node(), [], set()
    for spec, value in zip(program.graph_signature.output_specs, output.args[0], strict=True):
        if spec.kind in WRITES:
            target = inputs[spec.target]
            with graph.inserting_before(output):
                write = graph.call_function(WRITE_INPUT, (target, value))
            write.meta = value.meta | {"val": value_of(target)}
            written.add(target)
        elif spec.kind is OutputKind.USER_OUTPUT:
            results.append(value)
    output.args = (tuple(results),)
    return written


def _input(node: fx.Node, name: str, label: str, written: bool) -> Input:
    if isinstance(value := value_of(node), torch.Tensor):
        return Input(name, label, spec_of(value), written)
    return Input(name, label, None, value=expression_of(value), is_size=isinstance(value, SYMBOLIC))


def _sizes(node: fx.Node) -> list[tuple[int | None, torch.SymInt]]:
    value = value_of(node)
    found = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
    return [(axis, size) for axis, size in found if isinstance(size, torch.SymInt)]


def _symbols(
    inputs: list[fx.Node], ranges: Mapping[sympy.Expr, Any], example: Example
) -> tuple[dict[sympy.Symbol, Source], dict[str, Symbol]]:
    """Each symbol is read from a size that is `scale * symbol + offset`."""
    sources, entries = {}, {}
    axes = _dynamic_axes(inputs, example)
    for position, node in enumerate(inputs):
        for axis, size in _sizes(node):
            expr = size.node.expr
            if len(expr.free_symbols) != 1 or (symbol := min(expr.free_symbols)) in sources:
                continue
            scale, offset = sympy.expand(expr).coeff(symbol), expr.subs(symbol, 0)
            if not scale.is_Integer or sympy.expand(scale * symbol + offset - expr) != 0:
                continue
            traced = size.node.shape_env.var_to_range[symbol]
            bounds = ranges.get(symbol) or traced
            value = int((size.node.hint - offset) // scale)
            lower = int(max(bounds.lower, traced.lower, 1))
            own = [(expr, least) for expr, least in axes if expr.free_symbols == {symbol}]
            sources[symbol] = Source(node, None if axis is None else "size", axis or 0, value)
            smallest, least = _lower_bounds(symbol, min(lower, value), value, own)
            most = int(bounds.upper) if isinstance(bounds.upper, sympy.Integer) else None
            entry = Symbol(position, axis, int(scale), int(offset), smallest, least, most)
            entries[symbol.name] = entry
    return sources, entries


def _dynamic_axes(inputs: list[fx.Node], example: Example) -> list[tuple[sympy.Expr, int]]:
    """The size of each dynamic axis, and the least that its `Dim` allows."""
    sizes = {
        (position, axis): size.node.expr
        for position, node in enumerate(inputs)
        for axis, size in _sizes(node)
        if axis is not None
    }
    least: dict[tuple[int | None, int | None], Any] = {}
    if sizes:
        example.map_dims(lambda at, axis, dim: least.update({(at, axis): getattr(dim, "min", 1)}))
    return [(expr, least.get(place) or 1) for place, expr in sizes.items()]


def _lower_bounds(
    symbol: sympy.Symbol, lower: int, example: int, axes: list[tuple[sympy.Expr, int]]
) -> tuple[int, int]:
    """The least value that the symbol may have, and the least that this trace holds for.

    Tracing assumes 2 or more of each dynamic axis, and of each symbol that one is made of.
    """
    if not axes:
        return lower, lower
    values = range(min(2, example), example)
    assumed = next((v for v in values if all(e.subs(symbol, v) >= 2 for e, _ in axes)), example)
    if lower > assumed:  # the model or a Dim has asked for more
        return lower, lower
    allowed = (v for v in range(1, assumed) if all(e.subs(symbol, v) >= n for e, n in axes))
    return next(allowed, assumed), assumed


def _conditions(inputs: list[fx.Node], sources: Mapping[sympy.Symbol, Source]) -> list[Expr]:
    """What tracing assumed of the sizes, beyond their ranges."""
    sizes = [size for node in inputs for _, size in _sizes(node)]
    if not sizes:
        return []
    axes = (size.node.expr for node in inputs for axis, size in _sizes(node) if axis is not None)
    at_least_two = [sympy.Ge(expr, 2) for expr in axes if not expr.is_Symbol]
    return conditions_on(sources.keys(), sizes[0].node.shape_env, at_least_two)
