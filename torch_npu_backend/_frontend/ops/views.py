"""Ops that rearrange elements: views, and copies that join, pad or repeat."""

from collections.abc import Sequence
from typing import Any

import sympy
from torch import fx

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.sizes import Shape, Size, canonical, dense_order, is_static
from torch_npu_backend._frontend.nodes import is_item, is_view, value_of
from torch_npu_backend._frontend.ops.numbers import fitting
from torch_npu_backend._frontend.ops.table import Call, axes_of, axis_of, rearranges


# Nodes are values, so a copy is its original. Results get their own memory at the boundary.
@rearranges("alias", "detach", "clone", "alias_copy", "detach_copy", "lift_fresh_copy", "_to_copy")
@rearranges("prims.convert_element_type")  # how Python floats that change reach a graph
def identity(call: Call, x: Node) -> Node:
    return x


@rearranges("copy")
def copy(call: Call, target: Node, source: Node) -> Node:
    return ops.expand(source, call.shape)


@rearranges("view", "_unsafe_view", "view_copy", "unsqueeze", "unsqueeze_copy")
@rearranges("squeeze", "squeeze.dim", "squeeze.dims")
@rearranges("squeeze_copy", "squeeze_copy.dim", "squeeze_copy.dims")
def reshape(call: Call, x: Node) -> Node:
    return ops.reshape(x, call.shape)


@rearranges("expand", "expand_copy")
def expand(call: Call, x: Node) -> Node:
    return ops.expand(x, call.shape)


@rearranges("permute", "permute_copy")
def permute(call: Call, x: Node, dims: Sequence[int]) -> Node:
    return ops.permute(x, [axis_of(dim, x) for dim in dims])


@rearranges("transpose.int", "transpose_copy.int")
def transpose(call: Call, x: Node, first: int, second: int) -> Node:
    swap = {axis_of(first, x): axis_of(second, x), axis_of(second, x): axis_of(first, x)}
    return ops.permute(x, [swap.get(axis, axis) for axis in range(x.rank)])


@rearranges("t", "t_copy")
def t(call: Call, x: Node) -> Node:
    return transpose(call, x, 0, -1)


def from_end(call: Call, index: Size, size: Size) -> Size:
    """`index`, counted from the end of `size` elements if it is negative, and at least 0."""
    if isinstance(index, int):
        if index >= 0:
            return index
        if isinstance(size, int):
            return max(index + size, 0)
    position = sympy.Piecewise((index, sympy.Ge(index, 0)), (sympy.Max(index + size, 0), True))
    return call.sizes.derive(position)


@rearranges("slice.Tensor", "slice_copy.Tensor")
def slice_(call: Call, x: Node, dim: int, start: "Size | None", end: Any, step: Size) -> Node:
    axis = axis_of(dim, x)
    first = from_end(call, start or 0, x.shape[axis])
    return ops.slice_axis(x, axis, first, call.shape[axis], step)


@rearranges("select.int", "select_copy.int")
def select(call: Call, x: Node, dim: int, index: Size) -> Node:
    axis = axis_of(dim, x)
    return ops.reshape(ops.slice_axis(x, axis, from_end(call, index, x.shape[axis]), 1), call.shape)


@rearranges("split.Tensor", "split_with_sizes", "split_copy.Tensor", "split_with_sizes_copy")
@rearranges("unsafe_split.Tensor", "unsafe_split_with_sizes")
def split(call: Call, x: Node, lengths: Any, dim: int) -> list[Node]:
    axis, parts = axis_of(dim, x), []
    start: Size = 0
    for index in range(len(call.results)):
        parts.append(ops.slice_axis(x, axis, start, call.shape_of(index)[axis]))
        start = canonical(start + parts[-1].shape[axis])
    return parts


@rearranges("unbind.int", "unbind_copy.int")
def unbind(call: Call, x: Node, dim: int) -> list[Node]:
    return [select(call, x, dim, index) for index in range(len(call.results))]


@rearranges("diagonal", "diagonal_copy")
def diagonal(call: Call, x: Node, offset: int, first: int, second: int) -> Node:
    pair = [axis_of(first, x), axis_of(second, x)]
    x = ops.permute(x, [axis for axis in range(x.rank) if axis not in pair] + pair)
    *batch, rows, columns = x.shape
    flat = ops.reshape(x, (*batch, canonical(rows * columns)))
    start = offset if offset >= 0 else -offset * columns
    return ops.slice_axis(flat, len(batch), start, call.shape[-1], canonical(columns + 1))


