"""What a CPU does for the backward passes of convolution and pooling."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from npu_codegen.errors import Unsupported
from npu_codegen.ir import composites, ops
from npu_codegen.ir.composites import Window
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import pointwise
from npu_codegen.ir.sizes import Shape, Size, canonical, inverse, nominal, product
from torch_npu_backend._frontend.nodes import tensors_of
from torch_npu_backend._frontend.ops.arithmetic import is_nan
from torch_npu_backend._frontend.ops.indexing import checked
from torch_npu_backend._frontend.ops.rewrites.transposed import transposed_convolution, turned
from torch_npu_backend._frontend.ops.table import (
    Call,
    fixed,
    on_cpu,
    require_floats,
    require_same_dtype,
    widened,
)
from torch_npu_backend._frontend.ops.windows import Values, pool, spatial_rank, window_of

# With fewer filters in a group, a matrix product would mostly be packing.
MIN_GROUP_FILTERS = 8
# From this many positions on, summing the images' gradients costs little beside making them.
MIN_SEPARATE_POSITIONS = 512
MAX_UNROLLED_TAPS = 16


@on_cpu("convolution_backward")
def convolution_backward(
    call: Call,
    grad: Node,
    x: Node,
    weight: Node,
    bias_shape: Any,
    stride: Values,
    padding: Values,
    dilation: Values,
    transposed: bool,
    output_padding: Values,
    groups: int,
) -> list[Node | None]:
    require_floats(x)
    require_same_dtype(grad, x, weight)
    grad, x, weight = map(widened, (grad, x, weight))
    window = window_of(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    if transposed:
        to_input = composites.convolution(grad, weight, window, groups, x.shape[2:])
        to_weight = _weight_gradient(x, grad, window, groups)
    else:
        to_input = _input_gradient(call.giving(x.type), grad, weight, window, groups)
        to_weight = _weight_gradient(grad, x, window, groups)
    to_bias = ops.reduce(grad, "sum", [0, *range(2, grad.rank)])
    return [to_input, to_weight, ops.reshape(to_bias, grad.shape[1:2])]


def _input_gradient(call: Call, grad: Node, weight: Node, window: Window, groups: int) -> Node:
    kernel, stride, padding, dilation = (fixed(*sizes) for sizes in vars(window).values())
    margins = tuple(d * (k - 1) - p for k, d, p in zip(kernel, dilation, padding, strict=True))
    if set(stride) != {1} or min(margins) < 0:
        settings = stride, padding, dilation, True, 0, groups
        return transposed_convolution(call, grad, weight, None, *settings)
    filters = turned(weight, groups)
    for axis, size in enumerate(kernel, start=2):
        filters = ops.slice_axis(filters, axis, size - 1, size, -1) if size > 1 else filters
    mirrored = Window(window.kernel, window.stride, margins, window.dilation)
    return composites.convolution(grad, filters, mirrored, groups, call.shape[2:])


def _weight_gradient(grad: Node, x: Node, window: Window, groups: int) -> Node:
    """Each filter's gradient at every position, times the window of `x` that it saw there."""
    (batch, filters, *output), rank = grad.shape, x.rank - 2
    (channels,) = fixed(x.shape[1])
    if groups > 1 and nominal(filters) < MIN_GROUP_FILTERS * groups:
        return _depthwise_gradient(grad, x, window, groups)
    # The padded copy has its channels adjacent, which is what makes its windows quick to pack.
    pixels = _padded(ops.permute(x, (0, *range(2, x.rank), 1)), window, tuple(output), 0)
    windows = _windows(pixels, window, tuple(output))
    shape = (batch, *output, groups, channels // groups, *window.kernel)
    order = (0, rank + 1, *range(1, rank + 1), *range(rank + 3, 2 * rank + 3), rank + 2)
    windows = ops.permute(ops.reshape(windows, shape), order)
    rows = ops.reshape(grad, (batch, filters, product(output)))
    # A gradient for each image gives threads more to share, but must not outgrow the images.
    is_small = nominal(product(window.kernel)) * channels <= 2 * groups * nominal(product(output))
    if is_small and nominal(product(output)) >= MIN_SEPARATE_POSITIONS:
        total = ops.reduce(composites.window_product(rows, windows, rank), "sum", [0])
    else:
        rows = ops.reshape(ops.permute(rows, (1, 0, 2)), (1, filters, product((batch, *output))))
        windows = ops.permute(windows, (1, 0, *range(2, windows.rank)))
        total = composites.window_product(rows, ops.reshape(windows, (1, *windows.shape)), rank + 1)
    total = ops.reshape(total, (filters, *window.kernel, channels // groups))
    return ops.permute(total, (0, rank + 1, *range(1, rank + 1)))


def _depthwise_gradient(grad: Node, x: Node, window: Window, groups: int) -> Node:
    (batch, filters, *output), rank = grad.shape, x.rank - 2
    if x.shape[1] != groups or filters != groups:
        raise Unsupported("its groups are narrow, and it is not depthwise")
    planes = ops.reshape(x, (product(x.shape[:2]), *x.shape[2:]))
    windows = _windows(_padded(planes, window, tuple(output), 0), window, tuple(output))
    windows = ops.reshape(windows, (batch, groups, *windows.shape[1:]))
    terms = ops.reshape(grad, (*grad.shape, *[1] * rank)) * windows
    total = ops.reduce(terms, "sum", [0, *range(2, 2 + rank)])
    return ops.reshape(total, (groups, 1, *window.kernel))


def _spans(window: Window) -> list[int]:
    pairs = zip(fixed(*window.kernel), fixed(*window.dilation), strict=True)
    return [dilation * (kernel - 1) + 1 for kernel, dilation in pairs]


def _padded(x: Node, window: Window, output: Shape, border: float) -> Node:
    """A copy of [batch, *input, ...] that every window lies within."""
    stride, padding, end = fixed(*window.stride), fixed(*window.padding), 1 + len(output)
    sizes = x.shape[1:end]
    room = map(_padded_size, sizes, padding, output, stride, _spans(window))
    canvas = ops.full((x.shape[0], *room, *x.shape[end:]), border, x.dtype)
    places = [ops.positions(sizes, axis) + before for axis, before in enumerate(padding)]
    return ops.scatter(canvas, places, 1, x)


def _windows(x: Node, window: Window, output: Shape) -> Node:
    """From a padded [batch, *input, ...] to [batch, *output, ..., *kernel]."""
    for axis, span in enumerate(_spans(window)):
        x = ops.unfold(x, 1 + axis, output[axis], span, window.stride[axis])
        x = ops.slice_axis(x, x.rank - 1, 0, window.kernel[axis], window.dilation[axis])
    return x


def _padded_size(size: Size, padding: int, count: Size, stride: int, span: int) -> Size:
    """Enough for the input and for the last window, which may hang over by less than a stride."""
    if isinstance(size, int) and isinstance(count, int):
        return max(size + padding, (count - 1) * stride + span)
    return canonical(size + 2 * padding + stride - 1)


def _planes_of(call: Call, x: Node) -> tuple[Callable[[Node], Node], Callable[[Node], Node]]:
    """Views of a pooling's tensors as [planes, *positions, channels], and back to its result's
    shape. Channels that don't come last in `x`'s memory count among the planes."""
    rank = spatial_rank(call)
    is_last = x.rank == rank + 2 and call.sizes.strides(tensors_of(call.traced)[0])[1] == 1
    order = [0, *range(2, x.rank), 1]

    def there(y: Node) -> Node:
        planes = product(y.shape[:-rank])
        return ops.permute(y, order) if is_last else ops.reshape(y, (planes, *y.shape[-rank:], 1))

    def back(y: Node) -> Node:
        return ops.permute(y, inverse(order)) if is_last else ops.reshape(y, call.shape)

    return there, back


@on_cpu("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool_and_indices(
    call: Call, x: Node, kernel: Values, stride: Values, padding: Values, dilation: Values
) -> list[Node]:
    """As in eager, the index is that of a window's last NaN, or else of its first maximum."""
    rank = spatial_rank(call)
    window, sizes = window_of(rank, kernel, stride, padding, dilation), fixed(*x.shape[-rank:])
    taps = list(itertools.product(*map(range, fixed(*window.kernel))))
    if len(taps) > MAX_UNROLLED_TAPS or set(window.dilation) != {1} or product(sizes) >= 2**30:
        raise Unsupported("its window is large or dilated, or its planes are huge")
    largest, output = pool(call, x, "maximum", window), call.shape[-rank:]
    there, back = _planes_of(call, x)
    x, best = there(widened(x)), there(largest)
    padded = _padded(x, window, output, -math.inf)
    windows = _windows(x if padded.shape == x.shape else padded, window, output)

    def flat(indices: Sequence[Any]) -> Any:
        return sum(index * product(sizes[axis + 1 :]) for axis, index in enumerate(indices))

    def seen_by(tap: Sequence[int]) -> Node:
        picked = windows
        for axis, index in enumerate(tap, start=best.rank):
            picked = ops.slice_axis(picked, axis, index, 1)
        return ops.reshape(picked, best.shape)

    found = ops.full(best.shape, 0, DType.i32)
    for tap in reversed(taps):
        found = ops.where(pointwise("eq", seen_by(tap), best), flat(tap), found)
    for tap in taps:
        found = ops.where(is_nan(seen_by(tap)), flat(tap), found)
    corners = [
        ops.cast(ops.positions((*output, 1), axis), DType.i32) * window.stride[axis] - before
        for axis, before in enumerate(window.padding)
    ]
    # Where all is -inf, the padding would be found first.
    inside = flat([pointwise("maximum", corner, 0) for corner in corners])
    index = ops.where(pointwise("eq", best, -math.inf), inside, flat(corners) + found)
    return [largest, back(index)]


@on_cpu("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool_backward(call: Call, grad: Node, x: Node, *settings: Any) -> Node:
    require_floats(x)
    require_same_dtype(grad, x)
    there, back = _planes_of(call, x)
    x, grad, index = there(x), there(widened(grad)), there(settings[-1])
    size = product(x.shape[1:-1])
    places = [ops.positions(grad.shape, 0), checked(index, size)]
    places.append(ops.positions(grad.shape, grad.rank - 1))
    zeros = ops.full((x.shape[0], size, x.shape[-1]), 0, grad.dtype)
    return back(ops.reshape(ops.scatter(zeros, places, 0, grad, add=True), x.shape))
