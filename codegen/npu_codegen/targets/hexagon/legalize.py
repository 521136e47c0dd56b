"""From a Graph to one that the NPU computes well, with the checks that keep its answers right."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npu_codegen.analysis.constants import compact, is_constant, scalar_of, value_of
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import FLOATS, INTEGERS, DType
from npu_codegen.ir.graph import Graph, Node, reading, rewrite
from npu_codegen.ir.half import LARGEST_HALF
from npu_codegen.ir.ops import cast, where
from npu_codegen.ir.sizes import inverse, product
from npu_codegen.passes.cancellation import cancellation_demands, inputs_that_mask
from npu_codegen.passes.legalize.attention import by_heads, mask_of, scores_of
from npu_codegen.passes.legalize.formulas import spell_out
from npu_codegen.passes.legalize.indices import (
    check_constant_index,
    clamp_indices,
    merge_indices,
    scatter_as_rows,
)
from npu_codegen.passes.legalize.integers import integer_limits, trust_input_indices
from npu_codegen.passes.precision import compute_in
from npu_codegen.passes.underflow import Underflow, compared_with_zero, underflow_demands
from npu_codegen.targets.hexagon import layouts, schemas  # noqa: F401 (`schemas` registers this target's ops)
from npu_codegen.targets.hexagon.caches import read_before_writing
from npu_codegen.targets.hexagon.checks import Limits, RangeCheck
from npu_codegen.targets.hexagon.form import GELU, PLAIN, SOFTMAX, Form
from npu_codegen.targets.hexagon.formulas import (
    add_faint_bias_apart,
    find_clamp,
    unsign_zeros_of_bias,
    use_formula,
)
from npu_codegen.targets.hexagon.half import HALF_INTEGERS, LARGEST_DIVISOR
from npu_codegen.targets.hexagon.heads import BY_POSITION, split_heads
from npu_codegen.targets.hexagon.integer_layers import find_integer_layers
from npu_codegen.targets.hexagon.masks import (
    ABOVE_HIDDEN,
    LEVELS,
    Masked,
    clamp_masks,
    exceeds,
    hide,
)
from npu_codegen.targets.hexagon.measure import measure
from npu_codegen.targets.hexagon.patterns import find_patterns
from npu_codegen.targets.hexagon.rescale import rescale
from npu_codegen.targets.hexagon.rows import pad_rows
from npu_codegen.targets.hexagon.scales import fold_factors
from npu_codegen.targets.hexagon.shortcuts import take_gelus, take_softmaxes
from npu_codegen.targets.hexagon.target import OPS, TARGET
from npu_codegen.targets.hexagon.watch import overflow_demands

Rule = Callable[[Node], Node | None]
WIDE_ROW = 16  # shorter rows would need an index for every few elements
MANY_QUERIES = 64  # with fewer, one more pass over the keys is a large part of the work
COMPUTE_TYPES = dict.fromkeys(FLOATS, TARGET.float_type) | dict.fromkeys(INTEGERS, DType.i32)


@dataclass(frozen=True)
class Legal:
    """After its own outputs, the Graph has the measurements, and then a flag for each index."""

    graph: Graph
    limits: list[Limits]  # of each input
    checks: list[RangeCheck]
    measures: bool  # whether there is an output of measurements for the checks


def prepare(graph: Graph, form: Form = PLAIN) -> Masked:
    """The Graph in the NPU's shapes, with elementwise ops that still mean what they say."""
    graph = find_patterns(find_integer_layers(graph))
    graph = _apply(RULES, rescale(graph, form.headroom) if form.headroom else graph)
    graph = fold_factors(_apply(layouts.RULES, graph) if form.tiled else graph)
    return clamp_masks(take_softmaxes(graph) if SOFTMAX in form.shortcuts else graph)


def legalize(graph: Graph, form: Form = PLAIN) -> Legal:
    masked, watched = prepare(graph, form), form.watched
    underflow = underflow_demands(masked.graph) if watched else Underflow()
    integers, compared = (
        integer_limits(masked.graph, HALF_INTEGERS),
        compared_with_zero(masked.graph),
    )
    demands = [*overflow_demands(masked), *masked.demands, *underflow.demands] if watched else []
    whole = {masked.graph.inputs[position] for position in masked.whole_inputs}
    if watched:
        whole |= inputs_that_mask(masked.graph)
        demands += cancellation_demands(masked.graph, whole=whole)
    graph, checks, measures = measure(masked.graph, demands)
    graph, indexed = trust_input_indices(take_gelus(graph) if GELU in form.shortcuts else graph)
    limits = [
        Limits(
            integers.get(node, LARGEST_HALF),
            LEVELS if position in masked.inputs else None,
            node in whole,
            underflow.runs.get(position, node.numel),
            node in compared,
            masked.sole_ranges.get(position, ()),
            indexed.get(position),
        )
        for position, node in enumerate(masked.graph.inputs)
    ]
    if form.tiled:
        graph = pad_rows(split_heads(_apply([read_before_writing], graph)))
    graph = rewrite(clamp_indices(graph, OPS.booleans_as), lambda node: spell_out(node, OPS))
    graph = _apply(
        [find_clamp, add_faint_bias_apart], _apply([use_formula, unsign_zeros_of_bias], graph)
    )
    return Legal(compute_in(graph, COMPUTE_TYPES), limits, checks, measures)


