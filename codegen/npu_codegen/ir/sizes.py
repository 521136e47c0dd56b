"""Sizes: plain integers, or integer polynomials in symbols that are bound at launch.

Anything else (a floor division, a maximum) is given a symbol of its own by the front end. Expanded
polynomials are canonical, so `==` decides equality, and static graphs never pay for sympy.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import sympy

Size: TypeAlias = "int | sympy.Expr"
Shape: TypeAlias = "tuple[Size, ...]"

# Heuristics assume this of every symbol, so that generated code never depends on a first call.
NOMINAL_SIZE = 64


def canonical(size: Size) -> Size:
    return size if isinstance(size, int) else _expanded(size)


@functools.lru_cache(maxsize=4096)
def _expanded(size: sympy.Expr) -> Size:
    expanded = sympy.expand(size)
    return int(expanded) if expanded.is_Integer else expanded


def product(sizes: Iterable[Size]) -> Size:
    return canonical(math.prod(sizes))


def nominal(size: Size) -> int:
    """A typical value, for choices that affect speed alone."""
    return size if isinstance(size, int) else _nominal(size)


@functools.lru_cache(maxsize=4096)
def _nominal(size: sympy.Expr) -> int:
    return max(2, abs(int(size.xreplace(dict.fromkeys(size.free_symbols, NOMINAL_SIZE)))))


def is_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def may_be_negative(size: Size) -> bool:
    """Symbols themselves are taken not to be."""
    return size < 0 if isinstance(size, int) else min(size.as_coefficients_dict().values()) < 0


def exceeds(a: Size, b: Size) -> bool:
    """Whether `a` is the larger for all positive values of the symbols."""
    difference = canonical(a - b)
    return difference != 0 and not may_be_negative(difference)


def may_agree(a: Shape, b: Shape) -> bool:
    """Sizes that are spelled differently can be equal, since a symbol may stand for a quotient."""
    pairs = zip(a, b, strict=True)
    return len(a) == len(b) and not any(exceeds(m, n) or exceeds(n, m) for m, n in pairs)


def size_symbol(index: int) -> sympy.Symbol:
    return sympy.Symbol(f"s{index}", integer=True)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the axes from outermost to innermost."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = canonical(step * shape[axis])
    return tuple(strides)


def extent(shape: Shape, strides: Shape) -> Size:
    """The elements from a tensor's first in memory to its last, gaps included. It has some."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def stride_order(strides: Shape) -> list[int]:
    """The axes from outermost to innermost in memory."""
    return sorted(range(len(strides)), key=lambda axis: -abs(nominal(strides[axis])))


def dense_order(shape: Shape, strides: Shape) -> tuple[int, ...] | None:
    """`stride_order`, if the strides leave no gap and repeat no element."""
    order = stride_order(strides)
    triples = zip(shape, strides, dense_strides(shape, order), strict=True)
    return tuple(order) if all(size == 1 or a == b for size, a, b in triples) else None


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
