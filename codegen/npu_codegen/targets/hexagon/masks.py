"""Masks: values so negative that a softmax gives them no weight, and that float16 can't hold.

A value is clamped only if it reaches nothing but a softmax, through ops that keep it very negative.
`watch` then checks on each call that no clamped value came near the largest of its row.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from npu_codegen.analysis.constants import compact, find_constants, is_constant, scalar_of, value_of
from npu_codegen.analysis.whole import inputs_to_be_whole
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, rebuild, users_of
from npu_codegen.ir.half import LARGEST_HALF
from npu_codegen.ir.ops import SELECTIONS, pointwise, where
from npu_codegen.passes.demands import Demand
from npu_codegen.targets.hexagon.checks import ABSORBS
from npu_codegen.targets.hexagon.masked_rows import (
    COARSE_STEP,
    FINE_STEP,
    MASKED,
    SoleMask,
    find_sole_masks,
)

# Eager treats a row that is masked whole in three ways, so clamping keeps three kinds apart.
# MASKED stands for an ordinary number, and the CPU takes a row that has nothing else.
ABSORBING = -20000  # from ABSORBS down, as finfo.min: it rounds them away, and weights are equal
HIDDEN = -30000  # -inf: attention gives zeros, and a plain softmax NaN
LEVELS = (MASKED, ABSORBING, HIDDEN)
# For a sole mask (see `masked_rows`) that keeps a row's differences, or rounds small ones away.
KEEPING, ROUNDING = MASKED - 4, ABSORBING - 16
# Thresholds that still tell the kinds apart after scores from MASKED to -MASKED / 2 are added.
ABOVE_ABSORBING, BELOW_ABSORBING, ABOVE_HIDDEN = -17000, -24576, -26000

NOT_ROUNDED_AWAY = "a row is masked whole, by a number that only partly rounds its scores away"


@dataclass(frozen=True)
class Masked:
    """A Graph whose constant masks are clamped, and have the attribute `clamped`."""

    graph: Graph
    inputs: list[int]  # that the caller must clamp
    whole_inputs: list[int]  # that must hold whole numbers, since a mask is multiplied by them
    sole_ranges: dict[int, list[tuple[float, float, float]]]  # by input, for `clamp_mask`
    demands: list[Demand]


def exceeds(largest: Node, level: float) -> Node:
    """A comparison that tells the kinds of clamped values apart."""
    test = largest > level
    return Node(test.op, test.inputs, test.type, {"of_mask": True})


def hide(scores: Node, mask: Node) -> Node:
    """scores + mask. A mask that only hides becomes a ceiling, which no score can outweigh, so the
    scores need no measuring."""
    if not _only_hides(mask):
        return scores + mask
    return pointwise("minimum", scores, where(exceeds(mask, ABOVE_ABSORBING), LARGEST_HALF, mask))


def _only_hides(mask: Node) -> bool:
    if is_constant(mask):
        values = compact(value_of(mask)).astype(np.float32)
        return bool(((values == 0) | (values <= ABSORBS)).all())
    parts = [source for source in mask.inputs if source.dtype in FLOATS]
    return mask.op in SELECTIONS and bool(parts) and all(map(_only_hides, parts))


def clamp_masks(graph: Graph) -> Masked:
    constants, masks = find_constants(graph), _find_masks(graph)
    inputs = [node for node in graph.inputs if node in masks]
    # The nodes that may hold a clamped value, and whether that may be an absorbing one.
    absorbing = dict.fromkeys(inputs, True)
    whole: set[Node] = set()
    soles, demands = find_sole_masks(graph, masks, constants), []
    by_source = {sole.source: sole for sole in soles.values()}
    keeping = {sole.total: sole for sole in soles.values() if sole.keeps_scores}

    def clamp(old: Node, node: Node, new: Mapping[Node, Node]) -> Node:
        if old in constants:
            return node
        operands, kinds = list(node.inputs), []
        for at, source in enumerate(old.inputs):
            if source in absorbing:
                kinds.append(absorbing[source])
            elif source in constants and source.dtype in FLOATS and _absorbs(old, source, masks):
                values = compact(value_of(source)).astype(np.float32)
                if values.min() < MASKED:
                    level = _level_of(by_source.get(source))
                    operands[at] = _clamped(operands[at], level)
                    absorbs = ((values <= ABSORBS) & (values > -np.inf)).any()
                    kinds.append(level == ROUNDING or bool(absorbs))
                    if old.op == "mul":
                        whole.update(inputs_to_be_whole(old.inputs[1 - at]) or ())
                    if old.op == "mul" and level == ROUNDING and masks[old]:
                        # A multiple of it would be taken for -inf.
                        keep = operands[1 - at]
                        demands.append(Demand(keep, NOT_ROUNDED_AWAY, old.origin, high=1))
        if sole := keeping.get(old):
            operands[sole.mask_at] = _without_whole_rows(operands[sole.mask_at])
        node = Node(node.op, tuple(operands), node.type, node.attrs)
        if not kinds or node.dtype not in FLOATS:
            return node
        if node.op == "softmax":
            if (sole := soles.get(old)) and 0 < sole.rounds_away < math.inf:
                demands.append(_demand_small_scores(old, sole, new))
            return _with_equal_weights(node) if any(kinds) else node
        absorbing[old] = any(kinds) and not _is_scaling(old)
        # The sum of two masks is raised to HIDDEN, so that adding a third can't overflow.
        return pointwise("maximum", node, HIDDEN) if node.op == "add" and kinds[1:] else node

    clamped = rebuild(graph, clamp)
    to_clamp, to_be_whole = (sorted(map(graph.inputs.index, nodes)) for nodes in (inputs, whole))
    ranges = {at: _ranges(by_source[x]) for at, x in enumerate(graph.inputs) if x in by_source}
    return Masked(clamped, to_clamp, to_be_whole, ranges, demands)


def _level_of(sole: SoleMask | None) -> int:
    if sole and sole.keeps_scores:
        return KEEPING
    return ROUNDING if sole and sole.rounds_away else MASKED


def _ranges(sole: SoleMask) -> list[tuple[float, float, float]]:
    keeping = [(sole.below(2 * FINE_STEP), MASKED, KEEPING)] if sole.keeps_scores else []
    return [*keeping, (ABSORBS, sole.below(COARSE_STEP), ROUNDING)]


def _without_whole_rows(mask: Node) -> Node:
    """A number that is added to all of a row changes no weight, but would cost float16's digits."""
    small = ops.unexpanded(mask)
    if is_constant(small) and (value_of(small).max(-1) != KEEPING).all():
        return mask
    is_whole_row = pointwise("eq", ops.reduce(small, "maximum", [small.rank - 1]), KEEPING)
    return ops.expand(where(is_whole_row & pointwise("eq", small, KEEPING), 0, small), mask.shape)


