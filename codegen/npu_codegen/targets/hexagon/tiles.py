"""Shapes that fill the NPU's tiles.

It works on whole tiles of an image's height, width and channels. It takes a matrix for an image of
height 1, whose tiles are mostly padding, so an op on it costs up to eight times more.
"""

import math
from collections.abc import Sequence

from npu_codegen.targets.hexagon.builder import Builder, Dims, Value

HEIGHT, CHANNELS = 8, 32  # of a tile
LEAST_ROWS = 16  # fewer are not worth rearranging


def held_image(values: Sequence[Value], rows: int) -> Dims | None:
    """The batch, height and width in which one of `values` already holds so many rows."""
    for x in values:
        is_image = isinstance(x.source, str) and len(x.stored) == 4 and x.stored[1] > 1
        if is_image and (math.prod(x.stored[:3]), x.stored[3]) == (rows, x.shape[-1]):
            return x.stored[:3]
    return None


def image_for(onnx: Builder, values: Sequence[Value], rows: int) -> Dims | None:
    """The batch, height and width in which to work on the rows of `values`."""
    if not onnx.tiled:
        return None
    return held_image(values, rows) or (None if rows % HEIGHT else (1, HEIGHT, rows // HEIGHT))


def as_held(onnx: Builder, *values: Value) -> list[Value]:
    """Matrices as images, for an op along their rows, if one of them is held as an image."""
    rows = math.prod(values[0].shape[:-1])
    image = onnx.tiled and len(values[0].shape) in (2, 3) and held_image(values, rows)
    return [x.reshape((*image, x.shape[-1])) if image else x for x in values]
