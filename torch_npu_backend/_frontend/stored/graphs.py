"""An ATen graph as JSON, with as much of each node's `meta` as compiling reads."""

import json
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.artifact import Data
from torch_npu_backend._base.errors import PackageError
from torch_npu_backend._base.values import SYMBOLIC
from torch_npu_backend._frontend import nodes
from torch_npu_backend._frontend.stored.values import (
    Unstorable,
    exact_tree,
    from_plain,
    from_tree,
    to_plain,
)
from torch_npu_backend._frontend.symbols import PYTHON_TYPES
from torch_npu_backend._run.expressions import Json, torch_constant

GRAPH = "graph.json"  # the other files are the bytes of constants
ARITHMETIC = {"operator": operator, "math": math, "torch": torch}  # where functions of sizes are
SYMBOLIC_TYPES = {kind.__name__: kind for kind in SYMBOLIC}


def write_graph(
    module: fx.GraphModule, environment: ShapeEnv, symbols: Mapping[str, sympy.Symbol]
) -> tuple[dict[str, Data], list[nodes.Stack], list[sympy.Symbol]]:
    """The files, the stacks of modules that they refer to by number, and the symbols in them."""
    writer = _Writer({name: symbol for name, symbol in symbols.items() if symbol.is_integer})
    rows = list(map(writer.row, module.graph.nodes))
    used = sorted(writer.used, key=str)
    replaced = dict.fromkeys(environment.replace(guard.expr) for guard in environment.guards)
    guards = [g for g in replaced if g.free_symbols and g.free_symbols <= writer.used]
    content = {
        "symbols": {symbol.name: _limits(symbol, environment) for symbol in used},
        "guards": [exact_tree(guard, symbols) for guard in guards],
        "sizes": writer.sizes,
        "layouts": list(writer.layouts),
        "nodes": rows,
    }
    return {GRAPH: json.dumps(content).encode(), **writer.constants}, list(writer.stacks), used


def _limits(symbol: sympy.Symbol, environment: ShapeEnv) -> list[int | None]:
    """Its value in tracing, the least, and the greatest."""
    known = environment.var_to_range[symbol]
    numbers = environment.backed_var_to_val[symbol], known.lower, known.upper
    return [int(n) if isinstance(n, sympy.Integer) else None for n in numbers]


class _Writer:
    """Nodes have few distinct sizes, layouts and stacks, so each is written once."""

    def __init__(self, symbols: Mapping[str, sympy.Symbol]) -> None:
        self._symbols = symbols
        self._numbers: dict[Any, str] = {}
        self.used: set[sympy.Symbol] = set()
        self.sizes: dict[str, Json] = {}
        self.layouts: dict[tuple[Any, ...], int] = {}
        self.stacks: dict[nodes.Stack, int] = {}
        self.constants: dict[str, Data] = {}

    def row(self, node: fx.Node) -> Json:
        meta = {nodes.SOURCE: nodes.source_of(node), nodes.CALLED: nodes.called_as(node)}
        meta |= {nodes.NAME: node.meta[nodes.NAME]} if nodes.NAME in node.meta else {}
        stack = self.stacks.setdefault(nodes.module_stack(node), len(self.stacks))
        target, arguments = self._target(node), to_plain([node.args, node.kwargs])
        return [
            node.op,
            node.name,
            target,
            arguments,
            self._value(nodes.value_of(node)),
            stack,
            meta,
        ]

    def _target(self, node: fx.Node) -> Json:
        target = node.target
        if node.op == "get_attr":
            constant = nodes.attribute_of(node)
            if type(constant) is not torch.Tensor or nodes.why_not_plain(constant):
                raise Unstorable(f"it holds {target}, which is control flow or no plain tensor")
            if constant.stride() != torch.empty(constant.shape, device="meta").stride():
                raise Unstorable(f"it holds the constant {target}, which is not contiguous")
            data = constant.detach().view(-1).view(torch.uint8).numpy().tobytes()
            self.constants[str(target)] = data
            return [target, to_plain([constant.shape, constant.dtype])]
        if isinstance(target, str):
            return target
        if isinstance(target, torch_private.OpOverload):
            return str(target).split(".")
        name = getattr(target, "__name__", "")
        for owner, functions in ARITHMETIC.items():
            if vars(functions).get(name) is target and (owner != "torch" or "sym_" in name):
                return [owner, name]
        raise Unstorable(f"it calls {nodes.op_name(node)}, which is no plain op")

    def _value(self, value: Any) -> Json:
        if isinstance(value, tuple | list):
            return [type(value).__name__, list(map(self._value, value))]
        if isinstance(value, SYMBOLIC):
            return ["size", self._size(value)]
        if not isinstance(value, torch.Tensor):
            return ["plain", to_plain(value)]
        if reason := nodes.why_not_plain(value):
            raise Unstorable(reason)
        sizes = value.untyped_storage().nbytes(), value.storage_offset(), *value.shape
        layout = str(value.dtype), *map(self._size, (*sizes, *value.stride()))
        return ["tensor", self.layouts.setdefault(layout, len(self.layouts))]

    def _size(self, size: Any) -> int | str:
        """A number, or the name of an entry of `sizes`."""
        if isinstance(size, int):
            return size
        expr = sympy.sympify(size.node.expr) if isinstance(size.node.expr, int) else size.node.expr
        if (key := (type(size), expr)) not in self._numbers:
            name = self._numbers[key] = str(len(self._numbers))
            tree = exact_tree(expr, self._symbols)
            self.sizes[name] = [type(size).__name__, tree, to_plain(size.node.hint)]
            self.used |= expr.free_symbols
        return self._numbers[key]