def _demand_small_scores(softmax: Node, sole: SoleMask, new: Mapping[Node, Node]) -> Demand:
    """A row that is masked whole gets equal weights, which is right if its scores were small."""
    assert sole.total
    x, scores = new[softmax.inputs[0]], new[sole.total.inputs[1 - sole.mask_at]]
    largest = ops.reduce(pointwise("abs", scores), "maximum", [scores.rank - 1])
    ordinary = exceeds(ops.reduce(x, "maximum", [x.rank - 1]), ABOVE_ABSORBING)
    largest = where(ops.reshape(ordinary, largest.shape), 0, largest)
    if sole.number is None:  # in this call it may be finfo.min, which rounds all away
        mask = ops.cast(new[sole.source], DType.f32)
        rounds = ops.cast(pointwise("eq", mask, ROUNDING), DType.f32)
        largest = largest * ops.reshape(ops.reduce(rounds, "maximum", range(mask.rank)), (1,))
    return Demand(largest, NOT_ROUNDED_AWAY, softmax.origin, high=0.98 * sole.rounds_away)


def _clamped(mask: Node, level: int) -> Node:
    wide = ops.cast(mask, DType.f32)
    finite = where(wide <= ABSORBS, ABSORBING, where(wide < MASKED, level, wide))
    held = ops.cast(where(wide > -math.inf, finite, HIDDEN), mask.dtype)
    return Node(held.op, held.inputs, held.type, {"clamped": True})


def _with_equal_weights(softmax: Node) -> Node:
    """In a row whose largest value is an absorbing one, all of those become equal, as in eager."""
    (x,) = softmax.inputs
    ordinary = exceeds(ops.reduce(x, "maximum", softmax.attrs["axes"]), ABOVE_ABSORBING)
    ceiling = where(ordinary, ops.full((), LARGEST_HALF, x.dtype), BELOW_ABSORBING)
    ceiling = Node(ceiling.op, ceiling.inputs, ceiling.type, {"clamped": True})
    attrs = softmax.attrs | {"absorbed_rows": True}
    return Node(softmax.op, (pointwise("minimum", x, ceiling),), softmax.type, attrs)


def _find_masks(graph: Graph) -> dict[Node, bool]:
    """The nodes whose very negative values end in a softmax and nowhere else, and for each whether
    a comparison will read their kind."""
    users, results = users_of(graph), set(graph.results)
    masks: dict[Node, bool] = {}
    for node in reversed(graph.nodes):
        hidden = node.dtype in FLOATS and node not in results and users[node]
        if hidden and all(_absorbs(user, node, masks) for user in users[node]):
            masks[node] = any("of_mask" in user.attrs or masks.get(user) for user in users[node])
    return masks


def _absorbs(user: Node, node: Node, masks: Mapping[Node, bool]) -> bool:
    if user.op == "softmax" or ("of_mask" in user.attrs and node is user.inputs[0]):
        return True
    if user not in masks:
        return False
    if _is_scaling(user):
        return not masks[user] and scalar_of(node) is None
    match user.op:
        case "reduce":
            return user.attrs["kind"] == "maximum"
        case "sub":
            return node is not user.inputs[1]
        case "mul" if (factor := scalar_of(node) or 0) < MASKED:  # (1 - keep) * finfo.min
            needed = inputs_to_be_whole(user.inputs[node is user.inputs[0]])
            return needed is not None and (not needed or factor <= -LARGEST_HALF)
    return user.op == "add" or user.op in SELECTIONS


def _is_scaling(node: Node) -> bool:
    """Whether `node` scales by a number that leaves a clamped value very negative."""
    if node.op == "div":
        return 1 <= (scalar_of(node.inputs[1]) or 0) <= 32
    return node.op == "mul" and any(1 / 32 <= (scalar_of(x) or 0) <= 1 for x in node.inputs)
