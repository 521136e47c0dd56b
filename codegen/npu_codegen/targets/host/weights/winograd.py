"""Chooses Winograd's method for a 3x3 convolution, and transforms its filters."""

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
    batch, height, width = map(nominal, (x.shape[0], *output))

    def cost(size: int) -> int:
        squares = batch * -(-height // size) * -(-width // size)
        product = channels * count * max(squares, READ_COST)
        return (size + 2) ** 2 * (product + TRANSFORM_COST * squares * (channels + count))

    size = min(POINTS, key=cost)
    if cost(size) * 1.15 > 9 * channels * count * max(batch * height * width, READ_COST):
        return None
    line = np.array([[1, at, at * at] for at in POINTS[size]] + [[0, 0, 1]], np.float32)
    both = np.kron(line, line)
    transform = ops.constant(TensorType(DType.f32, both.shape), both.tobytes())
    taps = ops.reshape(filters, (groups, 9, channels * count))
    points = composites.matmul(ops.expand(transform, (groups, *both.shape)), taps)
    return ops.reshape(points, (groups * len(both), channels, count))
