"""Chooses Winograd's method for a 3x3 convolution, and transforms its filters."""

import math

import numpy as np

from npu_codegen.ir import composites, ops
from npu_codegen.ir.composites import Window
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.sizes import Shape, nominal
from npu_codegen.targets.host.ops import MAX_WINOGRAD_CHANNELS, MIN_CHANNELS

# By the side of a square of outputs: where filters are evaluated, as in native/winograd_lines.h.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# In multiply-adds: reading a weight from memory, and transforming one point of one channel.
READ_COST, TRANSFORM_COST = 14, 12
WIDE_READ_COST = 22  # beside the 16 lanes of a CPU that has a unit for bfloat16
MARGIN = 1.15  # for what those costs leave out


def transformed_filters(x: Node, filters: Node, window: Window, output: Shape) -> Node | None:
    """[groups * points, channels, filters] from [groups, 9 * channels, filters], or from one such
    matrix. None if the plain way is better."""
    groups, depth, count = (1, *filters.shape)[-3:]
    channels = depth // 9
    steps = window.stride + window.dilation
    if window.kernel != (3, 3) or any(step != 1 for step in steps):
        return None
    if not MIN_CHANNELS <= channels <= MAX_WINOGRAD_CHANNELS:
        return None
    image = _image(x, output)
    size = min(POINTS, key=lambda size: _cost(size, image, channels, count, READ_COST))
    plain = 9 * channels * count * max(math.prod(image), READ_COST)
    if _cost(size, image, channels, count, READ_COST) * MARGIN > plain:
        return None
    line = np.array([[1, at, at * at] for at in POINTS[size]] + [[0, 0, 1]], np.float32)
    both = np.kron(line, line)
    transform = ops.constant(TensorType(DType.f32, both.shape), both.tobytes())
    taps = ops.reshape(filters, (groups, 9, channels * count))
    points = composites.matmul(ops.expand(transform, (groups, *both.shape)), taps)
    return ops.reshape(points, (groups * len(both), channels, count))


def beats_unit(product: Node, speed: int) -> bool:
    """Whether a `packed_product` by this method is faster than the plain way in halves, on a unit
    that has `speed` times float32's."""
    x, count = product.inputs[0], product.shape[1]
    image, channels = _image(x, product.attrs["output"]), x.shape[3]
    size = math.isqrt(product.attrs["points"]) - 2
    plain = 9 * channels * count * max(math.prod(image) / speed, WIDE_READ_COST / 2)
    return _cost(size, image, channels, count, WIDE_READ_COST) * MARGIN <= plain


def _image(x: Node, output: Shape) -> tuple[int, ...]:
    return tuple(map(nominal, (x.shape[0], *output)))


def _cost(size: int, image: tuple[int, ...], channels: int, count: int, read_cost: int) -> int:
    batch, height, width = image
    squares = batch * -(-height // size) * -(-width // size)
    product = channels * count * max(squares, read_cost)
    return (size + 2) ** 2 * (product + TRANSFORM_COST * squares * (channels + count))
