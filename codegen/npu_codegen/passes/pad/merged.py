"""Reshapes. Merging axes leaves the padding where it is, in the middle of the new axis, so that
splitting them again, as after a linear layer, moves nothing."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import sympy

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.sizes import Shape, Size, canonical, product
from npu_codegen.passes.pad.padder import Axis, Padder, Value, along, fit, plain_axes


def reshape(padder: Padder, node: Node, x: Value) -> Value:
    old, new = node.inputs[0].shape, node.shape
    start = _common_length(old, new)
    end = _common_length(old[start:][::-1], new[start:][::-1])
    before, after = x.axes[:start], x.axes[len(old) - end :]
    parts = [part for axis in x.axes[start : len(old) - end] for part in axis.parts]
    sizes = new[start : len(new) - end]
    made, axes = x.node, _regrouped(_joined(parts), sizes)
    if axes is None or any(math.prod(padder.shape(a.parts)) != padder.room(a.size) for a in axes):
        # Whole rows move, as wide as both shapes allow.
        width = math.gcd(_fixed_tail(parts), _fixed_tail(sizes))
        outer, tail = made.shape[:start], made.shape[len(old) - end :]
        rows = product(made.shape[start : len(old) - end]) // width
        made = ops.reshape(made, (*outer, rows, width * product(tail)))
        made = _moved(padder, made, start, _in_rows(parts, width), _in_rows(sizes, width))
        axes = plain_axes(sizes)
    return Value(ops.reshape(made, padder.shape(new)), (*before, *axes, *after))


def arranged(padder: Padder, x: Value, at: int, axis: Axis) -> Value:
    """`x` with the real elements of one axis where `axis` has them."""
    if x.axes[at].is_uniform or x.axes[at].parts == axis.parts:
        return x.with_axis(x.node, at, axis)
    return x.with_axis(_moved(padder, x.node, at, x.axes[at].parts, axis.parts), at, axis)


def made_plain(padder: Padder, x: Value, axes: Iterable[int] | None = None) -> Value:
    for at in range(len(x.axes)) if axes is None else axes:
        x = arranged(padder, x, at, Axis((x.axes[at].size,)))
    return x


def aligned(padder: Padder, values: Sequence[Value], axes: Iterable[int]) -> list[Value]:
    """`values`, with their real elements in the same places along these axes."""
    for at in axes:
        found = (value.axes[at] for value in values)
        axis = max(found, key=lambda axis: (not axis.is_uniform, len(axis.parts)))
        values = [arranged(padder, value, at, axis) for value in values]
    return list(values)


def _moved(padder: Padder, x: Node, at: int, old: Shape, new: Shape) -> Node:
    if len(old) == len(new) == 1:
        return fit(x, at, padder.room(new[0]))
    index = _flat_positions(padder, new, new)
    if len(old) > 1:  # a scatter inverts the positions, as an NPU can't divide integers
        rooms = padder.shape(old)
        nothing = ops.full((max(math.prod(rooms), index.numel),), 0, DType.i64)
        places = _flat_positions(padder, old, rooms)
        index = ops.gather(
            ops.scatter(nothing, [_flat_positions(padder, old, old)], 0, places), [index], 0
        )
    return ops.gather(x, [index], at)


def _flat_positions(padder: Padder, parts: Shape, sizes: Shape) -> Node:
    """Where each element of a padded axis with these `parts` lies in an axis made of `sizes`."""
    terms = [
        along(padder.positions(part) * padder.number(product(sizes[at + 1 :])), at, len(parts))
        for at, part in enumerate(parts)
    ]
    flat = sum(terms[1:], terms[0])
    return ops.reshape(flat, (flat.numel,))


def _joined(parts: Iterable[Size]) -> Shape:
    """A part without padding only lengthens the one before it."""
    joined: list[Size] = []
    for part in parts:
        if isinstance(part, int) and joined:
            joined[-1] = canonical(joined[-1] * part)
        elif part != 1:
            joined.append(part)
    return tuple(joined) or (1,)


@functools.lru_cache(maxsize=1024)
def _regrouped(parts: Shape, sizes: Shape) -> tuple[Axis, ...] | None:
    """The axes of these `sizes`, if they can be made of `parts` with no element moved."""
    pending, axes = list(parts), []
    for size in sizes:
        taken: list[Size] = []
        while size != 1:
            if not pending:
                return None
            if (rest := _quotient(size, pending[0])) is not None:
                taken.append(pending.pop(0))
                size = rest
            elif isinstance(left := _quotient(pending[0], size), int):
                taken.append(size)
                pending[0], size = left, 1
            else:
                return None
        axes.append(Axis(_joined(taken)))
    return tuple(axes) if product(pending) == 1 else None


def _quotient(a: Size, b: Size) -> "Size | None":
    quotient = sympy.cancel(sympy.S(a) / b)
    return canonical(quotient) if sympy.fraction(sympy.together(quotient))[1] == 1 else None


def _fixed_tail(sizes: Sequence[Size]) -> int:
    return math.prod(itertools.takewhile(lambda size: isinstance(size, int), reversed(sizes)))


def _in_rows(sizes: Sequence[Size], width: int) -> Shape:
    *outer, last = _joined(sizes)
    return (*outer, canonical(sympy.S(last) / width))


def _common_length(a: Shape, b: Shape) -> int:
    return len(list(itertools.takewhile(bool, (m == n for m, n in zip(a, b, strict=False)))))
