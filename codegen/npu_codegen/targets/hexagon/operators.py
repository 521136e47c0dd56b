"""A legalized node as ONNX operators.

A node's Value has the node's rank, but keeps size 1 on the axes along which it is broadcast until
an operator needs it dense. Axes are merged wherever there would be more than the NPU takes.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from npu_codegen.analysis.constants import NUMPY_TYPES
from npu_codegen.formats.onnx import element_type
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.half import LARGEST_HALF
from npu_codegen.targets.hexagon import blocks, ranking, windows
from npu_codegen.targets.hexagon.builder import (
    MAX_RANK,
    Builder,
    Dims,
    Value,
    constant,
    integers,
)
from npu_codegen.targets.hexagon.half import LARGEST_DIVISOR, LOWEST_EXPONENT
from npu_codegen.targets.hexagon.tiles import as_held, held_image, image_for

Operator = Callable[..., Value]

POINTWISE = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "pow", "neg", "abs", "sqrt")},
    **{name: name.title() for name in ("exp", "log", "tanh", "atan", "sigmoid", "sin", "cos")},
    **{name: name.title() for name in ("floor", "ceil", "round", "and", "or", "xor", "not")},
    "maximum": "Max",
    "minimum": "Min",
    "where": "Where",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
REDUCTIONS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "maximum": "ReduceMax",
    "minimum": "ReduceMin",
}


def dense(onnx: Builder, value: Value, shape: Dims) -> Value:
    if value.shape == shape:
        return value
    if isinstance(value.source, np.ndarray):
        array = np.broadcast_to(value.source.reshape(value.shape), shape)
        return constant(array, array.dtype)
    if len(shape) <= MAX_RANK:
        return onnx.add("Expand", [value, integers(shape)], shape)
    for axis, size in enumerate(shape):
        before, _, after = _around(value.shape, axis)
        grown = dense(onnx, value.reshape(_around(value.shape, axis)), (before, size, after))
        value = grown.reshape((*value.shape[:axis], size, *value.shape[axis + 1 :]))
    return value


def pointwise(onnx: Builder, node: Node, *operands: Value) -> Value:
    if node.op == "abs" and onnx.tiled and len(operands[0].stored) == 4:  # as the watch's are
        return _as_stored(onnx, "Abs", *operands)
    write = _on_tiles if node.inputs[-1].dtype in FLOATS else _broadcasting
    return write(onnx, POINTWISE[node.op], operands)


def clamp(onnx: Builder, node: Node, x: Value) -> Value:
    low, high = node.attrs["low"], node.attrs["high"]
    if (low, high) == (0, LARGEST_HALF):
        return _on_tiles(onnx, "Relu", [x])
    return _on_tiles(onnx, "Clip", [x], *(onnx.exact(np.array(n, np.float16)) for n in (low, high)))


def _as_stored(onnx: Builder, op: str, x: Value) -> Value:
    return onnx.add(op, [x.reshape(x.stored)], x.stored).reshape(x.shape)


def gelu(onnx: Builder, node: Node, x: Value) -> Value:
    return _as_stored(onnx, "Gelu", x)


def affine(onnx: Builder, node: Node, x: Value) -> Value:
    """With a number for each channel, the vendor's compiler makes one pass of both ops."""
    shape = (*[1] * (len(x.shape) - 1), *x.shape[-1:])
    for op, name in (("Mul", "scale"), ("Add", "shift")):
        x = _on_tiles(onnx, op, [x, constant(np.full(shape, node.attrs[name]), np.float16)])
    return x


def _on_tiles(onnx: Builder, op: str, operands: Sequence[Value], *numbers: Value) -> Value:
    """Matrices are taken as images, and so are the rows and columns that are broadcast to them."""
    shape = tuple(map(max, zip(*(x.shape for x in operands), strict=True)))
    rows, counts = math.prod(shape[:-1]), [math.prod(x.shape[:-1]) for x in operands]
    image = image_for(onnx, operands, rows) if len(shape) in (2, 3) else None
    if onnx.tiled and len(shape) == 4 and shape[2] == 1:  # one token's heads stay in their groups
        image = held_image(operands, rows)
    if not image or not set(counts) <= {1, rows}:
        return _broadcasting(onnx, op, operands, *numbers)
    planes = [image if count == rows else (1, 1, 1) for count in counts]
    images = [x.reshape((*plane, x.shape[-1])) for x, plane in zip(operands, planes, strict=True)]
    return _broadcasting(onnx, op, images, *numbers).reshape(shape)


