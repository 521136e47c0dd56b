"""Bounds on the values of a float node, given bounds on its operands. Sizes must be numbers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npu_codegen.analysis.constants import compact, is_constant, value_of
from npu_codegen.ir.graph import Node
from npu_codegen.ir.integer_weights import BLOCK, integer_weight_of, weight_read_by
from npu_codegen.ir.ops import VIEWS


@dataclass(frozen=True)
class Bounds:
    low: float = -math.inf
    high: float = math.inf
    # Of each row along the last axis. They keep the bounds of a product with a normalized row, or
    # with a softmax, far below what the elements' bounds would give.
    row_length: float = math.inf  # the root of the sum of squares
    row_sum: float = math.inf  # the sum of magnitudes

    @property
    def largest(self) -> float:
        return max(self.high, -self.low)

    @property
    def smallest(self) -> float:
        return max(self.low, -self.high, 0)


def constant_bounds(node: Node) -> Bounds:
    if weight := integer_weight_of(node) or integer_weight_of(node, transposed=True):
        return Bounds(*weight.extremes)
    values = compact(value_of(node))
    return Bounds(float(values.min()), float(values.max()))


def bounds_of(node: Node, operands: Sequence[Bounds]) -> Bounds:
    """An op that has no rule here may give anything. A node may state its own `bounds`."""
    if "bounds" in node.attrs:
        return Bounds(*node.attrs["bounds"])
    a, b = operands[0], operands[min(1, len(operands) - 1)]
    if node.op in RISING:
        return _hull(*(_apply(RISING[node.op], end) for end in (a.low, a.high)))
    if node.op in LIMITED:
        return Bounds(*LIMITED[node.op])
    if node.op in VIEWS or node.op in ("cast", "gather"):
        return a if _keeps_rows(node) else Bounds(a.low, a.high)
    match node.op:
        case "neg":
            return Bounds(-a.high, -a.low)
        case "abs":
            return Bounds(a.smallest, a.largest)
        case "gelu" | "gelu_tanh" | "silu":
            return Bounds(-0.3, max(a.high, 0))
        case "add":
            return Bounds(a.low + b.low, a.high + b.high)
        case "sub":
            return Bounds(a.low - b.high, a.high - b.low)
        case "mul" if node.inputs[0] is node.inputs[1]:
            return Bounds(a.smallest * a.smallest, a.largest * a.largest)
        case "mul":
            return _product(a, b)
        case "div" if b.smallest:
            return _product(a, _hull(1 / b.low, 1 / b.high))
        case "pow" if a.low >= 0:
            corners = [(base, power) for base in (a.low, a.high) for power in (b.low, b.high)]
            return _hull(*(_apply(np.power, *corner) for corner in corners))
        case "maximum":
            return Bounds(max(a.low, b.low), max(a.high, b.high))
        case "minimum":
            return Bounds(min(a.low, b.low), min(a.high, b.high))
        case "where":
            return _union(operands[1:])
        case "concat":
            return _union(operands)
        case "scatter":
            return _union((a, b))
        case "reduce":
            count = node.inputs[0].numel // node.numel if node.attrs["kind"] == "sum" else 1
            return Bounds(a.low * count, a.high * count)
        case "pool":
            count = math.prod(node.attrs["window"].kernel) if node.attrs["kind"] == "sum" else 1
            return Bounds(min(a.low, a.low * count), max(a.high, a.high * count))
        case "matmul" | "convolution":
            largest = _contraction(node, a, b) + sum(bias.largest for bias in operands[2:])
            return Bounds(-largest, largest)
        case "softmax":
            return Bounds(0, 1, row_sum=1 if _is_along_rows(node) else math.inf)
        case "log_softmax":
            return Bounds(a.low - a.high - math.log(_width(node)), 0)
        case "layer_norm" | "rms_norm":
            return _normalized(node, *(parameter.largest for parameter in operands[1:]))
    return Bounds()


RISING: dict[str, Callable[..., float]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "sqrt", "tanh")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "round")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
LIMITED = {"sin": (-1, 1), "cos": (-1, 1), "erf": (-1, 1), "erfc": (0, 2), "atan": (-1.6, 1.6)}


def _apply(function: Callable[..., float], *numbers: float) -> float:
    with np.errstate(all="ignore"):
        return float(function(*map(np.float64, numbers)))


def _hull(*ends: float) -> Bounds:
    return Bounds() if any(map(math.isnan, ends)) else Bounds(min(ends), max(ends))


def _union(parts: Sequence[Bounds]) -> Bounds:
    return Bounds(min(part.low for part in parts), max(part.high for part in parts))


def _times(a: float, b: float) -> float:
    return a * b if a and b else 0  # an infinite bound stands for a finite value


def _product(a: Bounds, b: Bounds) -> Bounds:
    ends = [_times(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    length = min(_times(a.row_length, b.largest), _times(b.row_length, a.largest))
    return Bounds(min(ends), max(ends), length)


def _keeps_rows(view: Node) -> bool:
    """Whether each row of the result is a row of the source, or part of one."""
    if view.op == "permute":
        return view.attrs["order"][-1] == view.rank - 1
    same_width = view.shape[-1:] == view.inputs[0].shape[-1:]
    return view.op in ("slice", "cast") or (view.op in ("reshape", "expand") and same_width)


def _is_along_rows(node: Node) -> bool:
    return node.attrs["axes"] == (node.rank - 1,)


def _width(node: Node) -> int:
    return math.prod(node.shape[axis] for axis in node.attrs["axes"])


def _normalized(node: Node, weight: float = 1, bias: float = 0) -> Bounds:
    """Before its weight and bias, a row of n elements has a length of at most sqrt(n)."""
    root = math.sqrt(_width(node))
    length = root * (weight + bias) if _is_along_rows(node) else math.inf
    return Bounds(-root * weight - bias, root * weight + bias, length)


def _contraction(node: Node, a: Bounds, b: Bounds) -> float:
    weight, is_matmul = node.inputs[1], node.op == "matmul"
    if quantized := weight_read_by(node):
        total, length = _row_norms(block.floats() for block in quantized.blocks())
    elif is_constant(weight):
        values = value_of(weight)
        rows = values.swapaxes(-1, -2) if is_matmul else values.reshape(len(values), -1)
        total, length = _row_norms(_blocks(rows))
    else:
        terms = weight.shape[-2] if is_matmul else math.prod(weight.shape[1:])
        total, length = terms * b.largest, math.sqrt(terms) * b.largest
    by_rows = (_times(a.row_length, length), _times(a.row_sum, b.largest)) if is_matmul else ()
    return min((_times(a.largest, total), *by_rows))


def _blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """A few rows at a time, so that no large copy is made."""
    step = max(BLOCK // (rows.size // len(rows)), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _row_norms(blocks: Iterable[np.ndarray]) -> tuple[float, float]:
    """The largest sum of magnitudes, and the largest length, along the last axis."""
    total = square = 0.0
    for rows in blocks:
        block = np.abs(rows, dtype=np.float32)
        total = max(total, float(block.sum(-1).max()))
        square = max(square, float(np.einsum("...i,...i", block, block).max()))
    return total, math.sqrt(square)
