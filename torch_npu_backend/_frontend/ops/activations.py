"""Activation functions and their gradients."""

import math
from typing import Any

import torch

from npu_codegen.errors import Unsupported
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import cast, full, permute, pointwise, where
from npu_codegen.ir.sizes import inverse, stride_order
from npu_codegen.passes.simplify import number_in
from torch_npu_backend._frontend.nodes import tensors_of
from torch_npu_backend._frontend.ops.arithmetic import clamp
from torch_npu_backend._frontend.ops.library import call_library
from torch_npu_backend._frontend.ops.numbers import fitting
from torch_npu_backend._frontend.ops.table import (
    Call,
    elementwise,
    lowers,
    promoted,
    require_floats,
    widened,
)


@elementwise("relu")
def relu(x: Node) -> Node:
    return pointwise("maximum", x, 0)


@lowers("threshold", runtime_scalars=True)
def threshold(call: Call, x: Node, limit: Any, value: Any) -> Node:
    if x.dtype is DType.bool:
        raise Unsupported("it doesn't take booleans")
    wide = widened(x)
    below = wide <= promoted(fitting(limit, wide.dtype), x.dtype)
    return where(below, promoted(fitting(value, x.dtype), x.dtype), wide)


@elementwise("threshold_backward")
def threshold_backward(grad: Node, x: Node, limit: Node) -> Node:
    return where(x <= limit, 0, grad)


elementwise("hardtanh", rounds=True)(clamp)


@elementwise("hardtanh_backward")
def hardtanh_backward(grad: Node, x: Node, low: Node, high: Node) -> Node:
    return where((x <= low) | (x >= high), 0, grad)


@elementwise("leaky_relu", "_prelu_kernel", floats=True)
def leaky_relu(x: Node, slope: Node) -> Node:
    return where(x > 0, x, x * slope)


@elementwise("leaky_relu_backward", floats=True)
def leaky_relu_backward(grad: Node, x: Node, slope: Node, is_result: Any) -> Node:
    return where(x > 0, grad, grad * slope)


@elementwise("elu", floats=True)
def elu(x: Node, alpha: Node, scale: Node, input_scale: Node) -> Node:
    return where(x < 0, pointwise("expm1", x * input_scale) * (alpha * scale), x * scale)


@elementwise("elu_backward", floats=True)
def elu_backward(
    grad: Node, alpha: Node, scale: Node, input_scale: Node, is_result: Node, x: Node
) -> Node:
    level = alpha * scale
    slope = x + level if number_in(is_result) else level * pointwise("exp", x * input_scale)
    return where(x <= 0, grad * input_scale * slope, grad * scale)


@elementwise("hardshrink", floats=True, rounds=True)
def hardshrink(x: Node, limit: Node) -> Node:
    return where(pointwise("abs", x) <= limit, 0, x)


@elementwise("softshrink", floats=True)
def softshrink(x: Node, limit: Node) -> Node:
    if (number_in(limit) or 0) < 0:
        raise Unsupported("its limit is negative")
    return where(x > limit, x - limit, where(x < 0 - limit, x + limit, x * 0))


@elementwise("hardshrink_backward", "softshrink_backward", floats=True)
def shrink_backward(grad: Node, x: Node, limit: Node) -> Node:
    return where(pointwise("abs", x) > limit, grad, 0)


@elementwise("celu", floats=True)
def celu(x: Node, alpha: Node) -> Node:
    return where(x < 0, pointwise("expm1", x / alpha) * alpha, x)


@elementwise("gelu", floats=True)
def gelu(x: Node, approximate: str) -> Node:
    return pointwise("gelu_tanh" if approximate == "tanh" else "gelu", x)


@elementwise("gelu_backward", floats=True)
def gelu_backward(grad: Node, x: Node, approximate: str) -> Node:
    if approximate == "tanh":
        scale, cubic = math.sqrt(2 / math.pi), 0.044715
        tanh = pointwise("tanh", scale * (x + cubic * x * x * x))
        slope = scale * (1 + 3 * cubic * x * x)
        return grad * (0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * slope)
    density = pointwise("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + pointwise("erf", x * math.sqrt(0.5))) + x * density)


@elementwise("silu", floats=True)
def silu(x: Node) -> Node:
    return x * pointwise("sigmoid", x)


@elementwise("silu_backward", floats=True)
def silu_backward(grad: Node, x: Node) -> Node:
    sigmoid = pointwise("sigmoid", x)
    return grad * sigmoid * (1 + x * (1 - sigmoid))


@elementwise("sigmoid_backward", floats=True)
def sigmoid_backward(grad: Node, y: Node) -> Node:
    return grad * (1 - y) * y


@elementwise("tanh_backward", floats=True)
def tanh_backward(grad: Node, y: Node) -> Node:
    return grad * (1 - y * y)


@elementwise("hardsigmoid", floats=True)
def hardsigmoid(x: Node) -> Node:
    return clamp(x + 3, 0, 6) / 6


@elementwise("hardswish", floats=True)
def hardswish(x: Node) -> Node:
    return x * clamp(x + 3, 0, 6) / 6


@elementwise("softplus", floats=True)
def softplus(x: Node, beta: Node, limit: Node) -> Node:
    return where(x * beta > limit, x, pointwise("log1p", pointwise("exp", x * beta)) / beta)


@elementwise("softplus_backward", floats=True)
def softplus_backward(grad: Node, x: Node, beta: Node, limit: Node) -> Node:
    return where(x * beta > limit, grad, grad * pointwise("sigmoid", x * beta))


@elementwise("mish", floats=True)
def mish(x: Node) -> Node:
    return x * pointwise("tanh", pointwise("log1p", pointwise("exp", x)))


@lowers("native_dropout")
def dropout(call: Call, x: Node, probability: float, training: bool | None) -> list[Node]:
    """ATen draws the mask, so that a seed gives eager's. Applying it is fused."""
    if training is False or not 0 <= probability < 1 or 0 in x.shape:
        raise Unsupported("it drops nothing or everything")
    require_floats(x)
    # Eager draws in the order of the input's memory.
    order = stride_order(call.sizes.strides(tensors_of(call.traced)[0]))
    like = full([x.shape[axis] for axis in order], False, DType.bool)
    (mask,) = call_library(torch.ops.aten.bernoulli.p, [like, 1 - probability, None], [like.type])
    assert mask
    mask = permute(mask, inverse(order))
    return [dropout_backward(call, x, mask, 1 / (1 - probability)), mask]


@lowers("native_dropout_backward")
def dropout_backward(call: Call, grad: Node, mask: Node, scale: float) -> Node:
    require_floats(grad)
    grad = widened(grad)
    return grad * cast(mask, grad.dtype) * promoted(scale, grad.dtype)
