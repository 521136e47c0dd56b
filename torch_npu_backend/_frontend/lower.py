"""From ATen nodes to Graph nodes, by the table of ops."""

import contextlib
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from npu_codegen.errors import ShapeError, Unsupported
from npu_codegen.ir import control, ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, Output, Role, TensorType, Update, ancestors
from npu_codegen.ir.sizes import dense_order, dense_strides
from torch_npu_backend._base.errors import CompileError
from torch_npu_backend._base.torch_private import OpOverload, pytree
from torch_npu_backend._frontend.nodes import (
    DTYPES,
    NAME,
    NO_OP,
    ROLE,
    attribute_of,
    is_control,
    is_item,
    is_subgraph,
    origin_of,
    subgraphs_of,
    tensors_of,
    touches_complex,
    value_of,
)
from torch_npu_backend._frontend.ops import custom
from torch_npu_backend._frontend.ops.library import call_library
from torch_npu_backend._frontend.ops.table import (
    CPU_FORMS,
    RULES,
    STANDALONE,
    Call,
    Rule,
    rewrite_of,
    rule_name,
)
from torch_npu_backend._frontend.symbols import Sizes

WRITE_INPUT = torch.ops.aten.copy_.default
SCALAR_DTYPES = {torch.SymInt: DType.i64, torch.SymFloat: DType.f64, torch.SymBool: DType.bool}


@dataclass
class Lowering:
    """The Graph nodes of the ATen nodes lowered so far."""

    sizes: Sizes
    is_size: Callable[[fx.Node], bool]
    refusal: Callable[[Node], str | None]  # the device's
    rewritten: Container[fx.Node] = ()  # those that take their form for an NPU
    standalone: Container[fx.Node] = ()  # those that take their form without ATen
    values: dict[fx.Node, Any] = field(default_factory=dict)
    updates: dict[Node, Update] = field(default_factory=dict)
    inputs: dict[fx.Node, Node] = field(default_factory=dict)
    _known: set[Node] = field(default_factory=set)

    def add_input(self, node: fx.Node) -> None:
        value = value_of(node)
        if is_subgraph(node):
            return
        if isinstance(value, torch.Tensor):
            type_, strides = self.sizes.type(value), self.sizes.strides(value)
        else:
            type_, strides = TensorType(SCALAR_DTYPES[type(value)], ()), ()
        role, name = node.meta.get(ROLE, Role.argument), node.meta.get(NAME, node.name)
        made = ops.graph_input(type_, strides, role, name)
        self.values[node] = self.inputs[node] = made
        self._known.add(made)

    def add_constant(self, node: fx.Node, tensor: torch.Tensor) -> None:
        if is_subgraph(node):
            return
        data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data
        type = TensorType(DTYPES[tensor.dtype], tuple(tensor.shape))
        self.values[node] = ops.constant(type, data)

    def add(self, node: fx.Node) -> list[Node]:
        """Lower `node` and return the nodes made, or raise `Unsupported` with the reason."""
        if is_item(node):
            (source,) = node.all_input_nodes
            self.values[node] = self.values[source][node.args[1]]
            return []
        try:
            return self._add_control(node) if is_control(node) else self._add_op(node)
        except (Unsupported, CompileError):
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
        wanted: set[Any] = (
            {user.args[1] for user in node.users if is_item(user)} if several else {0}
        )
        call = Call(op, node, types, self.sizes)

        def accept(lowered: Any) -> list[Node]:
            results = list(lowered) if isinstance(lowered, tuple | list) else [lowered]
            kept = {i: _conform(results[i], types[i]) for i in wanted if types[i]}
            made = self._claim(node, list(kept.values()))
            self.values[node] = [kept.get(i) for i in range(len(types))] if several else kept[0]
            return made

        if node in self.rewritten and (rewrite := rewrite_of(node)):
            return accept(self._apply(rewrite, call, arguments))
        if node in self.standalone and (rewrite := rewrite_of(node, STANDALONE)):
            return accept(self._apply(rewrite, call, arguments))
        if op in custom.KERNELS:
            return accept(custom.call_custom(call, arguments))
        rule = RULES.get(rule_name(op))
        is_complex = touches_complex(node)

        def without_rule() -> list[Node]:
            results = call_library(op, arguments, types, self._orders(node))
            form = None if is_complex else rewrite_of(node, CPU_FORMS)
            if form and all(map(self._may_replace, [*filter(None, results)][:1])):
                with contextlib.suppress(Unsupported, ShapeError):
                    return accept(self._apply(form, call, arguments))
            return accept(results)

        if rule is None or (is_complex and not rule.moves):
            return without_rule()
        try:
            return accept(self._apply(rule, call, arguments))
        except Unsupported as refusal:
            try:
                return without_rule()
            except Unsupported:
                raise refusal from None

    def _may_replace(self, result: Node) -> bool:
        """Only a CPU would take ATen's call. Empty tensors are left to that."""
        (library,) = result.inputs
        parts = result, *library.inputs[:1]
        return not self.refusal(library) and not any(0 in part.shape for part in parts)

    def _apply(self, rule: Rule, call: Call, arguments: Any) -> Any:
        if not rule.runtime_scalars and any(map(self._is_scalar, call.traced.all_input_nodes)):
            raise Unsupported("a number among its arguments changes between calls")
        return rule.lower(call, *arguments[: rule.arguments])

    def _add_control(self, node: fx.Node) -> list[Node]:
        is_cond = node.target is torch.ops.higher_order.cond
        groups: Any = node.args[3:] if is_cond else node.args[2:]
        given = [operand for group in groups for operand in group]
        # Subgraphs know sizes by their expressions, as this graph does.
        passed = [isinstance(x, fx.Node) and not self.is_size(x) for x in given]
        operands = [self.values[x] for x, is_passed in zip(given, passed, strict=True) if is_passed]
        first, second = (self._subgraph(module, passed) for module in subgraphs_of(node))
        if is_cond:
            condition = fx.node.map_arg(node.args[0], self._argument)
            if not isinstance(condition, Node):
                raise Unsupported("its condition is not a tensor")
            results = control.cond(condition, operands, first, second)
        else:
            results = control.while_loop(operands, first, second)
        self.values[node] = results
        inner = [new for graph in (first, second) for new in graph.nodes]
        return self._claim(node, results) + inner

    def _subgraph(self, module: fx.GraphModule, passed: list[bool]) -> Graph:
        inner = Lowering(self.sizes, self.is_size, self.refusal)
        parameters = module.graph.find_nodes(op="placeholder")
        for parameter, is_passed in zip(parameters, passed, strict=True):
            if is_passed:
                inner.add_input(parameter)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                inner.add_constant(node, attribute_of(node))
            elif node.op == "call_function" and node.target is not NO_OP and not self.is_size(node):
                inner.add(node)
        returned = pytree.tree_leaves(module.graph.output_node().args[0], lambda x: x is None)
        if inner.updates or not all(result in inner.values for result in returned):
            raise Unsupported("a subgraph writes to its inputs, or returns more than tensors")
        outputs = [
            Output(x, dense_strides(x.shape)) for x in map(inner.values.__getitem__, returned)
        ]
        return Graph(list(inner.inputs.values()), outputs, [], list(self.sizes.symbols.values()))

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

    def _orders(self, node: fx.Node) -> dict[Node, tuple[int, ...] | None]:
        return {
            self.values[source]: dense_order(self.values[source].shape, self.sizes.strides(tensor))
            for source in node.all_input_nodes
            for tensor in tensors_of(source)
        }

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
