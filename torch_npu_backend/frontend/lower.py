"""From ATen nodes to Graph nodes, by the table of ops."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from npu_codegen.errors import ShapeError, Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node, TensorType, Update, ancestors
from torch_npu_backend.errors import CompileError
from torch_npu_backend.frontend.nodes import DTYPES, is_item, origin_of, value_of
from torch_npu_backend.frontend.ops.library import call_library
from torch_npu_backend.frontend.ops.table import RULES, Call, rule_name
from torch_npu_backend.frontend.symbols import Sizes

WRITE_INPUT = torch.ops.aten.copy_.default
SCALAR_DTYPES = {torch.SymInt: DType.i64, torch.SymFloat: DType.f64, torch.SymBool: DType.bool}


@dataclass
class Lowering:
    """The Graph nodes of the ATen nodes lowered so far."""

    sizes: Sizes
    is_size: Callable[[fx.Node], bool]
    refusal: Callable[[Node], str | None]  # the device's
    values: dict[fx.Node, Any] = field(default_factory=dict)
    updates: dict[Node, Update] = field(default_factory=dict)
    inputs: dict[fx.Node, Node] = field(default_factory=dict)
    _known: set[Node] = field(default_factory=set)

    def add_input(self, node: fx.Node) -> None:
        value = value_of(node)
        if isinstance(value, torch.Tensor):
            made = ops.graph_input(self.sizes.type(value), self.sizes.strides(value))
        else:
            made = ops.graph_input(TensorType(SCALAR_DTYPES[type(value)], ()), ())
        self.values[node] = self.inputs[node] = made
        self._known.add(made)

    def add_constant(self, node: fx.Node, tensor: torch.Tensor) -> None:
        data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        type = TensorType(DTYPES[tensor.dtype], tuple(tensor.shape))
        self.values[node] = ops.constant(type, data)

    def add(self, node: fx.Node) -> list[Node]:
        """Lower `node` and return the nodes made, or raise `Unsupported` with the reason."""
        if is_item(node):
            (source,) = node.all_input_nodes
            self.values[node] = self.values[source][node.args[1]]
            return []
        try:
            return self._add_op(node)
        except Unsupported:
            raise
        except Exception as error:
            if isinstance(error, ShapeError) and self.sizes.symbols:
                raise Unsupported(str(error)) from error
            origin = origin_of(node)
            raise CompileError(
                f"lowering {origin.op} at {origin.source} failed: {error}"
            ) from error

    def _add_op(self, node: fx.Node) -> list[Node]:
        op, value = node.target, value_of(node)
        if not isinstance(op, OpOverload):
            raise Unsupported("it is not an ATen op")
        arguments = fx.node.map_arg(_arguments(node, op), self._argument)
        if op is WRITE_INPUT:
            return self._write_input(node, *arguments[:2])
        several = isinstance(value, tuple | list)
        types = [
            self.sizes.type(item) if isinstance(item, torch.Tensor) else None
            for item in (value if several else [value])
        ]
        wanted = {user.args[1] for user in node.users if is_item(user)} if several else {0}
        call = Call(op, types, self.sizes)

        def accept(lowered: Any) -> list[Node]:
            results = list(lowered) if isinstance(lowered, tuple | list) else [lowered]
            kept = {i: _conform(results[i], types[i]) for i in wanted if types[i]}
            made = self._claim(node, list(kept.values()))
            self.values[node] = [kept.get(i) for i in range(len(types))] if several else kept[0]
            return made

        rule = RULES.get(rule_name(op))
        if rule is None:
            return accept(call_library(op, arguments, types))
        try:
            if not rule.runtime_scalars and any(map(self._is_scalar, node.all_input_nodes)):
                raise Unsupported("a number among its arguments changes between calls")
            return accept(rule.lower(call, *arguments[: rule.arguments]))
        except Unsupported as refusal:
            try:
                return accept(call_library(op, arguments, types))
            except Unsupported:
                raise refusal from None

    def _write_input(self, node: fx.Node, target: Node, source: Node) -> list[Node]:
        value = ops.expand(ops.cast(source, target.dtype), target.shape)
        made = self._claim(node, [value])
        written = node.all_input_nodes[0]
        self.updates[self.inputs[written]] = Update(self.inputs[written], value)
        self.values[node] = self.values[written] = value
        return made

    def _claim(self, node: fx.Node, results: list[Node]) -> list[Node]:
        made = ancestors(results, self._known)
        for new in made:
            if reason := self.refusal(new):
                raise Unsupported(reason)
        origin = origin_of(node) if made else None
        for new in made:
            new.origin = origin
        self._known.update(made)
        return made

    def _is_scalar(self, node: fx.Node) -> bool:
        return type(value_of(node)) in SCALAR_DTYPES and not self.is_size(node)

    def _argument(self, node: fx.Node) -> Any:
        return self.sizes.size(value_of(node)) if self.is_size(node) else self.values[node]


def _arguments(node: fx.Node, op: OpOverload) -> Any:
    """All arguments in schema order."""
    rest = op._schema.arguments[len(node.args) :]
    return (*node.args, *(node.kwargs.get(a.name, a.default_value) for a in rest))


def _conform(result: Node | None, type: TensorType | None) -> Node:
    if result is None or type is None:
        raise Unsupported("one of the results in use has no lowering")
    if result.shape != type.shape:
        raise ShapeError(f"it gave {result.type} for {type}")
    return ops.cast(result, type.dtype)
