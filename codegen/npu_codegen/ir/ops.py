"""The primitive operations of the Graph. Each function checks its operands and makes a node."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from npu_codegen.errors import InvalidGraph, ShapeError, Unsupported
from npu_codegen.ir.dtypes import COMPLEX, FLOATS, HALVES, DType, Number, convert, limits
from npu_codegen.ir.graph import Node, Role, TensorType
from npu_codegen.ir.sizes import Shape, Size, canonical, is_static, product

# Functions of floats. `round` takes ties to even.
FLOAT_FUNCTIONS = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "erf", "erfc"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"}
    | {"asinh", "acosh", "atanh", "floor", "ceil", "trunc", "round"}
    | {"sigmoid", "gelu", "gelu_tanh", "atan2", "copysign", "hypot"}
)
# On integers `div` and `fmod` truncate as in C, and the divisor must have passed `check_divisor`.
# `maximum` and `minimum` keep NaN.
ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "fmod", "pow", "neg", "abs", "maximum", "minimum"}
)
BITWISE = frozenset({"and", "or", "xor", "shift_left", "shift_right"})
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
ON_BOOL = COMPARISONS | {"add", "mul", "maximum", "minimum", "and", "or", "xor"}
POINTWISE = FLOAT_FUNCTIONS | ARITHMETIC | BITWISE | COMPARISONS | {"where", "cast"}
VIEWS = frozenset({"reshape", "permute", "slice", "expand", "unfold"})
# Each element of their result is one of an operand's.
SELECTIONS = VIEWS | {"cast", "where", "maximum", "minimum", "concat", "gather"}
CHECKS = frozenset({"check_index", "check_divisor", "check_fit"})


@dataclass(frozen=True)
class Blob:
    """The bytes of a constant, compared and printed by their dtype and hash."""

    digest: str
    data: bytes | memoryview = field(compare=False, repr=False)


@dataclass(frozen=True)
class Function(Blob):
    """A user's kernel: C++ source or a shared library. Its slot holds the address of `symbol`."""

    symbol: str
    is_source: bool


def graph_input(
    type: TensorType, strides: Shape, role: Role = Role.argument, name: str = ""
) -> Node:
    return Node("input", (), type, {"strides": strides, "role": role}, name=name)


def constant(type: TensorType, data: bytes | memoryview) -> Node:
    """A tensor from its row-major bytes."""
    digest = f"{type.dtype}-{hashlib.sha256(data).hexdigest()}"
    return Node("constant", (), type, {"blob": Blob(digest, data)})


def full(shape: Sequence[Size], value: "Number | Size", dtype: DType) -> Node:
    if isinstance(value, complex):
        raise Unsupported("there are no complex constants")
    if isinstance(value, Number):
        value = convert(value, dtype)
    return Node("full", (), TensorType(dtype, tuple(shape)), {"value": value})


def iota(size: Size) -> Node:
    return Node("iota", (), TensorType(DType.i64, (size,)))


def positions(shape: Shape, axis: int) -> Node:
    """Each element's index along `axis`, with size 1 on the other axes."""
    return reshape(iota(shape[axis]), [n if at == axis else 1 for at, n in enumerate(shape)])


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if is_static(shape + x.shape) and product(shape) != x.numel:
        raise ShapeError(f"can't reshape {x.type} to {shape}")
    source = x.inputs[0] if x.op == "reshape" else x
    return source if source.shape == shape else Node("reshape", (source,), _like(x, shape))


def permute(x: Node, order: Sequence[int]) -> Node:
    if list(order) == list(range(x.rank)):
        return x
    shape = [x.shape[axis] for axis in order]
    return Node("permute", (x,), _like(x, shape), {"order": tuple(order)})


def slice_axis(x: Node, axis: int, start: Size, length: Size, step: Size = 1) -> Node:
    """`length` elements from `start`. A negative `step` reverses."""
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    attrs = {"axis": axis, "start": canonical(start), "step": step}
    return Node("slice", (x,), _like(x, resized(x.shape, axis, length)), attrs)


def unfold(x: Node, axis: int, count: Size, length: Size, step: Size) -> Node:
    """`count` windows along `axis`, `step` apart. Their elements form a new last axis."""
    shape = (*resized(x.shape, axis, count), length)
    return Node("unfold", (x,), _like(x, shape), {"axis": axis, "step": step})


