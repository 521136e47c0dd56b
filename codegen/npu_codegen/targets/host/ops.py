"""The ops that only `host` has: those on packed weights and on channels-last images.

A product or a window op gives a matrix with a row for every position of every image, and a column
for every filter.
"""

from dataclasses import dataclass

from npu_codegen.ir import ops
from npu_codegen.ir.composites import Window
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.sizes import Shape, product

# As in native/packed.h.
DEPTH_UNIT, COLUMN_UNIT, MIN_CHANNELS, MAX_WINOGRAD_CHANNELS = 8, 32, 16, 768
MAX_WINDOW_FLOATS = 128 << 10
# The bits of a step of depth, and the elements in it.
FORMATS = {
    "Float32": (32, 1),
    "Float16": (16, 1),
    "Bfloat16": (16, 1),
    "Int8": (8, 1),
    "Int4": (4, 1),
    "Int16Input": (16, 2),
    "Uint8Input": (32, 4),
    "FullUint8Input": (32, 4),
    "OffsetUint8Input": (32, 4),
    "Int16Points": (32, 2),
    "Bfloat16Input": (32, 2),
    "Float16Input": (32, 2),
}
# The formats whose input is not float32. It is read four bytes at a time.
INPUT_TYPES = {
    "Int16Input": DType.i16,
    "Uint8Input": DType.u8,
    "FullUint8Input": DType.u8,
    "OffsetUint8Input": DType.u8,
    "Int16Points": DType.u8,
    "Bfloat16Input": DType.bf16,
    "Float16Input": DType.f16,
}


@dataclass(frozen=True)
class Weights:
    """A [depth, columns] matrix as it is to be stored.

    Integers stand for (values - zeros) * scales, which have a row for each `group` rows of values.
    The product is then multiplied by `factors`, one for each column. An integer input whose zero is
    `input_zero` is padded with that, and what it adds to the product is taken off again:
    `input_offset` of it by the kernel itself. `function` is the one of native/packed.h that
    multiplies a matrix by them.
    """

    format: str
    values: Node
    scales: Node | None = None
    zeros: Node | None = None
    group: int = 0
    factors: Node | None = None
    input_zero: Node | None = None
    function: str = "packed_matmul"
    input_offset: Node | None = None


def dense(x: Node) -> Node:
    """A row-major copy. Unlike a view, it can be made ahead of the calls."""
    return Node("dense", (x,), x.type)


def pack(matrices: Node, format: str = "Float32") -> Node:
    """[count, depth, columns], or one matrix, as bytes in an order that the kernels choose."""
    count, depth, columns = shape = (1, *matrices.shape)[-3:]
    bits, elements = FORMATS[format]
    steps = depth // elements
    size = count * (steps + -steps % DEPTH_UNIT) * (columns + -columns % COLUMN_UNIT) * bits // 8
    source = ops.reshape(matrices, shape)
    return Node("pack", (source,), TensorType(DType.u8, (size,)), {"format": format})


def packed_product(
    x: Node,
    weights: Weights,
    window: Window | None = None,
    output: Shape = (),
    transformed: Node | None = None,
) -> Node:
    """A matrix times `weights`; or with `window`, the windows of [batch, height, width, channels].

    `transformed` is the same filters for Winograd's method, as [points, channels, filters].
    """
    depth, columns = weights.values.shape
    offset = weights.input_offset
    zeros = ops.reshape(offset, (1, 1)) if offset else weights.zeros
    parts = {"scales": weights.scales, "zeros": zeros, "transformed": transformed}
    extras = {name: pack(part) for name, part in parts.items() if part}
    zero = weights.input_zero
    filler = [ops.cast(zero, DType.u8)] if zero and window else []
    attrs = {
        "format": weights.format,
        "depth": depth,
        "group": weights.group,
        "extras": tuple(extras),
        "points": transformed.shape[0] if transformed else 0,
        "window": window,
        "output": output,
        "filled": bool(filler),
        "function": weights.function,
    }
    inputs = (x, pack(weights.values, weights.format), *extras.values(), *filler)
    type = TensorType(DType.f32, (product((x.shape[0], *output)), columns))
    result = Node("packed_product", inputs, type, attrs)
    if zero:
        rest = zero - offset if offset else zero
        result = result - ops.reduce(ops.cast(weights.values, DType.f32), "sum", [0]) * rest
    return result * weights.factors if weights.factors else result


def direct_product(
    x: Node, filters: Node, window: Window, output: Shape, transformed: Node | None = None
) -> Node:
    """The windows of [batch, height, width, channels], read where they lie, times float32
    [groups, depth, filters of a group]. `transformed` has each group's points in turn."""
    groups, depth, columns = filters.shape
    type = TensorType(DType.f32, (product((x.shape[0], *output)), groups * columns))
    attrs = {"groups": groups, "depth": depth, "window": window, "output": output}
    attrs["points"] = transformed.shape[0] // groups if transformed else 0
    return Node(
        "direct_product", (x, *map(pack, filter(None, (filters, transformed)))), type, attrs
    )


def sampled_product(a: Node, b: Node, picks: Node) -> Node:
    """Element [h, i, j] is the dot product of a[h, i] and b[h, picks[h, i, j]]."""
    return Node("sampled_product", (a, b, picks), TensorType(DType.f32, picks.shape))


def channelwise(x: Node, kind: str, window: Window, output: Shape, *weight: Node) -> Node:
    """The `maximum`, the `sum`, or the `product` with [taps, channels], of each window."""
    type = TensorType(DType.f32, (product((x.shape[0], *output)), x.shape[3]))
    attrs = {"kind": kind, "window": window, "output": output}
    return Node("channelwise", (x, *weight), type, attrs)
