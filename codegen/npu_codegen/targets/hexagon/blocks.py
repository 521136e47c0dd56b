"""Channels that become square blocks of pixels, as in a pixel shuffle or a transposed convolution.

By the vendor's estimate, such a layer takes about a third as long with this op as with transposes.
"""

from collections.abc import Sequence

from npu_codegen.targets.hexagon.builder import Builder, Value

TO_BLOCKS = (0, 1, 4, 2, 5, 3)  # of [batch, channels, block, block, height, width]


def permuted_into_blocks(onnx: Builder, x: Value, order: Sequence[int]) -> Value | None:
    if onnx.guarded or tuple(order) != TO_BLOCKS or not 1 < x.shape[2] == x.shape[3]:
        return None
    batch, channels, block, _, height, width = x.shape
    deep = x.reshape((batch, channels * block * block, height, width))
    shape = (batch, channels, height * block, width * block)
    wide = onnx.add("DepthToSpace", [deep], shape, blocksize=block, mode="CRD")
    return wide.reshape([x.shape[axis] for axis in order])
