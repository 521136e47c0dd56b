"""Formulas that suit float16, for the elementwise ops that the NPU lacks or gets wrong."""

import math
from collections.abc import Callable

import numpy as np

from npu_codegen.analysis.constants import scalar_of, value_of
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Node
from npu_codegen.ir.half import LARGEST_HALF, SMALLEST_HALF, SMALLEST_NORMAL
from npu_codegen.ir.ops import pointwise, reshape, where
from npu_codegen.targets.hexagon.half import LOWEST_EXPONENT

FAINT_BIAS = 2.0**-9  # beside a larger one, an error of 3e-5 doesn't matter


def _clamp(x: Node, low: float, high: float) -> Node:
    return pointwise("minimum", pointwise("maximum", x, low), high)


def _exp(x: Node) -> Node:
    """The NPU's gives NaN for -100, and 0 for 100. exp(12) saturates."""
    return pointwise("exp", _clamp(x, LOWEST_EXPONENT, 12))


def _log(x: Node, base: int | None = None) -> Node:
    """The NPU's gives about -8 for 0 and below."""
    natural = pointwise("log", x)
    return where(x > 0, natural * (1 / math.log(base)) if base else natural, -LARGEST_HALF)


def _gelu(x: Node) -> Node:
    """relu(x) - |x| * Phi(-|x|), with a cubic fitted to log(2 * Phi): within 3e-4 below zero.

    The NPU's own is a table that is off by up to 4e-3, which deep models add up. A polynomial with
    no exponential is cheaper, but rounds to 1e-3. The tanh form differs from GELU by less.
    """
    size = pointwise("minimum", pointwise("abs", x), 6)
    tail = pointwise("exp", size * _affine(size * _affine(size, -0.01866, -0.34001), 1, -0.78971))
    return pointwise("maximum", x, 0) - tail * _affine(size, 0.5, 0)


def _affine(x: Node, scale: float, shift: float) -> Node:
    return Node("affine", (x,), x.type, {"scale": scale, "shift": shift})


def _unfused(op: str) -> Callable[[Node], Node]:
    """The vendor's compiler merges an activation into the matmul before it, as a coarse table.
    A clamp that changes no result keeps them apart."""
    return lambda x: pointwise(op, pointwise("maximum", x, LOWEST_EXPONENT))


def _erf(x: Node) -> Node:
    """Within 4e-4, which is float16's own spacing near 1."""
    x = _clamp(x, -4, 4)
    return pointwise("tanh", x * (x * x * 0.10278 + 1.12838))


def _expm1(x: Node) -> Node:
    """Near zero a series, since the sum with 1 would round small values away."""
    small = _clamp(x, -0.25, 0.25)
    series = small * (small * (small * (1 / 6) + 0.5) + 1)
    return where(pointwise("abs", x) < 0.25, series, _exp(x) - 1)


def _log1p(x: Node) -> Node:
    small = _clamp(x, -0.25, 0.25)
    series = small * (small * (small * (small * -0.25 + 1 / 3) - 0.5) + 1)
    return where(pointwise("abs", x) < 0.25, series, _log(x + 1))


def _atan(x: Node) -> Node:
    """The NPU's is off by 1e-4 near zero, and NaN from 32800."""
    return where(pointwise("abs", x) < 1 / 16, x, pointwise("atan", _clamp(x, -1e4, 1e4)))


def _sigmoid(x: Node) -> Node:
    """The NPU's moves in steps of 5e-4, so it has no digits far below zero."""
    x = _clamp(x, LOWEST_EXPONENT, -LOWEST_EXPONENT)
    falling = pointwise("exp", pointwise("neg", pointwise("abs", x)))
    return pointwise("exp", pointwise("minimum", x, 0)) / (falling + 1)


def _within_one_turn(op: str) -> Callable[[Node], Node]:
    """The NPU's is right only from -pi to pi. Whole multiples of 6.28125 are exact in float16."""

    def formula(x: Node) -> Node:
        turns = pointwise("round", x * (1 / math.tau))
        rest = x - turns * 6.28125 - turns * (math.tau - 6.28125)
        return pointwise(op, _clamp(rest, -math.pi, math.pi))

    return formula


def _sin(x: Node) -> Node:
    """The NPU's is off by 1e-4 near zero."""
    return where(pointwise("abs", x) < 1 / 16, x, _within_one_turn("sin")(x))


FORMULAS: dict[str, Callable[[Node], Node]] = {
    "exp": _exp,
    "exp2": lambda x: _exp(x * math.log(2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda x: _log(x, 2),
    "log10": lambda x: _log(x, 10),
    "log1p": _log1p,
    "atan": _atan,
    "sin": _sin,
    "cos": _within_one_turn("cos"),
    "tanh": _unfused("tanh"),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _unfused("sigmoid")(x),
    "gelu": _gelu,
    "gelu_tanh": _gelu,
    "erf": _erf,
    "erfc": lambda x: 1 - _erf(x),
}


def use_formula(node: Node) -> Node | None:
    if node.op == "xor" and scalar_of(node.inputs[1]):
        return Node("not", node.inputs[:1], node.type)
    if node.op not in FORMULAS or "shortcut" in node.attrs:
        return None
    return FORMULAS[node.op](node.inputs[0])


def find_clamp(node: Node) -> Node | None:
    """A floor, a ceiling or both. As one op they cost less, and nothing after a layer."""
    if node.op not in ("maximum", "minimum") or node.dtype not in FLOATS:
        return None
    x, limit = node.inputs[0], scalar_of(node.inputs[1])
    if limit is None or not abs(limit) < LARGEST_HALF:
        return None
    low, high = (limit, LARGEST_HALF) if node.op == "maximum" else (-LARGEST_HALF, limit)
    if x.op == "clamp" and x.attrs["low"] <= limit <= x.attrs["high"]:
        x, low, high = x.inputs[0], max(low, x.attrs["low"]), min(high, x.attrs["high"])
    return Node("clamp", (x,), x.type, {"low": low, "high": high})


def unsign_zeros_of_bias(node: Node) -> Node | None:
    """A layer takes -0.0 in its bias for -3e-5."""
    if node.op not in ("matmul", "convolution") or len(node.inputs) < 3:
        return None
    *operands, bias = node.inputs
    values = value_of(bias)
    if not (np.signbit(values) & (values > -SMALLEST_HALF)).any():
        return None
    unsigned = where(pointwise("abs", bias) < SMALLEST_HALF, 0, bias)
    return Node(node.op, (*operands, unsigned), node.type, node.attrs)


def add_faint_bias_apart(node: Node) -> Node | None:
    """A layer takes a subnormal element of its bias for one of at least 3e-5. The clamp keeps the
    vendor's compiler from merging the two again."""
    if node.op not in ("matmul", "convolution") or len(node.inputs) < 3:
        return None
    *operands, bias = node.inputs
    sizes = np.abs(value_of(bias))
    if sizes.max() >= FAINT_BIAS or not ((sizes > 0) & (sizes < SMALLEST_NORMAL)).any():
        return None
    y = Node(node.op, tuple(operands), node.type, node.attrs)
    y = Node("clamp", (y,), y.type, {"low": -LARGEST_HALF, "high": LARGEST_HALF})
    return y + reshape(bias, (bias.numel, *[1] * (node.rank - 2)))
