"""Ops that put elements in order, and those that a mixture of experts does with that order."""

from typing import Any

import torch
from torch import fx

from npu_codegen.errors import Unsupported
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.half import LARGEST_WHOLE
from npu_codegen.ir.ops import pointwise, where
from npu_codegen.ir.sizes import Size, inverse, product
from torch_npu_backend._frontend.nodes import is_item, is_view, op_name, tensors_of, value_of
from torch_npu_backend._frontend.ops.arithmetic import clamp
from torch_npu_backend._frontend.ops.reductions import extreme_over, first_true
from torch_npu_backend._frontend.ops.table import (
    Call,
    at_least_1d,
    axis_of,
    fixed,
    require_floats,
    require_same_dtype,
    rewrites,
    widened,
)

LONGEST_SORTED = 1024  # each element is compared with all the others
MOST_EXPERTS = 16  # each multiplies every row
LONGEST_TABLE = 2**20


@rewrites("max.dim", "min.dim")
def extreme_and_index(call: Call, x: Node, dim: int) -> list[Node]:
    """For a device that has no NaN to look for. As in eager, the first of equal elements wins."""
    x = widened(at_least_1d(x))
    best = extreme_over(x, [axis_of(dim, x)], call.op._opname)
    first = first_true(pointwise("eq", x, best), axis_of(dim, x))
    return [ops.reshape(best, call.shape), ops.reshape(first, call.shape)]


@rewrites("argmax", "argmin")
def index_of_extreme(call: Call, x: Node, dim: int | None) -> Node:
    require_floats(x)
    return extreme_and_index(call, ops.reshape(x, (x.numel,)) if dim is None else x, dim or 0)[1]


@rewrites("topk")
def top_k(call: Call, x: Node, k: Size, dim: int, largest: bool) -> list[Node]:
    require_floats(x)
    rows, order = as_rows(widened(x), dim)
    fixed(rows.shape[-1], k)
    return taken(call, rows, composites.top_k(rows, k, largest), order)


@rewrites("sort")
def sort(call: Call, x: Node, dim: int, descending: bool) -> list[Node]:
    """An element's place is the number of those that go before it. Equal ones stay in order."""
    rows, order = as_rows(x, dim)
    (size,) = fixed(rows.shape[-1])
    if x.dtype not in (DType.i32, DType.i64) or size > LONGEST_SORTED:
        raise Unsupported(f"the NPU sorts only integers, and at most {LONGEST_SORTED:,}")
    column, row = (*rows.shape, 1), (*rows.shape[:-1], 1, size)
    own, other = ops.reshape(rows, column), ops.reshape(rows, row)
    down, across = ops.positions((size, size), 0), ops.positions((size, size), 1)
    low, high = (own, other) if descending else (other, own)
    goes_before = (low < high) | (pointwise("eq", low, high) & (across < down))
    places = ops.reduce(ops.cast(goes_before, DType.i64), "sum", [rows.rank])
    indices = first_true(pointwise("eq", ops.reshape(places, row), down), rows.rank)
    return taken(call, rows, ops.reshape(indices, rows.shape), order)


@rewrites("sort.stable")
def stable_sort(call: Call, x: Node, stable: Any, dim: int, descending: bool) -> list[Node]:
    return sort(call, x, dim, descending)


def as_rows(x: Node, dim: int) -> tuple[Node, list[int]]:
    x = at_least_1d(x)
    order = sorted(range(x.rank), key=lambda axis: axis == axis_of(dim, x))
    return ops.permute(x, order), order


def taken(call: Call, rows: Node, indices: Node, order: list[int]) -> list[Node]:
    outer = [ops.positions(indices.shape, axis) for axis in range(rows.rank - 1)]
    results = ops.gather(rows, [*outer, indices], 0), indices
    return [ops.reshape(ops.permute(x, inverse(order)), call.shape) for x in results]


