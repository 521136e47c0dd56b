"""Reading and writing at positions that tensors give. Every index is checked."""

from collections.abc import Sequence
from typing import Any

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.sizes import Size, inverse, is_static
from torch_npu_backend._frontend.ops.arithmetic import as_dtype, scaled
from torch_npu_backend._frontend.ops.numbers import fitting
from torch_npu_backend._frontend.ops.table import (
    Call,
    at_least_1d,
    axis_of,
    lowers,
    promoted,
    require_same_dtype,
    widened,
)
from torch_npu_backend._frontend.ops.views import from_end


def checked(index: Node, size: Size, wrap: bool = False) -> Node:
    if index.dtype not in (DType.i32, DType.i64):
        raise Unsupported(f"an index is of type {index.dtype}")
    return ops.check_index(index, size, wrap)


def _along(x: Node, dim: int, index: Node, wrap: bool = False) -> tuple[Node, list[Node], int]:
    """`x`, the indices and the axis, for ops that take whole slices along one axis."""
    if index.rank > 1:
        raise Unsupported("the index is not a vector")
    x = at_least_1d(x)
    axis = axis_of(dim, x)
    return x, [checked(at_least_1d(index), x.shape[axis], wrap)], axis


def _elementwise(x: Node, dim: int, index: Node) -> tuple[Node, list[Node], int]:
    """The same for gather and scatter, whose index has an entry per element."""
    x, index = at_least_1d(x), at_least_1d(index)
    if index.rank != x.rank:
        raise Unsupported("the index's rank differs from the tensor's")
    indices = [ops.positions(index.shape, axis) for axis in range(x.rank)]
    indices[axis_of(dim, x)] = checked(index, x.shape[axis_of(dim, x)])
    return x, indices, 0


def _advanced(x: Node, given: Sequence[Node | None]) -> tuple[list[int], list[Node], int]:
    """The order of axes that makes the indexed ones adjacent, their indices, and the first."""
    present = {axis: index for axis, index in enumerate(given) if index}
    axes = list(present)
    indices = [checked(index, x.shape[axis], wrap=True) for axis, index in present.items()]
    if not axes:
        raise Unsupported("there is no index")
    if axes[-1] - axes[0] + 1 == len(axes):
        return list(range(x.rank)), indices, axes[0]
    return axes + [axis for axis in range(x.rank) if axis not in present], indices, 0


@lowers("embedding")
def embedding(call: Call, table: Node, ids: Node) -> Node:
    return ops.gather(table, [checked(ids, table.shape[0])], 0)


@lowers("embedding_dense_backward")
def embedding_backward(
    call: Call, grad: Node, ids: Node, rows: Size, padding: Size, by_frequency: bool
) -> Node:
    if by_frequency:
        raise Unsupported("it scales by frequency")
    counts = ops.reshape(ops.pointwise("ne", ops.cast(ids, DType.i64), padding), (*ids.shape, 1))
    grad = ops.where(counts, widened(grad), 0)
    return ops.scatter(ops.full(call.shape, 0, grad.dtype), [checked(ids, rows)], 0, grad, add=True)


@lowers("index_select")
def index_select(call: Call, x: Node, dim: int, index: Node) -> Node:
    return ops.reshape(ops.gather(*_along(x, dim, index)), call.shape)


@lowers("gather")
def gather(call: Call, x: Node, dim: int, index: Node) -> Node:
    return ops.reshape(ops.gather(*_elementwise(x, dim, index)), call.shape)


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Node, given: Sequence[Node | None]) -> Node:
    order, indices, axis = _advanced(x, given)
    return ops.gather(ops.permute(x, order), indices, axis)


def _scatter(x: Node, indices: list[Node], axis: int, values: Node, add: bool) -> Node:
    require_same_dtype(x, values)
    if add:
        return ops.scatter(widened(x), indices, axis, widened(values), add=True)
    return ops.scatter(x, indices, axis, values)


