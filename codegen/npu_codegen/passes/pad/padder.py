"""Padded tensors, and the few ways to hide their padding."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import sympy

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType, Number
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.sizes import Shape, Size, canonical, is_static, product


class NotPaddable(Unsupported):
    """`node` needs some of its sizes to be exact: `sizes`, or else all."""

    def __init__(self, node: Node, reason: str, sizes: Iterable[Size] = ()) -> None:
        super().__init__(reason)
        sizes = tuple(sizes) or (size for part in (node, *node.inputs) for size in part.shape)
        self.origin = node.origin
        self.symbols = {s for size in sizes if not isinstance(size, int) for s in size.free_symbols}


@dataclass(frozen=True)
class Axis:
    """Where the real elements lie. In a plain axis, which has one part, they come first. An axis
    that was merged from others has a part for each, and padding at the end of each part."""

    parts: Shape  # their true sizes, outermost first
    is_uniform: bool = False  # all along it is the same, so it fits any other parts too

    @property
    def size(self) -> Size:
        return product(self.parts)

    @property
    def is_padded(self) -> bool:
        return not is_static(self.parts)


def plain_axes(shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis((size,)) for size in shape)


@dataclass(frozen=True)
class Value:
    node: Node  # it has fixed sizes
    axes: tuple[Axis, ...]

    def with_axis(self, node: Node, at: int, axis: Axis) -> "Value":
        return Value(node, (*self.axes[:at], axis, *self.axes[at + 1 :]))


@dataclass(frozen=True)
class Length:
    """An input that holds one number: `size`, or else `dividend / size`."""

    size: Size
    dtype: DType
    dividend: int | None = None


@dataclass
class Padder:
    bounds: Mapping[sympy.Symbol, int]
    rooms: dict[Size, int] = field(default_factory=dict)
    lengths: dict[Length, Node] = field(default_factory=dict)
    nonempty: set[Size] = field(default_factory=set)  # the sizes that must not be zero

    def room(self, size: Size) -> int:
        """The most that `size` can be. A term that is subtracted may be zero."""
        if isinstance(size, int):
            return size
        if size not in self.rooms:
            terms = size.as_coefficients_dict().items()
            kept = (factor * term for term, factor in terms if factor > 0 or term == 1)
            self.rooms[size] = max(int(sum(kept, sympy.S.Zero).subs(self.bounds)), 1)
        return self.rooms[size]

    def shape(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self.room, sizes))

    def number(self, size: Size, dtype: DType = DType.i64) -> Node:
        if isinstance(size := canonical(size), int):
            return ops.full((), size, dtype)
        return ops.cast(
            self._input(Length(size, DType.f32 if dtype in FLOATS else DType.i64)), dtype
        )

    def stretch(self, x: Value, axes: Iterable[int]) -> Node:
        """The elements along `axes`, padding included, for each real one."""
        sizes = [x.axes[axis].size for axis in axes]
        self.nonempty.update(sizes)
        length = Length(product(sizes), DType.f32, math.prod(self.shape(sizes)))
        return ops.cast(self._input(length), x.node.dtype)

    def _input(self, length: Length) -> Node:
        if length not in self.lengths:
            type = TensorType(length.dtype, ())
            self.lengths[length] = ops.graph_input(type, (), name="a true size")
        return self.lengths[length]

    def positions(self, size: Size) -> Node:
        """0, 1, 2 and so on, which stays at the last real position through the padding."""
        steps = ops.iota(self.room(size))
        if isinstance(size, int):
            return steps
        self.nonempty.add(size)
        return ops.pointwise("minimum", steps, self.number(size - 1))

    def is_real(self, x: Value, axes: Iterable[int]) -> Node | None:
        """A mask that broadcasts to `x`, or None if these axes have no padding."""
        masks = []
        for at in (at for at in axes if x.axes[at].is_padded):
            parts = x.axes[at].parts
            rooms = self.shape(parts)
            tests = (
                ops.positions(rooms, n) < self.number(size)
                for n, size in enumerate(parts)
                if not isinstance(size, int)
            )
            mask = ops.expand(functools.reduce(operator.and_, tests), rooms)
            masks.append(along(mask, at, x.node.rank))
        return functools.reduce(operator.and_, masks) if masks else None

    def filled(self, x: Value, axes: Iterable[int], filling: Node | Number) -> Node:
        """`x` with `filling` in the padding of these axes."""
        mask = self.is_real(x, axes)
        return _choose(mask, x.node, filling) if mask else x.node

    def filled_from_start(self, x: Value, axes: Iterable[int]) -> Node:
        """The padding repeats the first element, so extremes are those of the real ones."""
        first, padded = x.node, [at for at in axes if x.axes[at].is_padded]
        for at in padded:
            self.nonempty.add(x.axes[at].size)
            first = ops.slice_axis(first, at, 0, 1)
        return self.filled(x, padded, first)

    def filled_from_end(self, x: Value, axes: Iterable[int]) -> Node:
        """The padding of these plain axes repeats the last real element."""
        node = x.node
        for at in (at for at in axes if x.axes[at].is_padded):
            node = ops.gather(node, [self.positions(x.axes[at].size)], at)
        return node


def _choose(mask: Node, x: Node, filling: Node | Number) -> Node:
    """A quantized layer must read its integers directly, and zero is exact in their grid."""
    if x.op == "dequantize" and (rounded := x.inputs[0]).op == "quantize" and filling == 0:
        chosen = ops.where(mask, rounded.inputs[0], 0)
        integers = Node(rounded.op, (chosen, *rounded.inputs[1:]), rounded.type, rounded.attrs)
        return Node(x.op, (integers, *x.inputs[1:]), x.type, x.attrs)
    return ops.where(mask, x, filling)


def along(x: Node, axis: int, rank: int) -> Node:
    """All of `x`, laid along one of `rank` axes."""
    return ops.reshape(x, ops.resized((1,) * rank, axis, x.numel))


def fit(x: Node, axis: int, room: int) -> Node:
    """`x` cut or lengthened to `room`. Repeating an element keeps values in their usual range."""
    have = x.shape[axis]
    if have >= room:
        return ops.slice_axis(x, axis, 0, room)
    last = ops.slice_axis(x, axis, have - 1, 1)
    return ops.concat([x, ops.expand(last, ops.resized(x.shape, axis, room - have))], axis)
