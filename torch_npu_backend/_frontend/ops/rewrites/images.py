"""Ops that move the pixels of an image, or blend a few of them."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.ops import pointwise
from npu_codegen.ir.sizes import Size, product
from torch_npu_backend._frontend.nodes import DTYPES
from torch_npu_backend._frontend.ops.arithmetic import clamp
from torch_npu_backend._frontend.ops.table import (
    Call,
    axis_of,
    fixed,
    on_cpu,
    require_floats,
    require_same_dtype,
    rewrites,
    widened,
)
from torch_npu_backend._frontend.ops.views import pad

LONGEST_RESIZED = 4096  # finding its weights takes memory for the square of this
BILINEAR, ZEROS, BORDER = 0, 0, 1  # settings of grid_sampler
PADS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in "123"]


@on_cpu("pixel_shuffle")
@rewrites("pixel_shuffle")
def pixel_shuffle(call: Call, x: Node, factor: int) -> Node:
    split = ops.reshape(x, (product(x.shape[:-3]), call.shape[-3], factor, factor, *x.shape[-2:]))
    return ops.reshape(ops.permute(split, (0, 1, 4, 2, 5, 3)), call.shape)


@rewrites("pixel_unshuffle")
def pixel_unshuffle(call: Call, x: Node, factor: int) -> Node:
    height, width = fixed(*call.shape[-2:])
    split = ops.reshape(x, (product(x.shape[:-2]), height, factor, width, factor))
    return ops.reshape(ops.permute(split, (0, 2, 4, 1, 3)), call.shape)


@on_cpu(*PADS, when=lambda node: node.meta["val"].dtype is not torch.bool)  # eager refuses those
@rewrites(*PADS)
def pad_with_own_elements(call: Call, x: Node, widths: Sequence[Size]) -> Node:
    """With slices, since an NPU's own padding op may repeat an edge wrongly."""
    for index in range(len(widths) // 2):
        axis, (before, after) = x.rank - 1 - index, fixed(*widths[2 * index : 2 * index + 2])
        left, right, last = max(before, 0), max(after, 0), x.shape[axis] - 1
        if "reflection" in call.op.name():
            ends = [ops.slice_axis(x, axis, *end, -1) for end in ((left, left), (last - 1, right))]
        else:
            ends = [
                ops.expand(ops.slice_axis(x, axis, at, 1), ops.resized(x.shape, axis, count))
                for at, count in ((0, left), (last, right))
            ]
        padded = ops.concat([ends[0], x, ends[1]], axis)
        x = ops.slice_axis(padded, axis, left - before, call.shape[axis])
    return x


@rewrites("unfold", "unfold_copy", when=lambda node: node.meta["val"].dim() > 1)
def unfold(call: Call, x: Node, dim: int, length: Size, step: Size) -> Node:
    axis = axis_of(dim, x)
    windows = _windows(x, axis, (call.shape[axis], length), (step, 1))
    return ops.permute(windows, [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@rewrites("im2col")
def columns_of_image(call: Call, x: Node, *settings: Sequence[Size]) -> Node:
    kernel, dilation, padding, stride = (fixed(*pair) for pair in settings)
    sizes = [n + 2 * more for n, more in zip(fixed(*x.shape[-2:]), padding, strict=True)]
    padded = call.giving(TensorType(x.dtype, (*x.shape[:-2], *sizes)))
    x = pad(padded, x, [padding[1]] * 2 + [padding[0]] * 2, 0)
    x = ops.reshape(x, (product(x.shape[:-2]), *sizes))
    for at in (1, 0):
        count = (sizes[at] - (kernel[at] - 1) * dilation[at] - 1) // stride[at] + 1
        x = _windows(x, 1 + at, (kernel[at], count), (dilation[at], stride[at]))
    return ops.reshape(ops.permute(x, (0, 1, 3, 2, 4)), call.shape)


def _windows(x: Node, axis: int, grid: tuple[Size, Size], steps: tuple[Size, Size]) -> Node:
    index = ops.positions(grid, 0) * steps[0] + ops.positions(grid, 1) * steps[1]
    return ops.gather(x, [index], axis)


@rewrites(
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123")
)
@rewrites("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
@rewrites("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
@rewrites("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def resize(call: Call, x: Node, size: Sequence[Size], *rest: Any) -> Node:
    """Each works on one axis at a time, and is linear. So eager's kernel tells its own weights,
    with all their quirks, when it is given an identity matrix."""
    require_floats(x)
    x, rank = widened(x), len(size)
    flags, scales = rest[:-rank], rest[-rank:]
    for at, axis in enumerate(range(x.rank - rank, x.rank)):
        old, new = fixed(x.shape[axis], call.shape[axis])
        if max(old, new) > LONGEST_RESIZED:
            raise Unsupported(f"an axis is longer than {LONGEST_RESIZED:,}")
        if scales and new in (old, 2 * old) and scales[at] not in (None, new / old):
            raise Unsupported("some of eager's kernels ignore such a scale, and others don't")
        if new == 1 and call.op.name().endswith("_aa"):  # so the other axes below have two
            raise Unsupported("eager antialiases in another way beside an axis of one element")
        own = [scale if a == at else None for a, scale in enumerate(scales)]
        probe = _Probe(call.op, rank, at, new, (*flags, *own))
        weights = probe.weights(old)
        blends = "linear" in call.op.name() or "cubic" in call.op.name()
        x = _blended(x, axis, weights, probe.spoilers(weights) if blends else weights.isnan())
    return x


@dataclass(frozen=True)
class _Probe:
    """Asks eager's kernel what it does along one of its `rank` axes."""

    op: Callable[..., torch.Tensor]
    rank: int
    at: int
    new: int
    settings: tuple[Any, ...]

    def weights(self, old: int) -> torch.Tensor:
        identity = torch.eye(old, dtype=torch.float32, device="cpu")
        lines = identity.view(old, old, *[1] * (self.rank - 1))
        return self._resized(lines.expand(old, old, *[2] * (self.rank - 1)), 2)

    def spoilers(self, weights: torch.Tensor) -> torch.Tensor:
        """Where an infinite pixel gives NaN, since eager multiplies it by zero or by both signs."""
        old = len(weights)
        # Pixels that are this far apart reach no output together, so they can share a line.
        apart = min(old, 2 * int((weights != 0).sum(0).max()) + 4)
        pixels = torch.arange(old, device="cpu")
        # On other axes, pixel 2 of 6 has one positive weight in output 1 of 3.
        lines = weights.new_zeros(apart, old, *[6] * (self.rank - 1))
        index: Any = (pixels % apart, pixels, *[2] * (self.rank - 1))
        lines[index] = torch.inf
        first = (weights.abs().argmax(0) - apart // 2).clamp(0, old - apart)
        is_near = (pixels[:, None] >= first) & (pixels[:, None] < first + apart)
        return self._resized(lines, 3).isnan()[pixels % apart] & is_near

    def _resized(self, lines: torch.Tensor, others: int) -> torch.Tensor:
        """Resizes axis 1 of `lines`, and takes output 1 of the `others` on each later axis."""
        wanted = [self.new if a == self.at else others for a in range(self.rank)]
        result = self.op(lines.movedim(1, 1 + self.at)[None].contiguous(), wanted, *self.settings)
        index: Any = (..., *[1] * (self.rank - 1))
        return result[0].movedim(1 + self.at, 1)[index]


def _blended(x: Node, axis: int, matrix: torch.Tensor, spoilers: torch.Tensor) -> Node:
    """`x` times a matrix that has a few weights in each column. The pixels that are `spoilers` are
    also multiplied by zero, as in eager."""
    sizes = torch.cat([matrix.abs(), spoilers * torch.finfo(matrix.dtype).tiny])
    taken = sizes.topk(int((sizes != 0).sum(0).max()), dim=0)
    # A column with fewer shares its first weight out, since zero times infinity would be NaN.
    is_spare = taken.values == 0
    rows = torch.where(is_spare, taken.indices[0], taken.indices)
    index = rows % len(matrix)
    weights = matrix.gather(0, index) * (rows < len(matrix))
    weights /= torch.where(rows == rows[0], is_spare.sum(0) + 1, 1)
    terms = ops.gather(x, [_constant(index)], axis)
    if not (weights == 1).all():
        terms = terms * ops.reshape(_constant(weights), (*index.shape, *[1] * (x.rank - axis - 1)))
    return ops.reshape(ops.reduce(terms, "sum", [axis]), ops.resized(x.shape, axis, index.shape[1]))


def _constant(tensor: torch.Tensor) -> Node:
    type = TensorType(DTYPES[tensor.dtype], tuple(tensor.shape))
    return ops.constant(type, tensor.contiguous().numpy().tobytes())


@rewrites("grid_sampler_2d")
def grid_sample(call: Call, x: Node, grid: Node, mode: int, padding: int, corners: bool) -> Node:
    require_floats(x)
    require_same_dtype(x, grid)
    if mode != BILINEAR or padding not in (ZEROS, BORDER):
        raise Unsupported("the NPU samples only bilinearly, and pads with zeros or the border")
    pixels, grid = ops.permute(widened(x), (0, 2, 3, 1)), widened(grid)
    rows, columns = (
        _neighbours(ops.slice_axis(grid, 3, at, 1), size, padding, corners)
        for at, size in zip((1, 0), fixed(*x.shape[2:]), strict=True)
    )
    items = ops.positions(grid.shape[:3], 0)
    terms = [
        ops.where(row_inside & inside, ops.gather(pixels, [items, row, column], 0), 0)
        * (row_weight * weight)
        for row, row_inside, row_weight in rows
        for column, inside, weight in columns
    ]
    return ops.permute(functools.reduce(operator.add, terms), (0, 3, 1, 2))


def _neighbours(at: Node, size: int, padding: int, corners: bool) -> list[tuple[Node, Node, Node]]:
    """The pixels on both sides of each coordinate: an index, whether it is inside, and a weight."""
    at = at * ((size - corners) / 2) + (size - 1) / 2
    # As in eager, a NaN is at the first border. Among zeros it gives NaN, as an infinity does.
    low, high = (0, size - 1) if padding == BORDER else (-2, size + 1)
    near = ops.where(at > low, pointwise("minimum", at, high), low)
    floor = pointwise("floor", near)
    share = near - floor if padding == BORDER else near - floor + at * 0
    first, found = ops.cast(floor, DType.i64), []
    for step, weight in enumerate((1 - share, share)):
        index = ops.reshape(clamp(first + step, 0, size - 1), at.shape[:3])
        found.append((index, (floor >= -step) & (floor < size - step), weight))
    return found
