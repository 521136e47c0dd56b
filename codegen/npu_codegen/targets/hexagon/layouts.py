"""Rules that change no value, and spare the NPU a copy or a half-empty tile."""

import math
from collections.abc import Sequence
from dataclasses import replace

from npu_codegen.analysis.constants import is_constant, scalar_of
from npu_codegen.ir import ops
from npu_codegen.ir.composites import Window
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.targets.hexagon.tiles import CHANNELS, HEIGHT

LONG_SEQUENCE = 256


def permuted(x: Node, order: Sequence[int]) -> Node:
    if x.op == "permute":
        x, order = x.inputs[0], [x.attrs["order"][axis] for axis in order]
    return ops.permute(x, order)


def merge_permutes(node: Node) -> Node | None:
    if node.op != "permute" or node.inputs[0].op != "permute":
        return None
    return permuted(node.inputs[0], node.attrs["order"])


def gelu_on_channels(node: Node) -> Node | None:
    """Its ops are cheap only with the channels last, as the NPU holds them anyway."""
    if node.op not in ("gelu", "gelu_tanh"):
        return None
    (x,) = node.inputs
    if x.op == "permute":
        source, back = x.inputs[0], x.attrs["order"]
    elif x.op == "convolution" and x.rank == 4:
        source, back = ops.permute(x, (0, 2, 3, 1)), (0, 3, 1, 2)
    else:
        return None
    return ops.permute(ops.pointwise(node.op, source), back)


def absorb_padding(node: Node) -> Node | None:
    """Zeros that a model puts around an image become its convolution's own padding."""
    if node.op != "convolution":
        return None
    x, window = node.inputs[0], node.attrs["window"]
    padding = list(window.padding)
    while x.op == "concat" and x.attrs["axis"] >= 2:
        kept = [at for at, part in enumerate(x.inputs) if scalar_of(part) != 0]
        if len(kept) != 1:
            break
        axis = x.attrs["axis"]
        padding[axis - 2] += sum(part.shape[axis] for part in x.inputs[: kept[0]])
        x = x.inputs[kept[0]]
    if x is node.inputs[0]:
        return None
    attrs = node.attrs | {"window": replace(window, padding=tuple(padding))}
    return Node(node.op, (x, *node.inputs[1:]), node.type, attrs)


def fold_sequence(node: Node) -> Node | None:
    """A convolution along a long sequence works on overlapping pieces, as the rows of an image."""
    if node.op != "convolution" or node.rank != 3 or node.shape[2] < LONG_SEQUENCE:
        return None
    (x, weight, *bias), window = node.inputs, node.attrs["window"]
    (kernel,), (stride,), (dilation,) = window.kernel, window.stride, window.dilation
    (batch, filters, outputs), (_, channels, size) = node.shape, x.shape
    width, before = math.ceil(outputs / HEIGHT), window.padding[0]
    step, reach = width * stride, (width - 1) * stride + (kernel - 1) * dilation + 1
    if not is_constant(weight) or reach > 2 * step:
        return None
    after = max((HEIGHT - 1) * step + reach - before - size, 0)
    first, last = (ops.full((batch, 1, n, channels), 0, x.dtype) for n in (before, after))
    line = ops.reshape(permuted(x, (0, 2, 1)), (batch, 1, size, channels))
    line = ops.concat([first, line, last], 2)
    image = ops.concat([ops.slice_axis(line, 2, at * step, reach) for at in range(HEIGHT)], 1)
    inputs = ops.permute(image, (0, 3, 1, 2)), ops.reshape(weight, (*weight.shape[:2], 1, kernel))
    attrs = node.attrs | {"window": Window((1, kernel), (1, stride), (0, 0), (1, dilation))}
    y = Node(node.op, (*inputs, *bias), TensorType(x.dtype, (batch, filters, HEIGHT, width)), attrs)
    rows = ops.reshape(ops.permute(y, (0, 2, 3, 1)), (batch, HEIGHT * width, filters))
    return ops.permute(ops.slice_axis(rows, 1, 0, outputs), (0, 2, 1))


def slice_without_step(node: Node) -> Node | None:
    """Every nth row is a run of channels, once n rows stand side by side."""
    if node.op != "slice" or node.dtype not in FLOATS:
        return None
    (x,), (axis, start, step) = node.inputs, (node.attrs[n] for n in ("axis", "start", "step"))
    after = math.prod(x.shape[axis + 1 :])
    if not start < step > 1 or x.shape[axis] != step * node.shape[axis] or after % CHANNELS:
        return None
    rows = ops.reshape(x, (x.numel // (step * after), step * after))
    return ops.reshape(ops.slice_axis(rows, 1, start * after, after), node.shape)


RULES = [merge_permutes, gelu_on_channels, fold_sequence, slice_without_step]
