"""Scalar expressions over a loop nest.

Every address is affine in the loop counters, plus an offset read from data for gathers. A view
therefore only rewrites strides, and no loop ever divides to find an element.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from npu_codegen.ir.dtypes import DType, Number, item_bytes
from npu_codegen.ir.sizes import Shape, Size, canonical


@dataclass(eq=False)
class Buffer:
    """Memory. `numel` is zero where the caller owns it."""

    dtype: DType
    numel: Size = 0

    @property
    def nbytes(self) -> Size:
        return canonical(self.numel * item_bytes(self.dtype))


class NotAffine(Exception):
    """A reshape that strides can't express."""


@dataclass(frozen=True)
class Affine:
    """offset + the sum of stride * counter. An axis of size 1 has stride 0."""

    strides: Shape
    offset: Size = 0

    @staticmethod
    def of(shape: Shape, strides: Shape, offset: Size = 0) -> Affine:
        return Affine(
            tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True)), offset
        )

    def permute(self, order: Iterable[int]) -> Affine:
        return Affine(tuple(self.strides[axis] for axis in order), self.offset)

    def slice(self, axis: int, start: Size, length: Size, step: Size = 1) -> Affine:
        strides = list(self.strides)
        strides[axis] = 0 if length == 1 else canonical(strides[axis] * step)
        return Affine(tuple(strides), canonical(self.offset + self.strides[axis] * start))

    def unfold(self, axis: int, count: Size, length: Size, step: Size) -> Affine:
        within = 0 if length == 1 else self.strides[axis]
        return Affine((*self.slice(axis, 0, count, step).strides, within), self.offset)

    def surround(self, before: int, after: int) -> Affine:
        """Add axes that the address doesn't depend on."""
        return Affine((0,) * before + self.strides + (0,) * after, self.offset)

    def reshape(self, old: Shape, new: Shape) -> Affine:
        runs: list[tuple[Size, Size]] = []  # evenly spaced runs of axes: their size and stride
        for size, stride in zip(old, self.strides, strict=True):
            if size == 1:
                continue
            if runs and runs[-1][1] == canonical(stride * size):
                size = canonical(runs.pop()[0] * size)
            runs.append((size, stride))
        strides: list[Size] = []
        taken: Size = 1
        for size in reversed(new):
            strides.append(canonical(runs[-1][1] * taken) if runs and size != 1 else 0)
            taken = canonical(taken * size)
            if len(runs) > 1 and taken == runs[-1][0]:
                runs.pop()
                taken = 1
        if len(runs) > 1:
            raise NotAffine
        return Affine(tuple(reversed(strides)), self.offset)


@dataclass(frozen=True, eq=False)
class Expr:
    """One scalar per point of a nest. Equal subexpressions may be shared.

    | op | |
    |---|---|
    | `const` | `value`, a number or a size |
    | `index` | the value of `address` |
    | `load` | `buffer` at `address`, plus the argument if there is one |
    | `tile` | the element that a tiled kernel hands to its epilogue |
    | `reduce` | the argument, combined over the nest's inner axes by the kind in `value` |
    | a pointwise op or a check | that op of the arguments |
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...] = ()
    value: Number | Size | str | None = None
    buffer: Buffer | None = None
    address: Affine | None = None


def load(buffer: Buffer, address: Affine, *offset: Expr) -> Expr:
    return Expr("load", buffer.dtype, offset, buffer=buffer, address=address)


def const(value: Number | Size, dtype: DType) -> Expr:
    return Expr("const", dtype, value=value)


def apply(op: str, *args: Expr) -> Expr:
    return Expr(op, args[-1].dtype, args)


def convert(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype is dtype else Expr("cast", dtype, (x,))


def is_plain_load(expr: Expr) -> bool:
    return expr.op == "load" and not expr.args


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each subexpression once, after its arguments."""
    seen: set[Expr] = set()

    def visit(expr: Expr) -> Iterator[Expr]:
        if expr not in seen:
            seen.add(expr)
            for arg in expr.args:
                yield from visit(arg)
            yield expr

    for root in roots:
        yield from visit(root)


def transform(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Rebuild `root` from the leaves up, passing each subexpression through `change`."""
    new: dict[Expr, Expr] = {}
    for expr in walk(root):
        args = tuple(new[arg] for arg in expr.args)
        new[expr] = change(expr if args == expr.args else replace(expr, args=args))
    return new[root]


def readdress(root: Expr, change: Callable[[Affine], Affine]) -> Expr:
    return transform(root, lambda e: replace(e, address=change(e.address)) if e.address else e)


@dataclass(frozen=True)
class Nest:
    """Loops over `shape` that store `value` at `target`, which is written as a `load`.

    The last `inner` axes are those that `reduce` expressions range over. A nest that `reduces`
    stores once for each point of the other axes, not once for each point.
    """

    shape: Shape
    target: Expr
    value: Expr
    inner: int = 0
    reduces: bool = False

    @property
    def scatters(self) -> bool:
        return bool(self.target.args)

    @property
    def outer(self) -> int:
        """How many axes come before the inner ones."""
        return len(self.shape) - self.inner

    @property
    def stored_shape(self) -> Shape:
        return self.shape[: self.outer] if self.reduces else self.shape

    def expressions(self) -> Iterator[Expr]:
        return walk(self.target, self.value)

    def readdress(self, shape: Sequence[Size], change: Callable[[Affine], Affine]) -> Nest:
        target, value = readdress(self.target, change), readdress(self.value, change)
        return replace(self, shape=tuple(shape), target=target, value=value)

    def permute(self, order: Sequence[int]) -> Nest:
        return self.readdress([self.shape[axis] for axis in order], lambda a: a.permute(order))

    def reshape(self, shape: Shape) -> Nest:
        return self.readdress(shape, lambda address: address.reshape(self.shape, shape))
