"""Affine quantization: the `quantize` and `dequantize` composites, and what they mean.

Their operands are the tensor, a float32 scale and, unless it is 0, an integer zero point of the
scale's shape. That shape is () for one scale per tensor. Otherwise it has the tensor's rank, and
each entry serves a block of neighbours: [n, 1] is per row of [n, k], and [n, k / 32] is in groups.
"""

from npu_codegen.errors import ShapeError, Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType, limits
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.sizes import Shape, Size, is_static

QUANTIZATION = frozenset({"quantize", "dequantize"})
STORAGE = frozenset({DType.u8, DType.i8, DType.i16, DType.i32})


def quantize(
    x: Node, scale: Node, zero_point: Node | None, low: int, high: int, dtype: DType
) -> Node:
    """clamp(round(x * (1 / scale)) + zero_point, low, high), of float32."""
    if x.dtype is not DType.f32 or dtype not in STORAGE:
        raise Unsupported(f"there is no quantization from {x.dtype} to {dtype}")
    if not limits(dtype)[0] <= low <= high <= limits(dtype)[1]:
        raise Unsupported(f"{dtype} can't hold {low} to {high}")
    operands = (x, *_parameters(x.shape, scale, zero_point))
    return Node("quantize", operands, TensorType(dtype, x.shape), {"low": low, "high": high})


def dequantize(
    q: Node, scale: Node, zero_point: Node | None, low: int, high: int, packed: bool = False
) -> Node:
    """(q - zero_point) * scale, as float32, for integers from `low` to `high`.

    If `packed`, `q` is uint8 and its last axis is half as long. Each group along that axis has its
    first half in the low four bits of its bytes and its second in the high four, less `low`.
    """
    if q.dtype not in STORAGE or (packed and q.dtype is not DType.u8):
        raise Unsupported(f"there is no dequantization of {q.dtype}")
    shape = ops.resized(q.shape, q.rank - 1, 2 * q.shape[-1]) if packed else q.shape
    operands = (q, *_parameters(shape, scale, zero_point))
    attrs = {"low": low, "high": high, "packed": packed}
    return Node("dequantize", operands, TensorType(DType.f32, shape), attrs)


def _parameters(shape: Shape, scale: Node, zero_point: Node | None) -> list[Node]:
    if zero_point and zero_point.dtype not in STORAGE | {DType.i64}:
        raise Unsupported("a zero point is not an integer")
    grid = () if scale.numel == 1 else scale.shape
    if grid and len(grid) != len(shape):
        raise ShapeError(f"{scale.type} is no scale for the shape {shape}")
    for size, count in zip(shape, grid, strict=False):
        _block(size, count)
    return [ops.reshape(x, grid) for x in (ops.cast(scale, DType.f32), zero_point) if x]


def block_of(node: Node) -> Shape:
    """How many neighbours along each axis share a scale."""
    return tuple(map(_block, node.shape, node.inputs[1].shape or (1,) * node.rank))


def _block(size: Size, count: Size) -> Size:
    if count in (1, size):
        return size if count == 1 else 1
    if not is_static((size, count)) or size % count:
        raise ShapeError(f"{size} elements are not {count} equal groups")
    return size // count


def with_operands(node: Node, x: Node, scale: Node, zero_point: Node | None = None) -> Node:
    """The same quantization, of other tensors."""
    if node.op == "quantize":
        made = quantize(x, scale, zero_point, **node.attrs, dtype=node.dtype)
    else:
        made = dequantize(x, scale, zero_point, **node.attrs)
    made.origin = node.origin
    return made


def as_primitives(node: Node) -> Node:
    x, *parameters = node.inputs
    x = integers_of(node) if node.op == "dequantize" else x
    grid, block = parameters[0].shape or (1,) * node.rank, block_of(node)
    grouped = [count != 1 and size != 1 for count, size in zip(grid, block, strict=True)]

    def split(outer: Shape, inner: Shape, whole: Shape) -> list[Size]:
        """An axis that is in groups becomes two, so that the scale broadcasts."""
        axes = zip(grouped, outer, inner, whole, strict=True)
        return [n for two, first, second, one in axes for n in ((first, second) if two else (one,))]

    x = ops.reshape(ops.cast(x, DType.f32), split(grid, block, node.shape))
    spread = split(grid, (1,) * node.rank, grid)
    scale, *zero_point = (ops.reshape(ops.cast(p, DType.f32), spread) for p in parameters)
    if node.op == "dequantize":
        return ops.reshape((x - zero_point[0] if zero_point else x) * scale, node.shape)
    steps = ops.pointwise("round", x * (1 / scale))
    steps = ops.pointwise(
        "maximum", steps + zero_point[0] if zero_point else steps, node.attrs["low"]
    )
    steps = ops.pointwise("minimum", steps, node.attrs["high"])
    return ops.reshape(ops.cast(steps, node.dtype), node.shape)


def integers_of(node: Node) -> Node:
    """What a `dequantize` reads, one to an element."""
    if not node.attrs["packed"]:
        return node.inputs[0]
    length = block_of(node)[-1]
    unpacked = _unpacked(node.inputs[0], node.shape[-1] // length, length)
    return ops.reshape(unpacked + node.attrs["low"], node.shape)


def _unpacked(q: Node, groups: Size, length: Size) -> Node:
    pairs = ops.cast(ops.reshape(q, (*q.shape[:-1], groups, 1, length // 2)), DType.i32)
    shifts = ops.cast(ops.reshape(ops.iota(2), (2, 1)), DType.i32) * 4
    return ops.pointwise("shift_right", pairs, shifts) & 15
