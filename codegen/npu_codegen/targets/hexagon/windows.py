"""Convolution and pooling as ONNX operators, in the forms that the NPU gets right."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npu_codegen.ir.graph import Node
from npu_codegen.targets.hexagon.builder import (
    LOWEST_HALF,
    Builder,
    Dims,
    Value,
    constant,
    integers,
)

# The NPU pads some sequences wrongly from 2 on. Images seldom need more than 3.
WIDE_PADDING_OF_SEQUENCES, WIDE_PADDING = 2, 4


@dataclass(frozen=True)
class Axis:
    """How a window moves along one axis of an image."""

    size: int
    outputs: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """From the start of the first window to the end of the last."""
        return (self.outputs - 1) * self.stride + self.span

    @property
    def after(self) -> int:
        return max(self.reach - self.before - self.size, 0)


def axes_of(node: Node) -> list[Axis]:
    window = node.attrs["window"]
    columns = node.inputs[0].shape[2:], node.shape[2:], window.kernel, window.stride
    axes = [Axis(*row) for row in zip(*columns, window.dilation, window.padding, strict=True)]
    return [replace(axis, dilation=1) if axis.kernel == 1 else axis for axis in axes]


def convolution(onnx: Builder, node: Node, x: Value, weight: Value, *bias: Value) -> Value:
    axes = axes_of(node)
    if isinstance(weight.source, np.ndarray):
        axes, array = undilated(axes, weight.source.reshape(weight.shape))
        weight = constant(array, array.dtype)
    return _filtered(onnx, axes, node.attrs["groups"], x, [weight, *bias])


def _filtered(
    onnx: Builder, axes: list[Axis], groups: int, x: Value, parameters: Sequence[Value]
) -> Value:
    """A lone filter gets a twin, since the NPU's special kernels for one are often wrong."""
    if parameters[0].shape[0] > 1:
        return convolve(onnx, axes, groups, x, parameters)
    both = convolve(onnx, axes, groups, x, [_twice(onnx, part) for part in parameters])
    return _corner(onnx, both, (x.shape[0], 1, *both.shape[2:]))


def _twice(onnx: Builder, x: Value) -> Value:
    if isinstance(x.source, np.ndarray):
        return constant(np.concatenate([x.source.reshape(x.shape)] * 2), x.source.dtype)
    return onnx.add("Concat", [x, x], (2, *x.shape[1:]), axis=0)


def undilated(axes: list[Axis], weight: np.ndarray) -> tuple[list[Axis], np.ndarray]:
    """The NPU can't dilate a convolution that has a stride or three axes. Zeros fill the gaps."""
    is_plain = len(axes) < 3 and all(axis.stride == 1 for axis in axes)
    if is_plain or all(axis.dilation == 1 for axis in axes):
        return axes, weight
    spread = np.zeros((*weight.shape[:2], *(axis.span for axis in axes)), weight.dtype)
    gaps = (1, 1, *(axis.dilation for axis in axes))
    spread[tuple(slice(None, None, gap) for gap in gaps)] = weight
    return [replace(axis, kernel=axis.span, dilation=1) for axis in axes], spread


def convolve(
    onnx: Builder,
    axes: list[Axis],
    groups: int,
    x: Value,
    parameters: Sequence[Value],
    rounded: Callable[[Value], Value] | None = None,
) -> Value:
    """For a quantized layer, `rounded` puts the input back on its grid after each step."""
    wide = WIDE_PADDING if sum(axis.size > 1 for axis in axes) > 1 else WIDE_PADDING_OF_SEQUENCES
    if onnx.guarded or any(_is_padded_wrongly(axis, groups, wide) for axis in axes):
        x, axes = _padded(onnx, x, axes, 0, rounded)
    shape = (x.shape[0], parameters[0].shape[0], *(axis.outputs for axis in axes))
    attrs = _attributes(axes) | {"dilations": [axis.dilation for axis in axes]}
    return onnx.add("Conv", [x, *parameters], shape, group=groups, **attrs)


def _is_padded_wrongly(axis: Axis, groups: int, wide: int) -> bool:
    """Whether the NPU's own padding is known to give wrong numbers, or not to compile."""
    padding = max(axis.before, axis.after)
    is_unusual = axis.outputs == 1 or (groups > 1 and axis.stride > 2)
    return padding >= min(axis.span, wide) or (padding > 0 and is_unusual)


