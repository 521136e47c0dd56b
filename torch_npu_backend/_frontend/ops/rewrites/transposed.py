"""Transposed convolution, as plain convolutions whose results are interleaved.

With a stride s, output m * s + r gets only the taps of its *phase* r. So each phase is a
convolution of the input as it is, and nothing is multiplied by an inserted zero.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from npu_codegen.errors import Unsupported
from npu_codegen.ir import composites, ops
from npu_codegen.ir.composites import Window
from npu_codegen.ir.graph import Node
from npu_codegen.ir.sizes import Shape, Size, canonical, product
from torch_npu_backend._frontend.ops.table import (
    Call,
    fixed,
    on_cpu,
    per_channel,
    require_floats,
    require_same_dtype,
    rewrites,
    widened,
)
from torch_npu_backend._frontend.ops.windows import Values, window_of

MOST_CONVOLUTIONS = 64


@dataclass(frozen=True)
class Phases:
    """Along one axis, `count` neighbouring phases that one convolution gives as channels."""

    count: int
    taps: range  # of the first phase
    dilation: int
    delay: int  # the inputs by which its first tap lags

    @property
    def overhang(self) -> int:
        return max(len(self.taps) - 1, 0) * self.dilation


def _phases(kernel: int, stride: int, dilation: int) -> list[Phases]:
    if dilation == 1 and kernel % stride == 0:
        return [Phases(stride, range(0, kernel, stride), 1, 0)]
    shared = math.gcd(stride, dilation)
    firsts = {tap * dilation % stride: tap for tap in reversed(range(kernel))}
    return [
        Phases(
            1, range(tap, kernel, stride // shared), dilation // shared, tap * dilation // stride
        )
        if (tap := firsts.get(phase)) is not None
        else Phases(1, range(0), 1, 0)
        for phase in range(stride)
    ]


def _is_transposed(node: fx.Node) -> bool:
    return bool(node.args[6])


@on_cpu("convolution", when=_is_transposed)
@rewrites("convolution", when=_is_transposed)
def transposed_convolution(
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
    rank, x, weight = x.rank - 2, widened(x), widened(weight)
    window = window_of(rank, weight.shape[2:], stride, padding, dilation)
    kernels, strides, paddings, dilations = (fixed(*sizes) for sizes in vars(window).values())
    extras = fixed(*window_of(rank, kernels, stride, output_padding, dilation).padding)
    if any(extra >= max(steps) for extra, *steps in zip(extras, strides, dilations, strict=True)):
        raise Unsupported("its output_padding is as large as its stride and its dilation")
    axes = list(map(_phases, kernels, strides, dilations))
    if math.prod(sum(bool(p.taps) for p in axis) for axis in axes) > MOST_CONVOLUTIONS:
        raise Unsupported(f"its strides would need over {MOST_CONVOLUTIONS} convolutions")
    lengths = tuple(
        _length(x.shape[at], axis, call.shape[at] + start)
        for at, (axis, start) in enumerate(zip(axes, paddings, strict=True), start=2)
    )
    batch, channels = call.shape[:2]
    filters = turned(weight, groups)

    def joined(chosen: list[Phases]) -> Node:
        """[batch, channels, a count of phases for each axis, then a length for each]"""
        if len(chosen) < rank:
            return ops.concat([joined([*chosen, p]) for p in axes[len(chosen)]], 2 + len(chosen))
        shape = (batch, channels, *(p.count for p in chosen), *lengths)
        if not all(p.taps for p in chosen):
            return ops.full(shape, 0, x.dtype)
        return ops.reshape(_convolved(x, filters, groups, chosen, lengths), shape)

    y = ops.permute(joined([]), (0, 1, *(a for at in range(rank) for a in (2 + rank + at, 2 + at))))
    y = ops.reshape(y, (batch, channels, *map(product, zip(lengths, strides, strict=True))))
    for at, start in enumerate(paddings, start=2):
        y = ops.slice_axis(y, at, start, call.shape[at])
    return y + per_channel(widened(bias), y.rank) if bias else y


def turned(weight: Node, groups: int) -> Node:
    """From [inputs, outputs of a group, ...] to [outputs, inputs of a group, ...]."""
    filters = ops.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    filters = ops.permute(filters, (0, 2, 1, *range(3, filters.rank)))
    return ops.reshape(filters, (product(filters.shape[:2]), *filters.shape[2:]))


def _length(inputs: Size, axis: Sequence[Phases], end: Size) -> Size:
    """Of each phase. `output_padding` may put the result's `end` beyond what any tap reaches."""
    stride = sum(p.count for p in axis)
    (beyond,) = fixed(canonical(end - inputs * stride))
    return canonical(inputs + max(-(-beyond // stride), *(p.delay + p.overhang for p in axis)))


def _convolved(
    x: Node, filters: Node, groups: int, chosen: Sequence[Phases], lengths: Shape
) -> Node:
    """Its channels are the filters' own, times the phases."""
    for at, p in enumerate(chosen, start=2):
        if p.count == 1:
            filters = ops.slice_axis(filters, at, p.taps.start, len(p.taps), p.taps.step)
    split = [size for p in chosen for size in (len(p.taps), p.count)]
    filters, end = ops.reshape(filters, (*filters.shape[:2], *split)), 2 + len(split)
    filters = ops.permute(filters, (0, *range(3, end, 2), 1, *range(2, end, 2)))
    kernel, outer = tuple(split[::2]), 1 + len(chosen)
    filters = ops.reshape(filters, (product(filters.shape[:outer]), *filters.shape[outer:]))
    for at, size in enumerate(kernel, start=2):
        filters = ops.slice_axis(filters, at, size - 1, size, -1) if size > 1 else filters
    overhangs = tuple(p.overhang for p in chosen)
    window = Window(kernel, (1,) * len(chosen), overhangs, tuple(p.dilation for p in chosen))
    reach = tuple(canonical(size + n) for size, n in zip(x.shape[2:], overhangs, strict=True))
    y = composites.convolution(x, filters, window, groups, reach)
    for at, (p, length) in enumerate(zip(chosen, lengths, strict=True), start=2):
        counts = p.delay, length - y.shape[at] - p.delay
        before, after = (ops.full(ops.resized(y.shape, at, n), 0, y.dtype) for n in counts)
        y = ops.concat([before, y, after], at)
    return y