def _apply(rules: Sequence[Rule], graph: Graph) -> Graph:
    def replace(node: Node) -> Node:
        if is_constant(node):
            return node
        return next(filter(None, (rule(node) for rule in rules)), node)

    return rewrite(graph, replace)


def split_attention(node: Node) -> Node | None:
    """Unlike the shared form, this needs no infinity, and scales before a score can overflow."""
    if node.op != "result":
        return None
    attention = node.inputs[0]
    query, key, value, *masks = attention.inputs
    mask = mask_of(attention)
    shown = None
    if mask and masks and not _shows_each_row(mask):  # in eager, a row of -inf gives zeros
        shown = exceeds(ops.reduce(mask, "maximum", [3]), ABOVE_HIDDEN)
        mask = where(shown, mask, 0)
    if not mask and query.shape[2] >= MANY_QUERIES:
        key = _centred(key)
    scores = scores_of(_scaled(query, attention.attrs["scale"]), key)
    output = by_heads(composites.softmax(hide(scores, mask) if mask else scores, 3), value)
    return _times_rows(output, cast(shown, output.dtype)) if shown else output


def _scaled(query: Node, scale: float) -> Node:
    """It is scaled before it is cut into heads, which is cheaper."""
    if scale == 1:
        return query
    if query.op not in ("permute", "reshape") or query.rank < 4:
        return query * scale
    return reading(query, _scaled(query.inputs[0], scale))


def _centred(key: Node) -> Node:
    """What all keys share moves a row's scores alike, so softmax ignores it. Without it the scores
    can be far smaller, and float16 keeps more of their differences."""
    if key.op != "permute" or key.attrs["order"] != BY_POSITION:
        return key - ops.reduce(key, "mean", [2])
    return _across_heads(key.inputs[0], lambda rows: rows - ops.reduce(rows, "mean", [1]))


def _across_heads(by_position: Node, change: Callable[[Node], Node]) -> Node:
    """Changes rows in which the heads stand side by side, which is cheaper, and gives the heads."""
    rows = ops.reshape(by_position, (*by_position.shape[:2], product(by_position.shape[2:])))
    return ops.permute(ops.reshape(change(rows), by_position.shape), BY_POSITION)


def _shows_each_row(mask: Node) -> bool:
    return is_constant(mask) and bool((compact(value_of(mask)).max(3) > -math.inf).all())


def _times_rows(heads: Node, factors: Node) -> Node:
    if factors.shape[1] > 1:
        return heads * factors
    by_row = ops.reshape(factors, (factors.shape[0], factors.shape[2], 1))
    return _across_heads(ops.permute(heads, BY_POSITION), lambda rows: rows * by_row)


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


def index_one_axis(node: Node) -> Node | None:
    """The NPU takes one index, and scatters only along the first axis."""
    if node.op not in ("gather", "scatter"):
        return None
    x, index = merge_indices(node)
    before, size, after = x.shape
    if node.op == "gather":
        x = ops.reshape(x, (size, after)) if before == 1 else x
        return ops.reshape(ops.gather(x, [index], x.rank - 2), node.shape)
    if after >= WIDE_ROW and x.dtype in FLOATS:  # as in a KV cache, which then keeps its layout
        table, index, rows = scatter_as_rows(node)
        return ops.reshape(ops.scatter(table, [index], 0, rows), node.shape)

    def index_first(tensor: Node, count: int) -> Node:
        moved = ops.permute(ops.reshape(tensor, (before, count, after)), (1, 0, 2))
        rows = ops.reshape(moved, (count, before * after))
        return cast(rows, DType.i32) if x.dtype is DType.bool else rows

    rows = ops.scatter(index_first(x, size), [index], 0, index_first(node.inputs[1], index.numel))
    rows = rows > 0 if x.dtype is DType.bool else rows
    rows = ops.permute(ops.reshape(rows, (size, before, after)), (1, 0, 2))
    return ops.reshape(rows, node.shape)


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
    layouts.absorb_padding,
]