@lowers("index_put", "_unsafe_index_put")
def index_put(call: Call, x: Node, given: Sequence[Node | None], values: Node, add: bool) -> Node:
    order, indices, axis = _advanced(x, given)
    x = ops.permute(x, order)
    rank = len(ops.indexed_shape(x, ops.broadcast(*indices), axis))
    values = ops.reshape(values, values.shape[max(0, values.rank - rank) :])
    return ops.permute(_scatter(x, indices, axis, values, add), inverse(order))


def _scatter_slices(x: Node, dim: int, index: Node, values: Node, add: bool) -> Node:
    target, indices, axis = _along(x, dim, index)
    if at_least_1d(values).shape != ops.indexed_shape(target, indices, axis):
        raise Unsupported("the source's shape doesn't match")  # eager doesn't broadcast it
    return ops.reshape(_scatter(target, indices, axis, values, add), x.shape)


@lowers("index_copy")
def index_copy(call: Call, x: Node, dim: int, index: Node, values: Node) -> Node:
    return _scatter_slices(x, dim, index, values, add=False)


@lowers("index_add")
def index_add(call: Call, x: Node, dim: int, index: Node, values: Node, alpha: Any) -> Node:
    require_same_dtype(x, values)
    values = scaled(widened(values), promoted(fitting(alpha, x.dtype), x.dtype))
    return _scatter_slices(widened(x), dim, index, values, add=True)


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(call: Call, x: Node, dim: int, index: Node, value: Any) -> Node:
    filled = _scatter(
        *_along(x, dim, index, wrap=True), as_dtype(fitting(value, x.dtype), x.dtype), add=False
    )
    return ops.reshape(filled, call.shape)


@lowers("scatter.src", "scatter.value", "scatter_add")
def scatter(call: Call, x: Node, dim: int, index: Node, values: Any) -> Node:
    if 0 in index.shape:
        return x
    if isinstance(values, Node):
        values = at_least_1d(values)
        for axis, size in enumerate(at_least_1d(index).shape):
            values = ops.slice_axis(values, axis, 0, size)
    else:
        values = as_dtype(fitting(values, x.dtype), x.dtype)
    add = call.op._opname == "scatter_add"
    return ops.reshape(_scatter(*_elementwise(x, dim, index), values, add), call.shape)


@lowers("slice_scatter")
def slice_scatter(
    call: Call, x: Node, values: Node, dim: int, start: "Size | None", end: Any, step: Size
) -> Node:
    # Tracing checks nothing for this op.
    axis = axis_of(dim, x)
    size, length = x.shape[axis], values.shape[axis_of(dim, values)] if values.rank else 0
    bounds = (start or 0, size if end is None else end, step, size, length)
    misfit = is_static(bounds) and (step < 1 or len(range(size)[start:end:step]) != length)
    if misfit or values.rank != x.rank or values.shape != ops.resized(x.shape, axis, length):
        raise Unsupported("the source doesn't have the slice's shape")
    places = ops.iota(length) * step + from_end(call, start or 0, size)
    places = places if is_static(bounds) else checked(places, size)
    return ops.scatter(x, [places], axis, ops.cast(values, x.dtype))


@lowers("select_scatter")
def select_scatter(call: Call, x: Node, values: Node, dim: int, index: Size) -> Node:
    axis = axis_of(dim, x)
    if not x.rank or values.shape != x.shape[:axis] + x.shape[axis + 1 :]:
        raise Unsupported("the source doesn't have the slice's shape")
    place = checked(ops.full((), index, DType.i64), x.shape[axis], wrap=True)
    return ops.scatter(x, [place], axis, ops.cast(values, x.dtype))


@lowers("slice_backward")
def slice_backward(call: Call, grad: Node, shape: Any, *where: Any) -> Node:
    return slice_scatter(call, ops.full(call.shape, 0, call.dtype), grad, *where)


@lowers("select_backward")
def select_backward(call: Call, grad: Node, shape: Any, dim: int, index: Size) -> Node:
    return select_scatter(call, ops.full(call.shape, 0, call.dtype), grad, dim, index)
