"""Attention as two matmuls and a softmax."""

import math

from npu_codegen.ir import composites, ops
from npu_codegen.ir.graph import Node


def split_attention(attention: Node) -> Node:
    """The output of an `attention` node, for a device that has infinities."""
    query, key, value, *masks = attention.inputs
    scores, mask = scores_of(query, key) * attention.attrs["scale"], mask_of(attention)
    if not (mask and masks):  # a causal mask alone shows each row its first key
        return by_heads(composites.softmax(scores + mask if mask else scores, 3), value)
    # In eager, a row that is all -inf gives zeros.
    empty = ops.pointwise("eq", ops.reduce(mask, "maximum", [3]), -math.inf)
    weights = composites.softmax(scores + ops.where(empty, 0, mask), 3)
    return by_heads(ops.where(empty, 0, weights), value)


def mask_of(attention: Node) -> Node | None:
    """All that is added to the scores, the causal mask included. It is not yet broadcast."""
    query, key, _, *masks = attention.inputs
    mask = ops.unexpanded(masks[0]) if masks else None
    if not attention.attrs["causal"]:
        return mask
    grid = (1, 1, query.shape[2], key.shape[2])
    visible = ops.positions(grid, 3) <= ops.positions(grid, 2)
    return ops.where(visible, mask or ops.full((), 0, query.dtype), -math.inf)


def scores_of(query: Node, key: Node) -> Node:
    return by_heads(query, ops.permute(key, (0, 1, 3, 2)))


def by_heads(rows: Node, matrices: Node) -> Node:
    """Each head's rows times its matrix. The heads that share a matrix become rows of one product,
    so keys and values are never repeated."""
    (batch, heads, length, depth), groups = rows.shape, matrices.shape[1]
    merged = ops.reshape(rows, (batch, groups, heads // groups * length, depth))
    return ops.reshape(composites.matmul(merged, matrices), (*rows.shape[:3], matrices.shape[3]))
