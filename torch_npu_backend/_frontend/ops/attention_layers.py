"""What a CPU does for attention's backward pass, and for the one op that PyTorch's fast path for
inference makes of an `nn.TransformerEncoderLayer`."""

import math
from typing import Any

from npu_codegen.errors import Unsupported
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import pointwise
from npu_codegen.ir.sizes import product
from torch_npu_backend._frontend.ops.table import (
    Call,
    fixed,
    on_cpu,
    require_floats,
    require_same_dtype,
    widened,
)

MAX_GRADIENT_DEPTH = 256  # as in native/gradients.h
OF_ALL_ITEMS, OF_KEYS, OF_EACH_HEAD = 0, 1, 2  # kinds of mask


@on_cpu("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    call: Call,
    grad: Node,
    query: Node,
    key: Node,
    value: Node,
    output: Node,
    logsumexp: Node,
    dropout: float,
    causal: bool,
    mask: Node | None,
    scale: float | None,
) -> list[Node]:
    require_floats(query, *([mask] if mask else []))
    require_same_dtype(grad, query, key, value, output)
    if dropout or 0 in key.shape or key.shape != value.shape or query.shape[0] != key.shape[0]:
        raise Unsupported("it has dropout, or keys that are empty or broadcast")
    (depth,) = fixed(query.shape[3])
    if depth > MAX_GRADIENT_DEPTH:
        raise Unsupported("its heads are too deep")
    grad, query, key, value, output = map(widened, (grad, query, key, value, output))
    mask = ops.cast(mask, query.dtype) if mask else None
    scale = 1 / math.sqrt(depth) if scale is None else scale
    mean = ops.reduce(grad * output, "sum", [3])
    totals = ops.reshape(logsumexp, mean.shape)
    return composites.attention_backward(grad, mean, totals, query, key, value, mask, scale, causal)


def _linear(x: Node, weight: Node, bias: Node) -> Node:
    """Halves are rounded after each layer, as in eager."""
    require_same_dtype(x, weight, bias)
    rows = ops.reshape(x, (product(x.shape[:-1]), x.shape[-1]))
    y = composites.matmul(rows, ops.permute(weight, (1, 0))) + widened(bias)
    return ops.reshape(ops.cast(y, x.dtype), (*x.shape[:-1], weight.shape[0]))


def _hidden_keys(mask: Node, kind: int | None, scores: tuple[Any, ...]) -> Node:
    """Which scores are left out. Eager takes any number but 0 for true, and adds nothing."""
    batch, _, queries, keys = scores
    shapes = {
        OF_ALL_ITEMS: ((queries, keys), (1, 1, queries, keys)),
        OF_KEYS: ((batch, keys), (batch, 1, 1, keys)),
        OF_EACH_HEAD: (scores, scores),
    }
    if kind not in shapes or mask.shape != shapes[kind][0]:
        raise Unsupported("its mask has an unusual shape")
    return ops.reshape(ops.cast(mask, DType.bool), shapes[kind][1])


def _attend(
    x: Node, heads: int, weights: tuple[Node, ...], mask: Node | None, mask_kind: int | None
) -> Node:
    in_weight, in_bias, out_weight, out_bias = weights
    require_floats(x)
    (width,) = fixed(x.shape[-1])
    if x.rank != 3 or x.dtype is DType.f64:
        raise Unsupported("its input is not a batch, or is float64")
    if width % heads or in_weight.shape != (3 * width, width) or in_bias.shape != (3 * width,):
        raise Unsupported("its weights don't fit")

    def projected(part: int) -> Node:
        own = (ops.slice_axis(given, 0, part * width, width) for given in (in_weight, in_bias))
        split = ops.reshape(widened(_linear(x, *own)), (*x.shape[:2], heads, width // heads))
        return ops.permute(split, (0, 2, 1, 3))

    query, key, value = map(projected, range(3))
    hidden = mask and _hidden_keys(mask, mask_kind, (*query.shape[:3], key.shape[2]))
    added = hidden and ops.where(hidden, ops.full((), -math.inf, DType.f32), 0)
    y, _ = composites.attention(query, key, value, added, 1 / math.sqrt(width // heads), False)
    if hidden:  # unlike scaled_dot_product_attention, this gives NaN for a row with no key
        y = ops.where(ops.reduce(hidden, "minimum", [3]), math.nan, y)
    y = ops.reshape(ops.permute(ops.cast(y, x.dtype), (0, 2, 1, 3)), x.shape)
    return _linear(y, out_weight, out_bias)


@on_cpu("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call, x: Node, width: int, heads: int, *rest: Any) -> Node:
    weights, (uses_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norms, inner, outer, masking = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15], rest[15:]
    require_same_dtype(x, *norms[0], *norms[1])

    def attend(x: Node) -> Node:
        return _attend(x, heads, weights, *masking)

    def feed_forward(x: Node) -> Node:
        y = widened(_linear(x, *inner))
        y = pointwise("gelu", y) if uses_gelu else pointwise("maximum", y, 0)
        return _linear(ops.cast(y, x.dtype), *outer)

    def normalised(x: Node, parameters: tuple[Node, Node]) -> Node:
        weight, bias = map(widened, parameters)
        return ops.cast(composites.layer_norm(widened(x), weight, bias, eps), x.dtype)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        y = block(normalised(x, norm) if norm_first else x)
        x = ops.cast(widened(y) + widened(x), x.dtype)
        x = x if norm_first else normalised(x, norm)
    return x