def cast(onnx: Builder, node: Node, x: Value) -> Value:
    if node.compute_type is node.inputs[0].compute_type:
        return x
    return _broadcasting(onnx, "Cast", [x], to=element_type(NUMPY_TYPES[node.compute_type]))


def _broadcasting(
    onnx: Builder, op: str, operands: Sequence[Value], *numbers: Value, **attrs: Any
) -> Value:
    columns = list(zip(*(operand.shape for operand in operands), strict=True))
    shape = tuple(map(max, columns))
    # The vendor's compiler takes a column times a row, if both are reshapes of like tensors, for
    # a product of those tensors. The rest of the result is then whatever was in memory.
    if op == "Mul" and math.prod(operands[0].shape) == math.prod(operands[1].shape):
        operands = [dense(onnx, operands[0], shape), operands[1]]
        columns = list(zip(*(operand.shape for operand in operands), strict=True))
    if len(shape) < MAX_RANK:
        if op == "Add":
            operands = [_across_batch(onnx, x, shape[:1]) for x in operands]
        return onnx.add(op, [*operands, *numbers], shape, **attrs)
    runs = _runs(shape, [tuple(size == 1 for size in column) for column in columns])
    if len(runs) >= MAX_RANK:
        operands, runs = [dense(onnx, x, shape) for x in operands], [list(range(len(shape)))]
    merged = [x.reshape(_merged(x.shape, runs)) for x in operands]
    return onnx.add(op, [*merged, *numbers], _merged(shape, runs), **attrs).reshape(shape)


def _across_batch(onnx: Builder, x: Value, batch: Dims) -> Value:
    """Position embeddings that the NPU broadcasts on their way into a norm reach one item only."""
    is_table = sum(size != 1 for size in x.shape) > 1
    return dense(onnx, x, batch + x.shape[1:]) if is_table else x


def permute(onnx: Builder, node: Node, x: Value) -> Value:
    order = node.attrs["order"]
    kept = [axis for axis in range(len(order)) if x.shape[axis] != 1]
    moved = [kept.index(axis) for axis in order if axis in kept]
    shape = [x.shape[axis] for axis in order]
    if moved == sorted(moved):
        return x.reshape(shape)
    if len(order) <= MAX_RANK:
        return onnx.add("Transpose", [x], shape, perm=list(order))
    if node.dtype in FLOATS and (spread := blocks.permuted_into_blocks(onnx, x, order)):
        return spread
    # Each step brings one axis forward to its place, as a transpose of four merged axes.
    axes = list(range(len(order)))
    for place, axis in enumerate(order):
        at, sizes = axes.index(axis), x.shape
        done, passed, rest = (
            math.prod(s) for s in (sizes[:place], sizes[place:at], sizes[at + 1 :])
        )
        if passed != 1 and sizes[at] != 1:
            source = x.reshape((done, passed, sizes[at], rest))
            x = onnx.add("Transpose", [source], (done, sizes[at], passed, rest), perm=[0, 2, 1, 3])
        axes.insert(place, axes.pop(at))
        x = x.reshape((*sizes[:place], sizes[at], *sizes[place:at], *sizes[at + 1 :]))
    return x


def slice_axis(onnx: Builder, node: Node, x: Value) -> Value:
    axis, start, step = (node.attrs[name] for name in ("axis", "start", "step"))
    length, shape = node.shape[axis], node.shape
    if node.rank > MAX_RANK:
        x, shape, axis = x.reshape(_around(x.shape, axis)), _around(shape, axis), 1
    elif axis == node.rank - 1 and step == 1:
        (x,) = as_held(onnx, x)
        shape, axis = (*x.shape[:-1], length), len(x.shape) - 1
    end = start + (length - 1) * step + (1 if step > 0 else -1)
    bounds = (start, end if end >= 0 else -x.shape[axis] - 1, axis, step)
    return onnx.add("Slice", [x, *(integers([n]) for n in bounds)], shape).reshape(node.shape)


def concat(onnx: Builder, node: Node, *parts: Value) -> Value:
    axis, shape = node.attrs["axis"], node.shape
    if node.rank >= MAX_RANK:
        parts = tuple(part.reshape(_around(part.shape, axis)) for part in parts)
        axis, shape = 1, _around(shape, axis)
    if not any(map(_is_uniform, parts)):
        if axis == len(shape) - 1:
            parts = tuple(as_held(onnx, *parts))
            shape, axis = (*parts[0].shape[:-1], shape[-1]), len(parts[0].shape) - 1
        return onnx.add("Concat", parts, shape, axis=axis).reshape(node.shape)
    # The vendor's compiler takes a join with one repeated number for padding. It merges that with a
    # slice before it, and pads with what was cut off.
    joined = onnx.add("Concat", [_apart(onnx, x, node.dtype) for x in parts], shape, axis=axis)
    if node.dtype is DType.bool:
        joined = onnx.add("Greater", [joined, constant([0], np.int32)], shape)
    return joined.reshape(node.shape)


