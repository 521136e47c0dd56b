"""Masks: values so negative that a softmax gives them no weight, and that float16 can't hold.

A value is clamped only if it reaches nothing but a softmax, through ops that keep it very negative.
`watch` then checks on each call that no clamped value came near the largest of its row.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from npu_codegen.analysis.constants import compact, find_constants, is_constant, scalar_of, value_of
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, rebuild, users_of
from npu_codegen.ir.ops import VIEWS, pointwise, where
from npu_codegen.targets.hexagon.checks import ABSORBS
from npu_codegen.targets.hexagon.half import LARGEST_HALF

# Eager treats a row that is masked whole in three ways, so clamping keeps three kinds apart.
MASKED = -4096  # an ordinary number, which leaves a row's differences as they are
ABSORBING = -20000  # from ABSORBS down, as finfo.min: it rounds them away, and weights are equal
HIDDEN = -30000  # -inf: attention gives zeros, and a plain softmax NaN
LEVELS = (MASKED, ABSORBING, HIDDEN)
# Thresholds that still tell the kinds apart after scores from MASKED to -MASKED / 2 are added.
ABOVE_ABSORBING, BELOW_ABSORBING, ABOVE_HIDDEN = -17000, -24576, -26000

SELECTIONS = VIEWS | {"cast", "where", "maximum", "minimum", "concat", "gather"}


@dataclass(frozen=True)
class Masked:
    """A Graph whose constant masks are clamped, and have the attribute `clamped`."""

    graph: Graph
    inputs: list[int]  # that the caller must clamp
    whole_inputs: list[int]  # that must hold whole numbers, since a mask is multiplied by them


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
        values = compact(value_of(mask))
        return bool(((values == 0) | (values <= ABSORBS)).all())
    parts = [source for source in mask.inputs if source.dtype in FLOATS]
    return mask.op in SELECTIONS and bool(parts) and all(map(_only_hides, parts))


def clamp_masks(graph: Graph) -> Masked:
    constants, masks = find_constants(graph), _find_masks(graph)
    inputs = [node for node in graph.inputs if node in masks]
    # The nodes that may hold a clamped value, and whether that may be an absorbing one.
    absorbing = dict.fromkeys(inputs, True)
    whole: set[Node] = set()

    def clamp(old: Node, node: Node, _: Mapping[Node, Node]) -> Node:
        if old in constants:
            return node
        operands, kinds = list(node.inputs), []
        for at, source in enumerate(old.inputs):
            if source in absorbing:
                kinds.append(absorbing[source])
            elif source in constants and source.dtype in FLOATS and _absorbs(old, source, masks):
                values = compact(value_of(source))
                if values.min() < MASKED:
                    operands[at] = _clamped(operands[at])
                    kinds.append(bool(((values <= ABSORBS) & (values > -np.inf)).any()))
                    if old.op == "mul":
                        whole.update(_inputs_to_be_whole(old.inputs[1 - at]) or ())
        node = Node(node.op, tuple(operands), node.type, node.attrs)
        if not kinds or node.dtype not in FLOATS:
            return node
        if node.op == "softmax":
            return _with_equal_weights(node) if any(kinds) else node
        absorbing[old] = any(kinds) and not _is_scaling(old)
        # The sum of two masks is raised to HIDDEN, so that adding a third can't overflow.
        return pointwise("maximum", node, HIDDEN) if node.op == "add" and kinds[1:] else node

    clamped = rebuild(graph, clamp)
    return Masked(clamped, *(sorted(map(graph.inputs.index, nodes)) for nodes in (inputs, whole)))


def _clamped(mask: Node) -> Node:
    wide = ops.cast(mask, DType.f32)
    finite = where(wide <= ABSORBS, ABSORBING, pointwise("maximum", wide, MASKED))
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
            needed = _inputs_to_be_whole(user.inputs[node is user.inputs[0]])
            return needed is not None and (not needed or factor <= -LARGEST_HALF)
    return user.op == "add" or user.op in SELECTIONS


def _is_scaling(node: Node) -> bool:
    """Whether `node` scales by a number that leaves a clamped value very negative."""
    if node.op == "div":
        return 1 <= (scalar_of(node.inputs[1]) or 0) <= 32
    return node.op == "mul" and any(1 / 32 <= (scalar_of(x) or 0) <= 1 for x in node.inputs)


def _inputs_to_be_whole(node: Node) -> set[Node] | None:
    """`node` holds whole numbers if these float inputs do. None if that can't be shown."""
    found, seen, pending = set(), set(), [node]
    while pending:
        if (last := pending.pop()) in seen or last.dtype not in FLOATS:
            continue
        seen.add(last)
        if last.op == "input":
            found.add(last)
        elif last.op in ("constant", "full"):
            if (compact(value_of(last)) % 1).any():
                return None
        elif last.op in SELECTIONS or last.op in ("add", "sub", "mul", "neg", "abs"):
            pending += last.inputs
        else:
            return None
    return found


def is_whole(node: Node) -> bool:
    return _inputs_to_be_whole(node) == set()
