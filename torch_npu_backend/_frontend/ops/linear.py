"""Matrix products and attention."""

import math
from typing import Any

import torch

from npu_codegen.errors import ShapeError, Unsupported
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import DType, Number, arithmetic_type
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.sizes import is_static, product
from torch_npu_backend._frontend.ops.arithmetic import scaled
from torch_npu_backend._frontend.ops.library import call_library
from torch_npu_backend._frontend.ops.numbers import fitting
from torch_npu_backend._frontend.ops.table import (
    Call,
    lowers,
    on_cpu,
    promoted,
    require_floats,
    require_same_dtype,
    widened,
)


def product_of(a: Node, b: Node) -> Node:
    require_same_dtype(a, b)
    if arithmetic_type(a.dtype) is DType.f32:
        return composites.matmul(a, b)
    # No NPU multiplies float64 or wide integers, and ATen's kernels for them are good.
    op = torch.ops.aten.bmm.default if a.rank == 3 else torch.ops.aten.mm.default
    (result,) = call_library(op, [a, b], [TensorType(a.dtype, a.shape[:-1] + b.shape[-1:])])
    assert result
    return result


@lowers("mm", "bmm", "mv", "dot", "vdot")
def matmul(call: Call, a: Node, b: Node) -> Node:
    a = ops.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    b = ops.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    return ops.reshape(product_of(a, b), call.shape)


@lowers("addmm", "baddbmm", "addmv")
def add_matmul(call: Call, bias: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Node:
    require_same_dtype(bias, a)
    return _blend(call, bias, matmul(call, a, b), beta, alpha)


@lowers("addbmm")
def add_summed_matmuls(call: Call, bias: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Node:
    require_same_dtype(bias, a)
    total = ops.reshape(ops.reduce(product_of(a, b), "sum", [0]), call.shape)
    return _blend(call, bias, total, beta, alpha)


@lowers("addr")
def add_outer_product(call: Call, bias: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Node:
    require_same_dtype(bias, a, b)
    return _blend(call, bias, ops.reshape(widened(a), (*a.shape, 1)) * widened(b), beta, alpha)


def _blend(call: Call, bias: Node, term: Node, beta: Any, alpha: Any) -> Node:
    held = call.dtype if call.op._opname in ("addmv", "addr") else arithmetic_type(call.dtype)
    result = scaled(term, promoted(fitting(alpha, held), call.dtype))
    # With beta 0, eager ignores the bias, even a NaN in it.
    if beta == 0:
        return result
    factor = promoted(fitting(beta, held), call.dtype)
    biased = result + scaled(widened(bias), factor)
    return (
        biased
        if isinstance(beta, Number)
        else ops.where(ops.pointwise("eq", factor, 0), result, biased)
    )


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    dropout: float,
    causal: bool,
    mask: Node | None,
    scale: float | None,
) -> tuple[Node, Node]:
    require_floats(query, *([mask] if mask else []))
    require_same_dtype(query, key, value)
    if dropout or 0 in query.shape + key.shape or key.shape[:3] != value.shape[:3]:
        raise Unsupported("it has dropout, or keys that are empty or broadcast")
    if query.shape[0] != key.shape[0]:
        raise Unsupported("the keys are broadcast over the batch")
    if scale is None:
        if not is_static(query.shape[3:]):
            raise ShapeError("the default scale needs a fixed head size")
        scale = 1 / math.sqrt(query.shape[3])
    query, key, value = map(widened, (query, key, value))
    mask = ops.cast(mask, query.dtype) if mask else None
    return composites.attention(query, key, value, mask, scale, causal)


@on_cpu("_euclidean_dist")
def distances(call: Call, a: Node, b: Node) -> Node:
    """`cdist` of many points. Eager too expands the square, and clamps what rounds below zero."""
    require_same_dtype(a, b)
    if a.dtype is not DType.f32 or a.shape[:-2] != b.shape[:-2] or 0 in b.shape:
        raise Unsupported("it is not of float32, or is broadcast")
    a, b = (ops.reshape(x, (product(x.shape[:-2]), *x.shape[-2:])) for x in (a, b))
    columns = ops.permute(b, (0, 2, 1))
    squares = composites.matmul(a, columns) * -2 + ops.reduce(a * a, "sum", [2])
    squares = squares + ops.reduce(columns * columns, "sum", [1])
    return ops.reshape(ops.pointwise("sqrt", ops.pointwise("maximum", squares, 0)), call.shape)
