"""The table of ops. An op's schema is a function, which the verifier calls on each node.

Its signature lists the node's operands, and then its attributes as keywords. It returns the type
that the node must have, or a list if the op has several results. Rules that a constructor holds are
not stated again: the schema calls it. Each target's own ops are in a `schemas.py` in its folder.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from npu_codegen.errors import InvalidGraph
from npu_codegen.ir import composites, control, ops, quantization
from npu_codegen.ir.composites import Window
from npu_codegen.ir.dtypes import DType, item_bytes
from npu_codegen.ir.graph import Graph, Node, Role, TensorType
from npu_codegen.ir.integer_weights import IntegerWeight
from npu_codegen.ir.sizes import Shape, Size, exceeds, may_agree

Axes = tuple[int, ...]
Types = Sequence[TensorType | None]  # None where only the op's kernel knows
Schema = Callable[..., TensorType | Types]
S = TypeVar("S", bound=Schema)

# An op has several schemas if a target gives it more operands.
SCHEMAS: dict[str, list[Schema]] = defaultdict(list)
# A mark is an attribute that tells later passes something about an op, and changes no value.
MARKS: dict[str, set[str]] = {"of_rows": {"eq"}, "in_bfloat16": {"matmul"}}
REDUCTIONS = {"sum", "prod", "maximum", "minimum"}

BINARY = ops.BITWISE | ops.COMPARISONS | {"atan2", "copysign", "hypot"}
BINARY |= ops.ARITHMETIC - {"neg", "abs"}


def schema(*names: str) -> Callable[[S], S]:
    def register(function: S) -> S:
        for name in names:
            SCHEMAS[name].append(function)
        return function

    return register


def type_of(node: Node) -> TensorType | Types:
    attrs = {name: x for name, x in node.attrs.items() if node.op not in MARKS.get(name, ())}
    return _schema_for(node.op, len(node.inputs), tuple(attrs))(node, *node.inputs, **attrs)


@functools.cache
def _schema_for(op: str, operands: int, attributes: tuple[str, ...]) -> Schema:
    require(op in SCHEMAS, "there is no such op")
    forms = []
    for function in SCHEMAS[op]:
        signature = inspect.signature(function)
        try:
            signature.bind(*range(1 + operands), **dict.fromkeys(attributes))
            return function
        except TypeError:
            _, *rest = signature.parameters.values()
            forms.append(str(inspect.Signature([p.replace(annotation=p.empty) for p in rest])))
    given = f"{operands} operands and the attributes {list(attributes)}"
    raise InvalidGraph(f"it has {given}, but takes {' or '.join(forms)}")


def require(holds: object, problem: str) -> None:
    if not holds:
        raise InvalidGraph(problem)


def require_floats(*nodes: Node) -> None:
    dtypes = {node.dtype for node in nodes}
    require(dtypes in ({DType.f32}, {DType.f64}), "its operands must be all f32, or all f64")


def require_like(node: Node, dtype: DType, shape: Shape) -> None:
    fits = node.dtype is dtype and may_agree(node.shape, shape)
    require(fits, f"it has an operand {node.type} in place of {TensorType(dtype, shape)}")


def _require_axes(x: Node, axes: Iterable[int]) -> None:
    listed = sorted(axes)
    require(listed == [a for a in range(x.rank) if a in listed], f"{x.type} has no axes {listed}")


def _require_one_shape(*nodes: Node) -> None:
    require(len({node.shape for node in nodes}) == 1, "it has an operand of another shape")


def _require_within(x: Node, axis: int, first: Size, last: Size) -> None:
    ends = [exceeds(0, end) or exceeds(end + 1, x.shape[axis]) for end in (first, last)]
    require(not any(ends), f"it reads from {first} to {last} on axis {axis}")


def _require_window(node: Node, x: Node, window: Window) -> None:
    ranks = {node.rank - 2, x.rank - 2, *map(len, vars(window).values())}
    require(len(ranks) == 1, "its window, its input and its result differ in rank")


def _require_indices(x: Node, indices: Sequence[Node], axis: int) -> None:
    require({index.dtype for index in indices} == {DType.i64}, "it needs indices of i64")
    _require_one_shape(*indices)
    _require_axes(x, range(axis, axis + len(indices)))


@schema("input")
def _input(node: Node, *, strides: Shape, role: Role) -> TensorType:
    require(len(strides) == node.rank, f"it can't have the strides {strides}")
    require(isinstance(role, Role), f"there is no role {role}")
    return node.type


@schema("constant")
def _constant(node: Node, *, blob: ops.Blob) -> TensorType:
    size = memoryview(blob.data).nbytes
    require(size == node.numel * item_bytes(node.dtype), f"it has {size} bytes")
    return node.type


@schema("full")
def _full(node: Node, *, value: Any) -> TensorType:
    return ops.full(node.shape, value, node.dtype).type


@schema("iota")
def _iota(node: Node) -> TensorType:
    return ops.iota(node.numel).type


@schema("reshape")
def _reshape(node: Node, x: Node) -> TensorType:
    require(may_agree((node.numel,), (x.numel,)), "it changes the number of elements")
    return TensorType(x.dtype, node.shape)


@schema("permute")
def _permute(node: Node, x: Node, *, order: Axes) -> TensorType:
    require(sorted(order) == list(range(x.rank)), f"{order} is no order of its axes")
    return ops.permute(x, order).type


@schema("slice")
def _slice(node: Node, x: Node, *, axis: int, start: Size, step: Size) -> TensorType:
    _require_axes(x, [axis])
    if length := node.shape[axis]:
        _require_within(x, axis, start, start + (length - 1) * step)
    return ops.slice_axis(x, axis, start, length, step).type


@schema("unfold")
def _unfold(node: Node, x: Node, *, axis: int, step: Size) -> TensorType:
    _require_axes(x, [axis])
    count, length = node.shape[axis], node.shape[-1]
    if count and length:
        _require_within(x, axis, 0, (count - 1) * step + length - 1)
    return ops.unfold(x, axis, count, length, step).type


@schema("expand")
def _expand(node: Node, x: Node) -> TensorType:
    require(x.rank == node.rank, "its operand has another rank")
    return ops.expand(x, node.shape).type


@schema("cast")
def _cast(node: Node, x: Node) -> TensorType:
    return ops.cast(x, node.dtype).type


@schema(*ops.POINTWISE - BINARY - {"cast", "where"})
def _unary(node: Node, x: Node) -> TensorType:
    return ops.pointwise(node.op, x).type


@schema(*BINARY)
def _binary(node: Node, a: Node, b: Node) -> TensorType:
    _require_one_shape(a, b)
    return ops.pointwise(node.op, a, b).type


@schema("where")
def _where(node: Node, condition: Node, chosen: Node, otherwise: Node) -> TensorType:
    _require_one_shape(condition, chosen, otherwise)
    require_like(condition, DType.bool, chosen.shape)
    return ops.where(condition, chosen, otherwise).type


@schema("reduce")
def _reduce(node: Node, x: Node, *, kind: str, axes: Axes) -> TensorType:
    require(kind in REDUCTIONS, f"there is no reduction {kind}")
    _require_axes(x, axes)
    return ops.reduce(x, kind, axes).type


@schema("concat")
def _concat(node: Node, first: Node, *others: Node, axis: int) -> TensorType:
    _require_axes(first, [axis])
    return ops.concat([first, *others], axis).type


@schema("check_index")
def _check_index(node: Node, index: Node, *, size: Size, wrap: bool) -> TensorType:
    require_like(index, DType.i64, node.shape)
    return index.type


@schema("check_divisor", "check_fit")
def _check(node: Node, x: Node) -> TensorType:
    return x.type


@schema("gather")
def _gather(node: Node, x: Node, *indices: Node, axis: int) -> TensorType:
    _require_indices(x, indices, axis)
    return ops.gather(x, indices, axis).type


@schema("scatter")
def _scatter(node: Node, x: Node, values: Node, *indices: Node, axis: int, add: bool) -> TensorType:
    _require_indices(x, indices, axis)
    require_like(values, x.dtype, ops.indexed_shape(x, indices, axis))
    return ops.scatter(x, indices, axis, values, add).type


@schema("matmul")
def matmul(node: Node, a: Node, b: Node) -> TensorType:
    require(a.dtype is b.dtype and a.rank == b.rank >= 2, "it needs matrices of one dtype")
    return composites.matmul(a, b).type


@schema("convolution")
def convolution(node: Node, x: Node, weight: Node, *, window: Window, groups: int) -> TensorType:
    require_floats(x)
    _require_window(node, x, window)
    require_like(weight, x.dtype, (*weight.shape[:2], *window.kernel))
    require(may_agree(x.shape[1:2], (weight.shape[1] * groups,)), "its channels differ")
    return composites.convolution(x, weight, window, groups, node.shape[2:]).type


@schema("window_product")
def _window_product(node: Node, rows: Node, windows: Node, *, positions: int) -> TensorType:
    require_like(rows, windows.dtype, node.shape[:2] + rows.shape[-1:])
    return composites.window_product(rows, windows, positions).type


@schema("pool")
def _pool(node: Node, x: Node, *, kind: str, window: Window) -> TensorType:
    require(kind in ("maximum", "sum"), f"there is no pooling by {kind}")
    require_floats(x)
    _require_window(node, x, window)
    return composites.pool(x, kind, window, node.shape[2:]).type


@schema("attention")
def _attention(
    node: Node, q: Node, k: Node, v: Node, mask: Node | None = None, *, scale: float, causal: bool
) -> Types:
    require_floats(q)
    require(q.rank == k.rank == v.rank == 4, "its operands need four axes")
    require_like(k, q.dtype, (q.shape[0], *k.shape[1:3], q.shape[3]))
    require_like(v, q.dtype, (*k.shape[:3], v.shape[3]))
    if mask:
        require_like(mask, q.dtype, (*q.shape[:3], k.shape[2]))
    return [result.type for result in composites.attention(q, k, v, mask, scale, causal)]


@schema("attention_backward")
def _attention_backward(
    node: Node, grad: Node, mean: Node, logsumexp: Node, *given: Node, scale: float, causal: bool
) -> Types:
    _attention(node, *given, scale=scale, causal=causal)
    require_like(grad, given[0].dtype, (*given[0].shape[:3], given[2].shape[3]))
    for column in (mean, logsumexp):
        require_like(column, grad.dtype, (*grad.shape[:3], 1))
    return [x.type for x in given[:3]]


@schema("softmax", "log_softmax")
def _softmax(node: Node, x: Node, *, axes: Axes) -> TensorType:
    require_floats(x)
    _require_axes(x, axes)
    return x.type


@schema("rms_norm")
def rms_norm(node: Node, x: Node, *, axes: Axes, eps: float) -> TensorType:
    return _softmax(node, x, axes=axes)


@schema("layer_norm")
def _layer_norm(
    node: Node, x: Node, weight: Node, bias: Node, *, axes: Axes, eps: float
) -> TensorType:
    require(axes == tuple(range(x.rank - len(axes), x.rank)), "its axes are not the last")
    for parameter in (weight, bias):
        require_like(parameter, x.dtype, x.shape[x.rank - len(axes) :])
    return rms_norm(node, x, axes=axes, eps=eps)


@schema("top_k")
def _top_k(node: Node, x: Node, *, largest: bool) -> TensorType:
    require_floats(x)
    _require_within(x, x.rank - 1, 0, node.shape[-1] - 1)
    return composites.top_k(x, node.shape[-1], largest).type


@schema("sorted_order")
def _sorted_order(node: Node, x: Node, *, descending: bool) -> TensorType:
    require(not exceeds(node.shape[-1], x.shape[-1]), "a row has too few elements")
    return composites.sorted_order(x, node.shape[-1], descending).type


@schema("running_sum")
def _running_sum(node: Node, x: Node) -> TensorType:
    require(x.rank > 0 and x.dtype is not DType.bool, "it needs rows of numbers")
    return x.type


@schema("quantize")
def _quantize(
    node: Node, x: Node, scale: Node, zero: Node | None = None, *, low: int, high: int
) -> TensorType:
    require_like(scale, DType.f32, (zero or scale).shape)
    return quantization.quantize(x, scale, zero, low, high, node.dtype).type


@schema("integer_weight")
def _integer_weight(node: Node, *, weight: IntegerWeight) -> TensorType:
    return TensorType(DType.f32, weight.shape)


@schema("dequantize")
def _dequantize(
    node: Node, q: Node, scale: Node, zero: Node | None = None, *, low: int, high: int, packed: bool
) -> TensorType:
    require_like(scale, DType.f32, (zero or scale).shape)
    return quantization.dequantize(q, scale, zero, low, high, packed).type


@schema("library")
def _library(
    node: Node,
    *inputs: Node,
    name: str,
    overload: str,
    arguments: Sequence[composites.Argument],
    orders: Sequence[Axes | None],
    results: int,
    random: bool,
) -> Types:
    require(len(orders) == len(inputs), "it needs an order for each operand")
    return [None] * results


@schema("custom")
def _custom(
    node: Node, *inputs: Node, function: ops.Function, orders: Any, results: Types, random: bool
) -> Types:
    require(len(orders) == len(inputs), "it needs an order for each operand")
    return results


@schema("cond")
def _cond(node: Node, test: Node, *operands: Node, graphs: Sequence[Graph], random: bool) -> Types:
    require_like(test, DType.bool, ())
    _require_arguments(graphs, operands)
    return [result.type for result in control.cond(test, operands, *graphs)]


@schema("while")
def _while(node: Node, *operands: Node, graphs: Sequence[Graph], random: bool) -> Types:
    _require_arguments(graphs, operands)
    return [result.type for result in control.while_loop(operands, *graphs)]


def _require_arguments(graphs: Sequence[Graph], operands: Sequence[Node]) -> None:
    counts = [len(graph.inputs) for graph in graphs]
    require(counts == [len(operands)] * 2, "it needs two graphs that take its operands")
    for graph in graphs:
        for operand, parameter in zip(operands, graph.inputs, strict=True):
            require_like(operand, parameter.dtype, parameter.shape)


@schema("result")
def _result(node: Node, source: Node, *, index: int) -> TensorType:
    types = type_of(source)
    if isinstance(types, TensorType) or not 0 <= index < len(types):
        raise InvalidGraph(f"{source.op} has no result {index}")
    return types[index] or node.type
