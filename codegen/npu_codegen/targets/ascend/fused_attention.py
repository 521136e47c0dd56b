"""Attention in float16 or bfloat16, as one call of Huawei's op for prompts and for decoding."""

import math

import numpy as np

from npu_codegen.analysis.constants import compact, is_constant, scalar_of, value_of
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import HALVES, DType
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.passes.legalize.attention import mask_of
from npu_codegen.targets.ascend.library import ALL_TOKENS, MAX_DEPTH, MAX_HEADS, call, narrowed
from npu_codegen.targets.ascend.signatures import UNUSED_BY_FUSED_ATTENTION

# The limits of aclnnFusedInferAttentionScoreV2.md, beside those that the training op has too.
DEPTH_UNIT, MAX_SHARING_HEADS, MAX_BATCH = 16, 64, 65_536
MOVES = ops.VIEWS | {"concat", "where"}


def fuse_half_attention(node: Node) -> Node:
    """The Graph widens halves for attention. This matches the cast that narrows its result."""
    if node.op != "cast" or node.dtype not in HALVES or node.inputs[0].op != "result":
        return node
    attention = node.inputs[0].inputs[0]
    if attention.op != "attention" or not _fits(attention, node.dtype):
        return node
    query, key, value = (narrowed(x, node.dtype) for x in attention.inputs[:3])
    (batch, heads, length, _), mask = query.shape, mask_of(attention)
    empty, hidden = None, []
    if mask:
        if attention.inputs[3:]:  # in eager, a row that is all hidden gives zeros
            empty = ops.pointwise("eq", ops.reduce(mask, "maximum", [3]), -math.inf)
            mask = ops.where(empty, 0, mask)
        hidden = [ops.expand(mask < 0, (batch, 1, length, key.shape[2]))]
    output = call(
        "aclnnFusedInferAttentionScoreV2",
        [query, key, value, *hidden],
        TensorType(node.dtype, node.shape),
        **dict.fromkeys([*UNUSED_BY_FUSED_ATTENTION, *([] if hidden else ["attenMask"])]),
        pseShift=None,
        numHeads=heads,
        scaleValue=attention.attrs["scale"],
        preTokens=ALL_TOKENS,
        nextTokens=ALL_TOKENS,
        inputLayout="BNSD",
        numKeyValueHeads=key.shape[1],
        sparseMode=0,
        innerPrecise=0,  # the more exact mode
        blockSize=0,
        antiquantMode=0,
        softmaxLseFlag=False,
        keyAntiquantMode=0,
        valueAntiquantMode=0,
        softmaxLse=None,
    )
    return ops.where(empty, 0, output) if empty else output


def _fits(attention: Node, dtype: DType) -> bool:
    query, key, value, *masks = attention.inputs
    batch, heads, _, depth = query.shape
    return (
        batch <= MAX_BATCH
        and heads <= min(MAX_HEADS, MAX_SHARING_HEADS * key.shape[1])
        and depth <= MAX_DEPTH
        and depth % DEPTH_UNIT == 0
        and key.shape == value.shape
        and math.isfinite(attention.attrs["scale"])
        and all(_holds_only(dtype, x) for x in (query, key, value))
        and all(ops.unexpanded(mask).shape[1] == 1 and _only_hides(mask) for mask in masks)
    )


def _holds_only(dtype: DType, node: Node) -> bool:
    """Whether `node` loses nothing as that type."""
    if node.op == "cast":
        return node.inputs[0].dtype is dtype
    if node.op in MOVES:
        return all(_holds_only(dtype, x) for x in node.inputs if x.dtype is node.dtype)
    return scalar_of(node) == 0


def _only_hides(mask: Node) -> bool:
    """Whether each element is zero or -inf. The op's mask is boolean."""
    if is_constant(mask):
        values = compact(value_of(mask))
        return bool(((values == 0) | np.isneginf(values)).all())
    parts = mask.inputs[1:] if mask.op == "where" else mask.inputs
    return mask.op in MOVES | {"cast", "add"} and all(map(_only_hides, parts))