def pool(onnx: Builder, node: Node, x: Value) -> Value:
    axes, apply = axes_of(node), _maxima if node.attrs["kind"] == "maximum" else _sums
    if len(axes) < 3:
        return apply(onnx, x, axes)
    # The NPU pools planes only, so depth takes a second pass.
    (batch, channels), (depth, *plane) = x.shape[:2], axes
    x = apply(onnx, x.reshape((batch * channels, *x.shape[2:])), plane)
    area = math.prod(x.shape[2:])
    x = apply(onnx, x.reshape((batch, channels, depth.size, area)), [depth, Axis(area, area)])
    return x.reshape(node.shape)


def _sums(onnx: Builder, x: Value, axes: list[Axis]) -> Value:
    """The NPU's AveragePool is wrong for most windows that are not square."""
    channels = x.shape[1]
    ones = constant(np.ones((channels, 1, *(axis.kernel for axis in axes))), np.float16)
    return _filtered(onnx, axes, channels, x, [ones])


def _maxima(onnx: Builder, x: Value, axes: list[Axis]) -> Value:
    def max_pool(x: Value, axes: list[Axis]) -> Value:
        shape = (*x.shape[:2], *(axis.outputs for axis in axes))
        return onnx.add("MaxPool", [x], shape, **_attributes(axes))

    if not onnx.guarded and _is_usual_pooling(axes):
        return max_pool(x, axes)
    # Other windows give wrong numbers or a crash, unless they are unpadded and lie along one axis.
    x, axes = _padded(onnx, x, axes, LOWEST_HALF)
    for moving, axis in enumerate(axes):
        if axis.size != axis.outputs:
            along = [axis if at == moving else Axis(n, n) for at, n in enumerate(x.shape[2:])]
            x = max_pool(x, along)
    return x


def _is_usual_pooling(axes: list[Axis]) -> bool:
    is_square = len({(axis.kernel, axis.stride, axis.before) for axis in axes}) == 1
    return is_square and all(
        axis.outputs > 1
        and 2 * axis.before < axis.kernel
        and (axis.kernel <= 3 or axis.stride == 1)
        for axis in axes
    )


def _padded(
    onnx: Builder,
    x: Value,
    axes: list[Axis],
    fill: float,
    rounded: Callable[[Value], Value] | None = None,
) -> tuple[Value, list[Axis]]:
    """An image that holds its own padding and ends where the last window does, and its axes."""
    pads = [0, 0, *(axis.before for axis in axes), 0, 0, *(axis.after for axis in axes)]
    settle = rounded or (lambda x: x)
    if any(pads) and not rounded:
        x = onnx.apart(x)  # or a slice before it would be padded with what that cut off
    if fill:  # the NPU's Pad may fill with zeros whatever it is told
        for at, axis in enumerate(axes, start=2):
            x = _between(onnx, x, at, (axis.before, axis.after), fill)
    elif any(pads):
        shape: Dims = (*x.shape[:2], *(axis.before + axis.size + axis.after for axis in axes))
        x = settle(onnx.add("Pad", [x, integers(pads)], shape))
    shape = (*x.shape[:2], *(axis.reach for axis in axes))
    if shape != x.shape:
        x = settle(_corner(onnx, x, shape))
    return x, [
        replace(axis, size=axis.reach, before=0, stride=axis.stride if axis.outputs > 1 else 1)
        for axis in axes
    ]


def _corner(onnx: Builder, x: Value, shape: Dims) -> Value:
    return onnx.add("Slice", [x, integers([0] * len(shape)), integers(shape)], shape)


def _between(onnx: Builder, x: Value, axis: int, counts: tuple[int, int], fill: float) -> Value:
    def shape(size: int) -> Dims:
        return (*x.shape[:axis], size, *x.shape[axis + 1 :])

    before, after = ([constant(np.full(shape(n), fill), np.float16)] if n else [] for n in counts)
    joined = shape(x.shape[axis] + sum(counts))
    return onnx.add("Concat", [*before, x, *after], joined, axis=axis) if any(counts) else x


def _attributes(axes: list[Axis]) -> dict[str, Any]:
    return {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "pads": [*(axis.before for axis in axes), *(axis.after for axis in axes)],
    }