def read_graph(
    files: Mapping[str, Data], stacks: Sequence[nodes.Stack], symbols: Mapping[str, sympy.Symbol]
) -> fx.GraphModule:
    """Its sizes get a shape environment of their own, and the values that they had in tracing."""
    content = json.loads(bytes(files[GRAPH]))
    environment = _environment(content, symbols)
    sizes = {}
    for name, (kind_name, tree, hint) in content["sizes"].items():
        kind, expr = SYMBOLIC_TYPES[kind_name], from_tree(tree, symbols)
        sizes[name] = kind(SymNode(expr, environment, PYTHON_TYPES[kind], from_plain(hint, {})))
    mode = torch_private.fake_tensor.FakeTensorMode(shape_env=environment)
    with environment.suppress_guards():
        tensors = [
            _fake(mode, dtype, *(sizes.get(size, size) for size in rest))
            for dtype, *rest in content["layouts"]
        ]

    def value(kind: str, data: Json) -> Any:
        if kind in ("tensor", "size"):
            return tensors[data] if kind == "tensor" else sizes[data]
        if kind == "plain":
            return from_plain(data, {})
        return (tuple if kind == "tuple" else list)(value(*item) for item in data)

    graph, constants = fx.Graph(), {}
    made: dict[str, fx.Node] = {}
    for op, name, target, arguments, traced, stack, meta in content["nodes"]:
        if op == "get_attr":
            target, layout = target
            constants[target] = _constant(files[target], *from_plain(layout, {}))
        elif op == "call_function":
            target = _function(*target)
        args, kwargs = from_plain(arguments, made)
        node = made[name] = graph.create_node(op, target, args, kwargs, name)
        node.meta = meta | {"val": value(*traced), nodes.STACK: stacks[stack]}
    return torch_private.LazyGraphModule(constants, graph)  # nothing calls it, so it needs no code


def _environment(content: Json, symbols: Mapping[str, sympy.Symbol]) -> ShapeEnv:
    environment, infinity = ShapeEnv(), torch_private.int_oo
    for name, (hint, least, most) in content["symbols"].items():
        symbol = symbols[name]
        environment.add_backed_var_to_val(symbol, hint)
        environment.var_to_sources[symbol] = [torch_private.ConstantSource(name)]
        lower, upper = -infinity if least is None else least, infinity if most is None else most
        environment.constrain_symbol_range(symbol, lower, upper)
    for guard in content["guards"]:
        environment.evaluate_expr(from_tree(guard, symbols))
    return environment


def _fake(mode: Any, name: str, nbytes: Any, offset: Any, *sizes: Any) -> torch.Tensor:
    dtype, rank = torch_constant("dtype", name.removeprefix("torch.")), len(sizes) // 2
    storage = torch.empty(nbytes, dtype=torch.uint8, device="meta").untyped_storage()
    meta = torch.empty(0, dtype=dtype, device="meta")
    meta.set_(storage, offset, sizes[:rank], sizes[rank:])
    return torch_private.fake_tensor.FakeTensor(mode, meta, torch.device("cpu"))


def _constant(data: Data, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy().data[:] = data
    return tensor


def _function(owner: str, name: str, overload: str | None = None) -> Any:
    if overload is None:
        return vars(ARITHMETIC[owner])[name]
    op = getattr(getattr(getattr(torch.ops, owner), name, None), overload, None)
    if not isinstance(op, torch_private.OpOverload):
        raise PackageError(f"a precompiled graph calls {owner}::{name}. Define that op first")
    return op
