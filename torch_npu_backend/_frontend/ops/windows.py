"""Convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from npu_codegen.errors import ShapeError, Unsupported
from npu_codegen.ir import composites, ops
from npu_codegen.ir.composites import Window
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import pointwise
from npu_codegen.ir.sizes import Shape, Size, is_static, product
from torch_npu_backend._frontend.ops.reductions import mean_over
from torch_npu_backend._frontend.ops.table import (
    Call,
    lowers,
    per_channel,
    require_floats,
    require_same_dtype,
    widened,
)

Values = Sequence[Size] | int


def window_of(
    rank: int, kernel: Values, stride: Values, padding: Values, dilation: Values
) -> Window:
    def per_axis(values: Values) -> Shape:
        listed = (values,) if isinstance(values, int) else tuple(values)
        return listed * rank if len(listed) == 1 else listed

    return Window(*map(per_axis, (kernel, stride or kernel, padding, dilation)))


@lowers("convolution")
def convolution(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Values,
    padding: Values,
    dilation: Values,
    transposed: bool,
    output_padding: Values,
    groups: int,
) -> Node:
    require_floats(x)
    require_same_dtype(x, weight, bias)
    if transposed or 0 in x.shape:
        raise Unsupported("it is transposed or empty")
    window = window_of(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    y = composites.convolution(widened(x), widened(weight), window, groups, call.shape[2:])
    return y + per_channel(widened(bias), y.rank) if bias else y


def spatial_rank(call: Call) -> int:
    return 3 if "3d" in call.op.name() else 2


def pool(call: Call, x: Node, kind: str, window: Window) -> Node:
    require_floats(x)
    rank = len(window.kernel)
    batched = ops.reshape(widened(x), (1, *x.shape)[-rank - 2 :])
    return ops.reshape(composites.pool(batched, kind, window, call.shape[-rank:]), call.shape)


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    call: Call, x: Node, kernel: Values, stride: Values, padding: Values, dilation: Values
) -> list[Node | None]:
    window = window_of(spatial_rank(call), kernel, stride, padding, dilation)
    return [pool(call, x, "maximum", window), None]


@lowers("avg_pool2d", "avg_pool3d")
def average_pool(
    call: Call,
    x: Node,
    kernel: Values,
    stride: Values,
    padding: Values,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Node:
    rank = spatial_rank(call)
    window = window_of(rank, kernel, stride, padding, 1)
    total = pool(call, x, "sum", window)
    if divisor is not None:
        return total / divisor
    if not ceil_mode and (count_padding or not any(window.padding)):
        return total / product(window.kernel)
    count: Any = 1
    for axis, size in enumerate(x.shape[-rank:]):
        # What hangs over the trailing padding never counts.
        margin = window.padding[axis] if count_padding else 0
        start = ops.positions(call.shape[-rank:], axis) * window.stride[axis] - window.padding[axis]
        end = pointwise("minimum", start + window.kernel[axis], size + margin)
        count = (end - pointwise("maximum", start, -margin)) * count
    return total / ops.cast(count, total.dtype)


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(call: Call, x: Node) -> Node:
    require_floats(x)
    rank = spatial_rank(call)
    sizes = list(zip(x.shape[-rank:], call.shape[-rank:], strict=True))
    if not is_static(x.shape[-rank:] + call.shape[-rank:]):
        raise ShapeError("the windows depend on the sizes")
    if any(old == 0 or new == 0 or old % new for old, new in sizes):
        raise Unsupported("the windows differ in size")
    split = x.shape[:-rank] + tuple(n for old, new in sizes for n in (new, old // new))
    within = range(x.rank - rank + 1, len(split), 2)
    return ops.reshape(mean_over(ops.reshape(widened(x), split), within), call.shape)
