"""Softmax and the norms, with their gradients."""

import math
from collections.abc import Sequence
from typing import Any

from npu_codegen.errors import Unsupported
from npu_codegen.ir import composites, ops
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import pointwise
from npu_codegen.ir.sizes import Size, canonical, product
from torch_npu_backend._frontend.ops.arithmetic import rsqrt
from torch_npu_backend._frontend.ops.reductions import count_of, mean_over, squared_deviations
from torch_npu_backend._frontend.ops.table import (
    Call,
    at_least_1d,
    axes_of,
    axis_of,
    lowers,
    on_cpu,
    per_channel,
    require_floats,
    require_same_dtype,
    widened,
)

SMALLEST_EPS = 2.0**-126


@lowers("_softmax", "_log_softmax")
def softmax(call: Call, x: Node, dim: int) -> Node:
    require_floats(x)
    x = widened(at_least_1d(x))
    rows = composites.softmax(x, axis_of(dim, x), log="log" in call.op.name())
    return ops.reshape(rows, call.shape)


@lowers("_safe_softmax")
def safe_softmax(call: Call, x: Node, dim: int) -> Node:
    """A row that is all -inf gives zeros."""
    x = ops.cast(x, call.dtype)
    largest = ops.reduce(widened(x), "maximum", axes_of(dim, x))
    test = pointwise("eq", largest, -math.inf)
    # Marked for a device without infinities, since rows of one element leave no reduction to see.
    test = Node(test.op, test.inputs, test.type, {"of_rows": True})
    return ops.where(test, 0, softmax(call, x, dim))


@lowers("_softmax_backward_data")
def softmax_backward(call: Call, grad: Node, y: Node, dim: int) -> Node:
    grad, y = widened(grad), widened(y)
    return y * (grad - ops.reduce(grad * y, "sum", axes_of(dim, y)))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(call: Call, grad: Node, y: Node, dim: int) -> Node:
    grad, y = widened(grad), widened(y)
    return grad - pointwise("exp", y) * ops.reduce(grad, "sum", axes_of(dim, y))


def _require_types(x: Node, *parameters: Node | None) -> None:
    """Eager takes parameters of one dtype, which is the input's or the one that it computes in."""
    require_floats(x)
    require_same_dtype(*parameters)
    if any(given.dtype not in (x.dtype, widened(x).dtype) for given in parameters if given):
        raise Unsupported("the parameters' dtype differs from the input's")


def _parameter(given: Node | None, default: float, shape: Sequence[Size], x: Node) -> Node:
    return widened(given) if given else ops.full(shape, default, x.dtype)


def _statistics(x: Node, axes: Sequence[int], eps: float) -> tuple[Node, Node]:
    """The mean, and one over the standard deviation."""
    if 0 in x.shape:
        raise Unsupported("an empty tensor has no statistics")
    mean, squares = squared_deviations(x, axes)
    return mean, rsqrt(squares / count_of(x, axes) + eps)


@lowers("native_layer_norm")
def layer_norm(
    call: Call, x: Node, shape: Sequence[Size], weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    _require_types(x, weight, bias)
    x = widened(x)
    row = x.shape[x.rank - len(shape) :]
    y = composites.layer_norm(x, _parameter(weight, 1, row, x), _parameter(bias, 0, row, x), eps)
    return [y, *_statistics(x, y.attrs["axes"], eps)]


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    call: Call, grad: Node, x: Node, shape: Sequence[Size], mean: Node, rstd: Node, weight: Any
) -> list[Node]:
    grad, x, mean, rstd = map(widened, (grad, x, mean, rstd))
    batch, row = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    normal = (x - mean) * rstd
    scaled = grad * widened(weight) if weight else grad
    to_input = rstd * (scaled - mean_over(scaled, row) - normal * mean_over(scaled * normal, row))
    sums = (ops.reduce(terms, "sum", batch) for terms in (grad * normal, grad))
    return [to_input, *(ops.reshape(total, x.shape[len(batch) :]) for total in sums)]