def _count_of_choices(node: fx.Node) -> int | None:
    """If `node` holds the indices that a ranking gave, the number that they are below."""
    while is_view(node) or is_item(node):
        is_index, node = is_item(node) and node.args[1] == 1, node.all_input_nodes[0]
        if is_index and op_name(node).startswith(("aten.sort.", "aten.topk.")):
            count = value_of(node.all_input_nodes[0]).numel()
            return count if isinstance(count, int) and count <= LONGEST_TABLE else None
    return None


def _divides_choices(node: fx.Node) -> bool:
    has_mode = "mode" not in op_name(node) or node.kwargs.get("rounding_mode")
    is_plain = type(divisor := node.args[1]) is int and divisor > 0
    return bool(has_mode and is_plain and _count_of_choices(node.all_input_nodes[0]))


@rewrites("floor_divide", "div.Tensor_mode", "remainder.Scalar", when=_divides_choices)
def divide_choices(call: Call, x: Node, divisor: int) -> Node:
    """No NPU divides integers, but a table can hold the answer for each index."""
    count = _count_of_choices(call.traced.all_input_nodes[0])
    assert count
    grid = (-(-count // divisor), min(divisor, count))
    table = ops.expand(ops.positions(grid, int("remainder" in call.op.name())), grid)
    return ops.gather(ops.reshape(table, (product(grid),)), [clamp(x, 0, count - 1)], 0)


def _counts_integers(node: fx.Node) -> bool:
    cast = node.all_input_nodes[0]
    is_cast = cast.target is torch.ops.aten._to_copy.default
    return is_cast and not tensors_of(cast.all_input_nodes[0])[0].is_floating_point()


@rewrites("histc", when=_counts_integers)
def histogram(call: Call, x: Node, bins: int, low: Any, high: Any) -> Node:
    (count,) = fixed(x.numel)
    if x.dtype is not DType.f32 or not low < high or low % 1 or high % 1:
        raise Unsupported("the NPU counts only float32 values between two given whole numbers")
    if max(count, bins, -low, high) >= LARGEST_WHOLE:
        raise Unsupported(f"the NPU counts only to {LARGEST_WHOLE:,}")
    # Eager's own kernel tells how many whole numbers each bin takes.
    widths = torch.arange(low, high + 1, dtype=torch.float32, device="cpu").histc(bins, low, high)
    ends = widths.cumsum(0) + low
    starts, stops = (
        ops.constant(TensorType(DType.f32, (bins, 1)), edges.numpy().tobytes())
        for edges in (ends - widths, ends)
    )
    x = ops.reshape(x, (1, count))
    counts = ops.reduce(ops.cast((starts <= x) & (x < stops), DType.i64), "sum", [1])
    return ops.reshape(counts, call.shape)


def _groups_rows(node: fx.Node) -> bool:
    return [value_of(source).dim() for source in node.all_input_nodes] == [2, 3, 1]


@rewrites("_grouped_mm", "transformers.grouped_mm_fallback", when=_groups_rows)
def grouped_matmul(call: Call, x: Node, weights: Node, ends: Node) -> Node:
    """The groups' sizes depend on the data, so all matrices multiply all rows."""
    require_same_dtype(x, weights)
    experts, depth, width = fixed(*weights.shape)
    if x.dtype not in FLOATS or experts > MOST_EXPERTS:
        raise Unsupported(f"the NPU takes only floats, and at most {MOST_EXPERTS} experts")
    stacked = ops.reshape(ops.permute(weights, (0, 2, 1)), (experts * width, depth))
    products = composites.matmul(x, ops.permute(stacked, (1, 0)))
    rows = ops.positions((x.shape[0], 1), 0)
    expert = ops.reduce(ops.cast(ops.cast(ends, DType.i64) <= rows, DType.i64), "sum", [1])
    indices = [rows, pointwise("minimum", expert, experts - 1)]
    chosen = ops.gather(ops.reshape(products, (x.shape[0], experts, width)), indices, 0)
    return where(expert < experts, ops.reshape(chosen, call.shape), 0)