def _is_uniform(x: Value) -> bool:
    return isinstance(x.source, np.ndarray) and x.source.min() == x.source.max()


def _apart(onnx: Builder, x: Value, dtype: DType) -> Value:
    """`x` behind a clamp that changes no value. Booleans become integers, which can be clamped."""
    if isinstance(x.source, np.ndarray):
        return constant(x.source.reshape(x.shape), np.int32) if dtype is DType.bool else x
    if dtype in FLOATS:
        return onnx.apart(x)
    if dtype is DType.bool:
        x = onnx.add("Cast", [x], x.shape, to=element_type(np.int32))
    return onnx.add("Max", [x, constant([-(2**31) + 1], np.int32)], x.shape)


def reduce(onnx: Builder, node: Node, x: Value) -> Value:
    op, axes = REDUCTIONS[node.attrs["kind"]], node.attrs["axes"]
    if axes == (node.rank - 1,) and node.rank < MAX_RANK:
        (x,) = as_held(onnx, x)
        y = onnx.add(op, [x, integers([len(x.shape) - 1])], (*x.shape[:-1], 1))
        return y.reshape(node.shape)
    if node.numel == 1 and onnx.tiled and len(x.stored) == 4 and isinstance(x.source, str):
        return onnx.add(op, [x.reshape(x.stored), integers(range(4))], (1,) * 4).reshape(node.shape)
    if node.rank < MAX_RANK:
        return onnx.add(op, [x, integers(axes)], node.shape)
    for axis in axes:
        before, _, after = merged = _around(x.shape, axis)
        result = onnx.add(op, [x.reshape(merged), integers([1])], (before, 1, after))
        x = result.reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return x


def gather(onnx: Builder, node: Node, x: Value, index: Value) -> Value:
    return onnx.add("Gather", [x, index], node.shape, axis=node.attrs["axis"])


def scatter(onnx: Builder, node: Node, x: Value, values: Value, index: Value) -> Value:
    column = index.reshape((*index.shape, 1))
    if isinstance(column.source, np.ndarray):
        wide = constant(column.source.reshape(column.shape), np.int64)
    else:
        wide = onnx.add("Cast", [column], column.shape, to=element_type(np.int64))
    return onnx.add("ScatterND", [x, wide, values], node.shape)


def matmul(onnx: Builder, node: Node, a: Value, b: Value, *bias: Value) -> Value:
    if a.shape[-1] == 1:  # nothing is summed, and the vendor's compiler rejects some of these
        y = _broadcasting(onnx, "Mul", [a, b])
        return _broadcasting(onnx, "Add", [y, bias[0].reshape((1, y.shape[1]))]) if bias else y
    if node.rank == 2 and onnx.tiled and not (bias or isinstance(b.source, np.ndarray)):
        pixels = image_for(onnx, [a], a.shape[0]) or (1, 1, a.shape[0])
        operands = [a.reshape((*pixels, a.shape[1])), b.reshape((1, 1, *b.shape))]
        return onnx.add("MatMul", operands, (*pixels, b.shape[1])).reshape(node.shape)
    if node.rank != 2 or not isinstance(b.source, np.ndarray):
        return onnx.add("Gemm" if bias else "MatMul", [a, b, *bias], node.shape)
    # The vendor wants a row for each output, as a linear layer has, and transposes slowly.
    weight = constant(b.source.reshape(b.shape).T, b.source.dtype)
    if onnx.guarded:  # another kernel than the first lowering's
        return onnx.add("Gemm", [a, weight, *bias], node.shape, transB=1)
    # The vendor's compiler merges a Gemm with the reshapes around it, whatever they do to the last
    # axis. It leaves a convolution alone, and the transposes cancel against its own.
    (rows, inputs), outputs = a.shape, node.shape[1]
    batch, *plane = image_for(onnx, [a], rows) or (1, 1, rows)
    image = a.reshape((batch, *plane, inputs))
    image = onnx.add("Transpose", [image], (batch, inputs, *plane), perm=[0, 3, 1, 2])
    filters = weight.reshape((outputs, inputs, 1, 1))
    y = onnx.add("Conv", [image, filters, *bias], (batch, outputs, *plane))
    y = onnx.add("Transpose", [y], (batch, *plane, outputs), perm=[0, 2, 3, 1])
    return y.reshape(node.shape)