def expand(x: Node, shape: Sequence[Size]) -> Node:
    """Broadcast as NumPy does. The node's input has the rank of its result."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if x.op == "full":
        return Node("full", (), _like(x, shape), x.attrs)
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    if x.rank != len(shape) or any(n not in (1, m) for n, m in zip(x.shape, shape, strict=True)):
        raise ShapeError(f"can't broadcast {x.type} to {shape}")
    return x if x.shape == shape else Node("expand", (x,), _like(x, shape))


def unexpanded(x: Node) -> Node:
    """What `x` is a broadcast of, or else `x`."""
    return x.inputs[0] if x.op == "expand" else x


def broadcast(*nodes: Node) -> list[Node]:
    rank = max(node.rank for node in nodes)
    shape: list[Size] = [1] * rank
    for node in nodes:
        for axis, size in enumerate(node.shape, start=rank - node.rank):
            if size != 1:
                shape[axis] = size
    return [expand(node, shape) for node in nodes]


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype is dtype:
        return x
    if x.dtype in COMPLEX or dtype in COMPLEX:
        raise Unsupported(f"there is no cast from {x.dtype} to {dtype}")
    return Node("cast", (x,), TensorType(dtype, x.shape))


def pointwise(op: str, *operands: Any) -> Node:
    """Broadcast operands of one dtype, which numbers and sizes among them take."""
    nodes = broadcast(*_as_nodes(op, operands))
    dtype = nodes[0].dtype
    if op not in POINTWISE or dtype in HALVES:
        raise InvalidGraph(f"there is no {op} of {dtype}")
    if op in (BITWISE if dtype in FLOATS else FLOAT_FUNCTIONS) or (
        dtype is DType.bool and op not in ON_BOOL
    ):
        raise Unsupported(f"there is no {op} of {dtype}")
    dtype = DType.bool if op in COMPARISONS else dtype
    return Node(op, tuple(nodes), TensorType(dtype, nodes[0].shape))


def where(condition: Node, chosen: Any, otherwise: Any) -> Node:
    nodes = broadcast(condition, *_as_nodes("where", (chosen, otherwise)))
    return Node("where", tuple(nodes), nodes[1].type)


def _as_nodes(op: str, operands: Sequence[Any]) -> list[Node]:
    dtypes = {x.dtype for x in operands if isinstance(x, Node)}
    if len(dtypes) != 1:
        raise InvalidGraph(f"the operands of {op} need one dtype, not {sorted(dtypes)}")
    (dtype,) = dtypes
    return [x if isinstance(x, Node) else full((), x, dtype) for x in operands]


def reduce(x: Node, kind: str, axes: Sequence[int]) -> Node:
    """The `sum`, `prod`, `maximum` or `minimum` over `axes`, which keep size 1."""
    if x.dtype in HALVES:
        raise InvalidGraph(f"there is no {kind} of {x.dtype}")
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return Node("reduce", (x,), _like(x, shape), {"kind": kind, "axes": axes}) if axes else x


def identity_of(kind: str, dtype: DType) -> Number:
    lowest, highest = limits(dtype)
    return convert({"sum": 0, "prod": 1, "maximum": lowest, "minimum": highest}[kind], dtype)


def concat(parts: Sequence[Node], axis: int) -> Node:
    if len({(part.dtype, resized(part.shape, axis, 0)) for part in parts}) != 1:
        raise ShapeError(f"can't join {[str(part.type) for part in parts]} on axis {axis}")
    filled = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in filled))
    return Node("concat", tuple(filled), _like(parts[0], shape), {"axis": axis})


def check_index(index: Node, size: Size, wrap: bool) -> Node:
    """`index` as int64, or a fault if any is outside [0, size). With `wrap`, -1 is the last."""
    index = cast(index, DType.i64)
    return Node("check_index", (index,), index.type, {"size": size, "wrap": wrap})


def check_divisor(x: Node) -> Node:
    """`x`, or a fault if any element is zero."""
    if x.op == "full" and isinstance(x.attrs["value"], int) and x.attrs["value"] != 0:
        return x
    return Node("check_divisor", (x,), x.type)


def check_fit(fits: Node) -> Node:
    """`fits`, or a fault if it is false: a number overflows the dtype that it is meant for."""
    return Node("check_fit", (fits,), fits.type)


def gather(x: Node, indices: Sequence[Node], axis: int) -> Node:
    """NumPy's x[:, ..., i, j] for in-range indices, the first of which applies to `axis`."""
    indices = broadcast(*indices)
    shape = indexed_shape(x, indices, axis)
    return Node("gather", (x, *indices), _like(x, shape), {"axis": axis})


def scatter(x: Node, indices: Sequence[Node], axis: int, values: Node, add: bool = False) -> Node:
    """`x` with `values` written, or added, where `gather` would read, in row-major order."""
    indices = broadcast(*indices)
    values = expand(values, indexed_shape(x, indices, axis))
    if values.dtype is not x.dtype or (add and x.dtype in HALVES):
        raise InvalidGraph(f"can't scatter {values.dtype} into {x.dtype}")
    return Node("scatter", (x, values, *indices), x.type, {"axis": axis, "add": add})


def indexed_shape(x: Node, indices: Sequence[Node], axis: int) -> Shape:
    return x.shape[:axis] + indices[0].shape + x.shape[axis + len(indices) :]


def flat_index(indices: Sequence[Node], sizes: Shape) -> Node:
    """Indices into axes of `sizes`, as a vector of indices into those axes merged."""
    flat = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + index
    return reshape(flat, (flat.numel,))


def result(node: Node, index: int, type: TensorType) -> Node:
    """One of the values of a node that has several."""
    return Node("result", (node,), type, {"index": index})


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], canonical(size), *shape[axis + 1 :])


def _like(x: Node, shape: Sequence[Size]) -> TensorType:
    return TensorType(x.dtype, tuple(shape))
