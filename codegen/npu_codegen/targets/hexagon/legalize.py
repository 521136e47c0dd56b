"""From a Graph to one that the NPU computes well, with the checks that keep its answers right."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npu_codegen.analysis.constants import is_constant, scalar_of, value_of
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, rewrite
from npu_codegen.ir.ops import cast, where
from npu_codegen.ir.sizes import inverse, product
from npu_codegen.targets.hexagon import formulas
from npu_codegen.targets.hexagon.checks import Check, Limits, measure
from npu_codegen.targets.hexagon.half import LARGEST_DIVISOR, LARGEST_HALF
from npu_codegen.targets.hexagon.integer_layers import find_integer_layers
from npu_codegen.targets.hexagon.integers import integer_limits
from npu_codegen.targets.hexagon.masks import (
    ABOVE_HIDDEN,
    LEVELS,
    Masked,
    clamp_masks,
    exceeds,
    hide,
)
from npu_codegen.targets.hexagon.patterns import find_patterns
from npu_codegen.targets.hexagon.underflow import Underflow, compared_with_zero, underflow_demands
from npu_codegen.targets.hexagon.watch import overflow_demands

Rule = Callable[[Node], Node | None]


@dataclass(frozen=True)
class Legal:
    graph: Graph
    limits: list[Limits]  # of each input
    checks: list[Check]
    measures: bool  # whether the last output holds measurements for the checks


def prepare(graph: Graph) -> Masked:
    """The Graph in the NPU's shapes, with elementwise ops that still mean what they say."""
    return clamp_masks(_apply(RULES, find_patterns(find_integer_layers(graph))))


def legalize(graph: Graph, watched: bool = True) -> Legal:
    masked = prepare(graph)
    underflow = underflow_demands(masked.graph) if watched else Underflow()
    integers, compared = integer_limits(masked.graph), compared_with_zero(masked.graph)
    limits = [
        Limits(
            integers.get(node, LARGEST_HALF),
            LEVELS if position in masked.inputs else None,
            position in masked.whole_inputs,
            underflow.runs.get(position, node.numel),
            node in compared,
        )
        for position, node in enumerate(masked.graph.inputs)
    ]
    demands = [*overflow_demands(masked), *underflow.demands] if watched else []
    graph, checks, measures = measure(masked.graph, demands)
    return Legal(_apply(formulas.RULES, graph), limits, checks, measures)


def _apply(rules: Sequence[Rule], graph: Graph) -> Graph:
    def replace(node: Node) -> Node:
        if is_constant(node):
            return node
        return next(filter(None, (rule(node) for rule in rules)), node)

    return rewrite(graph, replace)


def split_attention(node: Node) -> Node | None:
    if node.op != "result":
        return None
    attention = node.inputs[0]
    query, key, value, *masks = attention.inputs
    batch, heads, length, depth = query.shape
    groups, keys = key.shape[1:3]
    mask = ops.unexpanded(masks[0]) if masks else None
    if attention.attrs["causal"]:
        grid = (1, 1, length, keys)
        visible = ops.positions(grid, 3) <= ops.positions(grid, 2)
        mask = where(visible, mask or ops.full((), 0, query.dtype), -math.inf)

    # In eager, a row that is all -inf gives zeros.
    shown = exceeds(ops.reduce(mask, "maximum", [3]), ABOVE_HIDDEN) if mask and masks else None
    mask = where(shown, mask, 0) if shown else mask
    query = query * attention.attrs["scale"]

    # The heads that share a key become rows of one product, so keys are never repeated.
    rows = (batch, groups, heads // groups * length)
    scores = composites.matmul(ops.reshape(query, (*rows, depth)), ops.permute(key, (0, 1, 3, 2)))
    scores = ops.reshape(scores, (batch, heads, length, keys))
    weights = composites.softmax(hide(scores, mask) if mask else scores, 3)
    output = ops.reshape(composites.matmul(ops.reshape(weights, (*rows, keys)), value), node.shape)
    return output * cast(shown, output.dtype) if shown else output


def normalize_last_axis(node: Node) -> Node | None:
    """Norms and softmax work on the last axis of at most four."""
    if node.op not in composites.ROW_OPS:
        return None
    (x, *parameters), axes = node.inputs, list(node.attrs["axes"])
    if axes == [x.rank - 1] and 2 <= x.rank <= 4:
        return None
    order = [axis for axis in range(x.rank) if axis not in axes] + axes
    moved, width = ops.permute(x, order), product(x.shape[axis] for axis in axes)
    rows = ops.reshape(moved, (x.numel // width, width))
    inputs = (rows, *(ops.reshape(parameter, (width,)) for parameter in parameters))
    result = Node(node.op, inputs, rows.type, node.attrs | {"axes": (1,)})
    return ops.permute(ops.reshape(result, moved.shape), inverse(order))


def check_constant_index(node: Node) -> Node | None:
    """A constant index that is in range needs no check when the model runs."""
    if node.op != "check_index" or not is_constant(index := node.inputs[0]):
        return None
    values, size = value_of(index), node.attrs["size"]
    if values.min() < (-size if node.attrs["wrap"] else 0) or values.max() >= size:
        return None
    return where(index < 0, index + size, index)


def index_one_axis(node: Node) -> Node | None:
    """Several indices become one, into their axes merged."""
    if node.op not in ("gather", "scatter"):
        return None
    x, axis = node.inputs[0], node.attrs["axis"]
    indices = node.inputs[1 if node.op == "gather" else 2 :]
    end = axis + len(indices)
    index = ops.flat_index(indices, x.shape[axis:end])
    before, size, after = map(product, (x.shape[:axis], x.shape[axis:end], x.shape[end:]))
    if node.op == "gather":
        merged = ops.reshape(x, (size, after) if before == 1 else (before, size, after))
        return ops.reshape(ops.gather(merged, [index], merged.rank - 2), node.shape)

    def index_first(tensor: Node, count: int) -> Node:
        moved = ops.permute(ops.reshape(tensor, (before, count, after)), (1, 0, 2))
        rows = ops.reshape(moved, (count, before * after))
        return cast(rows, DType.i32) if x.dtype is DType.bool else rows

    rows = ops.scatter(index_first(x, size), [index], 0, index_first(node.inputs[1], index.numel))
    rows = rows > 0 if x.dtype is DType.bool else rows
    return ops.reshape(ops.permute(ops.reshape(rows, (size, before, after)), (1, 0, 2)), x.shape)


def shrink_divisor(node: Node) -> Node | None:
    divisor = scalar_of(node.inputs[1]) if node.op == "div" and node.dtype in FLOATS else None
    if divisor is None or not LARGEST_DIVISOR < abs(divisor) <= LARGEST_DIVISOR**2:
        return None
    return node.inputs[0] / LARGEST_DIVISOR / (divisor / LARGEST_DIVISOR)


RULES: list[Rule] = [
    split_attention,
    normalize_last_axis,
    check_constant_index,
    index_one_axis,
    shrink_divisor,
]
