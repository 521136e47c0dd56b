"""From a model to one functional ATen graph, of the kind that `torch.compile` hands the backend."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from torch_npu_backend._errors import UnsupportedError
from torch_npu_backend._frontend.faithful import faithful_tracing
from torch_npu_backend._frontend.lower import WRITE_INPUT
from torch_npu_backend._frontend.nodes import SYMBOLIC, value_of, why_not_plain
from torch_npu_backend._frontend.ops import foreach
from torch_npu_backend._frontend.quantized import pt2e
from torch_npu_backend._frontend.symbols import Source
from torch_npu_backend._packages import structure
from torch_npu_backend._packages.expressions import Json, encode
from torch_npu_backend._packages.weights import dtype_name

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
    signature: Json


def trace(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Traced:
    module = _as_module(model)
    positional = _positional_names(module, args, kwargs)
    program = _export(module, args, kwargs, dynamic_shapes)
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
            _require_plain(f"the weight {spec.target!r}", tensor)
            weights[position] = str(spec.target), tensor.detach()
        else:
            raise UnsupportedError(f"a package can't hold {spec.target or node.name}: not a tensor")
        by_name[spec.target or node.name] = node
    written = _write_back(program, by_name)
    program.graph_module.recompile()

    given, named = program.call_spec.in_spec.children()
    names = [*positional[: len(args)], *named.context]
    trees = map(structure.describe, [*given.children(), *named.children()])
    arguments = dict(zip(names, trees, strict=True))
    labels = [label for name in names for label in structure.leaf_names(arguments[name], name)]
    sources, symbols = _symbols(list(inputs), program.range_constraints, dynamic_shapes)
    signature = {
        "positional": positional,
        "arguments": arguments,
        "inputs": [
            {"name": inputs[node], "label": label} | _input(node, written)
            for node, label in zip(inputs, labels, strict=True)
        ],
        "symbols": symbols,
        "conditions": _conditions(list(inputs), sources),
        "result": structure.describe(program.call_spec.out_spec),
    }
    return Traced(program.graph_module, weights, sources, signature)


def _as_module(model: Callable[..., Any]) -> torch.nn.Module:
    model = getattr(model, "_orig_mod", model)  # the module under torch.compile's wrapper
    if isinstance(model, torch.nn.Module):
        return model
    module = torch.nn.Module()
    if isinstance(model, types.BuiltinFunctionType):  # such as torch.tanh, which has no signature
        module.forward = lambda *args, **kwargs: model(*args, **kwargs)
    else:
        module.forward = _named_forward(model) if isinstance(model, types.FunctionType) else model
    return module


def _named_forward(function: types.FunctionType) -> Callable[..., Any]:
    """torch.export records source lines only in functions of that name."""
    code, defaults = function.__code__.replace(co_name="forward"), function.__defaults__
    copy = types.FunctionType(code, function.__globals__, None, defaults, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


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


def _export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Any:
    # Imported here, because they bring in Dynamo, which loading a package doesn't need.
    from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia

    def example(tensor: torch.Tensor) -> torch.Tensor:
        """A copy has no gaps, and one tensor given twice would be traced as one input."""
        _require_plain("an argument", tensor)
        return tensor.detach().clone()

    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        faithful_tracing(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's own use of it
        args, kwargs = pytree.tree_map_only(torch.Tensor, example, (args, dict(kwargs)))
        try:
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
            # Split only what eager itself splits, as AOTAutograd does for torch.compile.
            table = {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops()}
            return program.run_decompositions(
                table | foreach.decompositions() | pt2e.decompositions()
            )
        except Exception as error:  # torch.export's errors have no narrower base
            raise UnsupportedError(f"torch.export can't trace the model: {error}") from error


def _require_plain(what: str, tensor: torch.Tensor) -> None:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized:
        raise UnsupportedError(f"{what} can't go in a package: {why_not_plain(tensor)}")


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


def input_name(position: int) -> str:
    return f"input{position}"


def _input(node: fx.Node, written: set[fx.Node]) -> Json:
    value = value_of(node)
    if not isinstance(value, torch.Tensor):
        return {"size" if isinstance(value, SYMBOLIC) else "constant": encode(value)}
    return describe_tensor(value) | {"written": node in written}


def describe_tensor(tensor: torch.Tensor) -> Json:
    layout = {"shape": encode(tensor.shape), "strides": encode(tensor.stride())}
    return {"dtype": dtype_name(tensor.dtype), **layout}


def _sizes(node: fx.Node) -> list[tuple[int | None, torch.SymInt]]:
    value = value_of(node)
    found = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
    return [(axis, size) for axis, size in found if isinstance(size, torch.SymInt)]


def _symbols(
    inputs: list[fx.Node], ranges: Mapping[sympy.Expr, Any], dynamic_shapes: Any
) -> tuple[dict[sympy.Symbol, Source], Json]:
    """Each symbol is read from a size that is `scale * symbol + offset`."""
    sources, entries = {}, {}
    # Tracing assumes sizes of 2 or more, and gives that as the bound where the user gave none.
    # 1 is common, and torch.export lets it take the same path.
    roots = (getattr(dim, "root", dim) for dim in pytree.tree_leaves(dynamic_shapes))
    two_is_meant = any(getattr(dim, "min", 0) == 2 for dim in roots)
    for position, node in enumerate(inputs):
        for axis, size in _sizes(node):
            expr = size.node.expr
            if len(expr.free_symbols) != 1 or (symbol := min(expr.free_symbols)) in sources:
                continue
            scale, offset = sympy.expand(expr).coeff(symbol), expr.subs(symbol, 0)
            if not scale.is_Integer or sympy.expand(scale * symbol + offset - expr) != 0:
                continue
            bounds = ranges.get(symbol) or size.node.shape_env.var_to_range[symbol]
            low = int(bounds.lower) if bounds.lower >= (2 if two_is_meant else 3) else 1
            example = int((size.node.hint - offset) // scale)
            sources[symbol] = Source(node, None if axis is None else "size", axis or 0, example)
            entries[symbol.name] = {
                **{"input": position, "axis": axis, "scale": int(scale), "offset": int(offset)},
                "min": min(low, example),
                "max": int(bounds.upper) if isinstance(bounds.upper, sympy.Integer) else None,
            }
    return sources, entries


def _conditions(inputs: list[fx.Node], sources: Mapping[sympy.Symbol, Source]) -> Json:
    """What tracing assumed of the sizes, beyond their ranges."""
    sizes = [size for node in inputs for _, size in _sizes(node)]
    if not sizes:
        return []
    environment = sizes[0].node.shape_env
    guards = dict.fromkeys(environment.replace(guard.expr) for guard in environment.guards)
    return [encode(g) for g in guards if g.free_symbols and g.free_symbols <= sources.keys()]
