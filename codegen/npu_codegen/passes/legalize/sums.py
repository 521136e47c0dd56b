"""Ops that sum a row, in forms that can't overflow float16. They need a device that has means."""

import math

from npu_codegen.analysis.constants import scalar_of
from npu_codegen.ir import schemas
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Node
from npu_codegen.ir.half import SMALLEST_NORMAL
from npu_codegen.ir.ops import pointwise, reduce

schemas.REDUCTIONS.add("mean")
MOST_TERMS = 2**15  # of at most 1 each


def find_mean(node: Node) -> Node | None:
    """The sum alone may overflow."""
    if node.op != "div" or node.dtype not in FLOATS:
        return None
    total, divisor = node.inputs
    if total.op != "reduce" or total.attrs["kind"] != "sum":
        return None
    (x,), axes = total.inputs, total.attrs["axes"]
    is_mean = scalar_of(divisor) == math.prod(x.shape[axis] for axis in axes)
    return reduce(x, "mean", axes) if is_mean else None


def rms_norm(x: Node, axes: tuple[int, ...], eps: float) -> Node:
    """Each row is scaled to 1 first, since float16 can't square 256."""
    floor = max(math.sqrt(eps), SMALLEST_NORMAL)
    scale = pointwise("maximum", reduce(pointwise("abs", x), "maximum", axes), floor)
    unit, rest = x / scale, floor / scale
    mean = reduce(unit * unit, "mean", axes) + rest * rest * (eps / floor**2)
    return unit / pointwise("sqrt", mean)


def log_softmax(x: Node, axes: tuple[int, ...]) -> Node:
    """The terms of a long row are scaled down before they are added."""
    x = x - reduce(x, "maximum", axes)
    terms, excess = pointwise("exp", x), math.prod(x.shape[axis] for axis in axes) / MOST_TERMS
    if excess <= 1:
        return x - pointwise("log", reduce(terms, "sum", axes))
    return x - (pointwise("log", reduce(terms / excess, "sum", axes)) + math.log(excess))