def softmax(onnx: Builder, node: Node, x: Value) -> Value:
    if "shortcut" not in node.attrs:
        return _careful_softmax(onnx, node, *as_held(onnx, x)).reshape(node.shape)
    if onnx.tiled and len(x.stored) == 4 and x.stored[-1] == x.shape[-1]:
        x = x.reshape(x.stored)
    return onnx.add("Softmax", [x], x.shape, axis=-1).reshape(node.shape)


def _careful_softmax(onnx: Builder, node: Node, x: Value) -> Value:
    """The NPU's Softmax loses digits in proportion to a row's maximum, and errs up to twice as
    much as its parts even without one. Its LogSoftmax is simply wrong on some long rows.

    The clamp suits Exp, and keeps the vendor's compiler from dropping the subtraction as redundant.
    It comes first, since v81 turns a difference that overflows into NaN.
    """
    last, rows = integers([len(x.shape) - 1]), (*x.shape[:-1], 1)
    largest = onnx.add("ReduceMax", [x, last], rows)
    lowest = onnx.add("Add", [largest, constant([LOWEST_EXPONENT], np.float16)], rows)
    exponent = onnx.add("Sub", [onnx.add("Max", [x, lowest], x.shape), largest], x.shape)
    powers = onnx.add("Exp", [exponent], x.shape)
    # The sum of a long row may be too large to hold or to divide by, so its terms are scaled down.
    scale = 1 / 2 ** ((x.shape[-1] - 1) // int(LARGEST_DIVISOR)).bit_length()
    if scale != 1:
        powers = onnx.add("Mul", [powers, constant([scale], np.float16)], x.shape)
    if node.op == "softmax" and scale == 1:  # the matrix unit spares the vector unit a pass
        ones = constant(np.ones((x.shape[-1], 1)), np.float16)
        total = onnx.add("MatMul", [powers, ones], rows)
    else:
        total = onnx.add("ReduceSum", [powers, last], rows)
    if node.op == "softmax":
        share = onnx.add("Div", [constant([1], np.float16), total], rows)
        return onnx.add("Mul", [powers, share], x.shape)
    shift = onnx.add("Log", [total], rows)
    if scale != 1:
        shift = onnx.add("Sub", [shift, constant([math.log(scale)], np.float16)], rows)
    return onnx.add("Sub", [onnx.add("Sub", [x, largest], x.shape), shift], x.shape)


def norm(onnx: Builder, node: Node, x: Value, *parameters: Value) -> Value:
    op = "LayerNormalization" if node.op == "layer_norm" else "RMSNormalization"
    parameters = parameters or (constant(np.ones(node.shape[-1]), np.float16),)
    if onnx.guarded or node.op == "rms_norm":  # which gives garbage at some shapes of more axes
        x = x.reshape((math.prod(node.shape[:-1]), node.shape[-1]))
    elif node.rank < 4 and (image := image_for(onnx, [x], math.prod(node.shape[:-1]))):
        x = x.reshape((*image, node.shape[-1]))
    y = onnx.add(op, [x, *parameters], x.shape, axis=-1, epsilon=float(node.attrs["eps"]))
    return y.reshape(node.shape)


def _around(shape: Dims, axis: int) -> Dims:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _runs(shape: Dims, kinds: Sequence[Hashable]) -> list[list[int]]:
    """Neighbouring axes of one kind, leaving out those of size 1."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    return [list(run) for _, run in itertools.groupby(axes, kinds.__getitem__)]


def _merged(shape: Dims, runs: Sequence[Sequence[int]]) -> Dims:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)


# These take their operands as they are, still broadcast. The rest need them dense.
BROADCASTING: dict[str, Operator] = {
    "cast": cast,
    "affine": affine,
    "clamp": clamp,
    "gelu": gelu,
    "gelu_tanh": gelu,
    "permute": permute,
    "expand": lambda onnx, node, x: x,
}
BROADCASTING |= dict.fromkeys(POINTWISE, pointwise)
DENSE: dict[str, Operator] = {
    "reshape": lambda onnx, node, x: x.reshape(node.shape),
    "slice": slice_axis,
    "concat": concat,
    "reduce": reduce,
    "gather": gather,
    "scatter": scatter,
    "matmul": matmul,
    "convolution": windows.convolution,
    "pool": windows.pool,
    "top_k": ranking.top_k,
    "softmax": softmax,
    "log_softmax": softmax,
    "layer_norm": norm,
    "rms_norm": norm,
}