@rearranges("unfold", "unfold_copy")
def unfold(call: Call, x: Node, dim: int, length: Size, step: Size) -> Node:
    if x.rank == 0:
        return ops.expand(x, call.shape)
    return ops.unfold(x, axis_of(dim, x), call.shape[axis_of(dim, x)], length, step)


@rearranges("as_strided")
def as_strided(call: Call, x: Node, shape: Shape, strides: Shape, offset: "Size | None") -> Node:
    source = call.traced.all_input_nodes[0]
    order = dense_order(x.shape, call.sizes.strides(value_of(source)))
    # An offset counts from the storage's start, which for a view or an input may be anywhere.
    unknown_start = offset is not None and (source.op != "call_function" or is_shared(source))
    if unknown_start or order is None:
        raise Unsupported("it may read storage outside its argument")
    last = sum(((size - 1) * step for size, step in zip(shape, strides, strict=True)), offset or 0)
    if not is_static((last, x.numel)) or last >= x.numel:
        raise Unsupported("it may read storage outside its argument")
    place = ops.full(shape, offset or 0, DType.i64)
    for axis, step in enumerate(strides):
        place = place + ops.positions(call.shape, axis) * step
    return ops.gather(ops.reshape(ops.permute(x, order), (x.numel,)), [place], 0)


def is_shared(node: fx.Node) -> bool:
    return is_view(node) or is_item(node) or bool(value_of(node).storage_offset() != 0)


@rearranges("flip")
def flip(call: Call, x: Node, dims: Sequence[int]) -> Node:
    for axis in axes_of(dims, x) if dims else ():
        x = ops.slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@rearranges("roll")
def roll(call: Call, x: Node, shifts: Sequence[Size], dims: Sequence[int]) -> Node:
    if not dims:
        x, dims = ops.reshape(x, (x.numel,)), [0]
    if len(shifts) != len(dims) or not x.rank:
        raise Unsupported("it needs a shift for each axis")
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[axis := axis_of(dim, x)]
        if not (isinstance(size, int) and isinstance(shift, int)):
            raise Unsupported("the axis or the shift changes between calls")
        kept = -shift % (size or 1)
        ends = ops.slice_axis(x, axis, kept, size - kept), ops.slice_axis(x, axis, 0, kept)
        x = ops.concat(ends, axis)
    return ops.reshape(x, call.shape)


@rearranges("cat")
def cat(call: Call, parts: Sequence[Node], dim: int) -> Node:
    # Eager skips empty vectors, whatever the rank of the others.
    kept = [part for part in parts if part.shape != (0,)] or parts
    return ops.concat([ops.cast(part, call.dtype) for part in kept], axis_of(dim, call.type))


@rearranges("stack")
def stack(call: Call, parts: Sequence[Node], dim: int) -> Node:
    shape = ops.resized(call.shape, axis_of(dim, call.type), 1)
    return cat(call, [ops.reshape(part, shape) for part in parts], dim)


@rearranges("repeat")
def repeat(call: Call, x: Node, counts: Sequence[Size]) -> Node:
    shape = (1,) * (len(counts) - x.rank) + x.shape
    spaced = ops.reshape(x, [n for size in shape for n in (1, size)])
    repeated = ops.expand(spaced, [n for pair in zip(counts, shape, strict=True) for n in pair])
    return ops.reshape(repeated, call.shape)


@rearranges("constant_pad_nd")
def pad(call: Call, x: Node, widths: Sequence[Size], value: Any) -> Node:
    def positive_part(width: Size) -> Size:
        return max(width, 0) if isinstance(width, int) else call.sizes.derive(sympy.Max(width, 0))

    value = fitting(value, x.dtype)
    border = ops.cast(value, x.dtype) if isinstance(value, Node) else ops.full((), value, x.dtype)
    for index in range(len(widths) // 2):
        axis, (before, after) = x.rank - 1 - index, widths[2 * index : 2 * index + 2]
        left, right = (
            ops.expand(border, ops.resized(x.shape, axis, positive_part(width)))
            for width in (before, after)
        )
        padded = ops.concat([left, x, right], axis)
        x = ops.slice_axis(padded, axis, positive_part(-before), call.shape[axis])
    return x


@rearranges("tril", "triu")
def triangle(call: Call, x: Node, diagonal: Size) -> Node:
    if x.rank < 2:
        raise Unsupported("it needs a matrix")
    above = ops.positions(x.shape[-2:], 1) - ops.positions(x.shape[-2:], 0)
    return ops.where(above <= diagonal if "tril" in call.op.name() else above >= diagonal, x, 0)