@lowers("native_group_norm")
def group_norm(
    call: Call,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    batch: Size,
    channels: Size,
    positions: Size,
    groups: int,
    eps: float,
) -> list[Node]:
    _require_types(x, weight, bias)
    if not isinstance(channels, int):
        raise Unsupported("the number of channels must be fixed")
    x, row = widened(x), (product((channels // groups, *x.shape[2:])),)
    rows = ops.reshape(x, (x.shape[0], groups, *row))
    normal = composites.layer_norm(
        rows, _parameter(None, 1, row, x), _parameter(None, 0, row, x), eps
    )
    y = ops.reshape(normal, x.shape) * per_channel(_parameter(weight, 1, (channels,), x), x.rank)
    y = y + per_channel(_parameter(bias, 0, (channels,), x), x.rank)
    return [y, *(ops.reshape(value, rows.shape[:2]) for value in _statistics(rows, [2], eps))]


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    call: Call,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node,
    variance: Node,
    momentum: float,
    eps: float,
) -> list[Node | None]:
    _require_types(x, weight, bias, mean, variance)
    x = widened(x)
    weight, bias, mean, variance = (
        per_channel(_parameter(given, default, x.shape[1:2], x), x.rank)
        for given, default in ((weight, 1), (bias, 0), (mean, 0), (variance, 1))
    )
    scale = weight * rsqrt(variance + eps)
    # Outside training, the saved statistics are empty.
    saved = [ops.full((0,), 0, x.dtype) if call.shape_of(i) == (0,) else None for i in (1, 2)]
    return [(x - mean) * scale + bias, *saved]


@on_cpu("_native_batch_norm_legit.no_stats")
def batch_norm_alone(
    call: Call, x: Node, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> list[Node]:
    return batch_norm_in_training(call, x, weight, bias, None, None, training, momentum, eps)


@on_cpu("_native_batch_norm_legit_functional")
def batch_norm_in_training(
    call: Call,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_variance: Node | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Node]:
    _require_types(x, weight, bias, running_mean, running_variance)
    if not training:
        raise Unsupported("it is not training")
    if eps < SMALLEST_EPS:  # eager gives no NaN for a channel that is constant
        raise Unsupported("its eps is zero in float32")
    x, axes, channels = widened(x), [0, *range(2, x.rank)], x.shape[1:2]
    weight, bias, running_mean, running_variance = (
        per_channel(_parameter(given, default, channels, x), x.rank)
        for given, default in ((weight, 1), (bias, 0), (running_mean, 0), (running_variance, 1))
    )
    mean, count = mean_over(x, axes), count_of(x, axes)
    # Not x - mean: a value that two kernels use is stored, which costs more than subtracting twice.
    deviation = mean - x
    squares = ops.reduce(deviation * deviation, "sum", axes)
    rstd = rsqrt(squares / count + eps)
    statistics = (
        mean,
        rstd,
        mean * momentum + running_mean * (1 - momentum),
        squares / canonical(count - 1) * momentum + running_variance * (1 - momentum),
    )
    return [(x - mean) * (rstd * weight) + bias, *(ops.reshape(s, channels) for s in statistics)]


@on_cpu("native_batch_norm_backward")
def batch_norm_backward(
    call: Call,
    grad: Node,
    x: Node,
    weight: Node | None,
    running_mean: Node | None,
    running_variance: Node | None,
    saved_mean: Node | None,
    saved_rstd: Node | None,
    training: bool,
    eps: float,
) -> list[Node]:
    _require_types(x, weight, running_mean, running_variance)
    require_same_dtype(grad, x)
    grad, x, axes = widened(grad), widened(x), [0, *range(2, x.rank)]
    statistics = (saved_mean, saved_rstd) if training else (running_mean, running_variance)
    if not all(statistics):
        raise Unsupported("it has no statistics")
    weight, mean, spread = (
        per_channel(_parameter(given, 1, x.shape[1:2], x), x.rank)
        for given in (weight, *statistics)
    )
    rstd, count = spread if training else rsqrt(spread + eps), count_of(x, axes)
    to_bias = ops.reduce(grad, "sum", axes)
    to_weight = ops.reduce(grad * (x - mean), "sum", axes) * rstd
    if training:
        grad = grad - to_bias / count + (mean - x) * (to_weight * rstd / count)
    return [grad * (rstd * weight), *(ops.reshape(s, x.shape[1:2]) for s in (to_weight, to_bias))]
