"""Finds where a difference might cancel the digits that float16 has, and demands that it doesn't.

What is left of nearly equal values is mostly their rounding. That matters where they were large, or
where the difference is scaled up. A softmax's arguments have limits of their own.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from npu_codegen.analysis.constants import compact, find_constants, scalar_of, value_of
from npu_codegen.analysis.faint import LAYERS
from npu_codegen.analysis.intervals import constant_bounds
from npu_codegen.analysis.whole import inputs_to_be_whole
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.ir.half import LARGEST_HALF
from npu_codegen.passes.demands import Demand, whole_source

CANCELS = "a difference of nearly equal values has too few digits in float16"
EVEN_ROW = "a norm has a row whose values are too nearly equal for float16"

LEAST_SPREAD = 1 / 32  # of the terms' magnitude, which is 32 of float16's steps or more
HARMLESS = 16  # terms up to this are rounded by less than 1% of an ordinary value, which is 1
MASKING = -1e4  # a factor from here down makes a mask


def inputs_that_mask(graph: Graph) -> set[Node]:
    """Each `keep` in `(1 - keep) * -1e4`, which cancels exactly if it holds whole numbers."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op == "mul" and any((scalar_of(x) or 0) <= MASKING for x in node.inputs):
            for x in map(whole_source, node.inputs):
                if x.op == "sub" and scalar_of(x.inputs[0]) == 1:
                    found.update(inputs_to_be_whole(x) or ())
    return found


def cancellation_demands(
    graph: Graph, strict: bool = False, whole: Collection[Node] = ()
) -> list[Demand]:
    """With `strict`, a result must keep its digits however small it is. The caller checks that the
    inputs in `whole` hold small whole numbers."""
    constants, found = find_constants(graph), []
    early = _before_any_layer(graph)
    # By how much an error in each node is scaled up on its way to a result or a layer.
    gains = defaultdict(float, dict.fromkeys(graph.results, math.inf if strict else 1))
    for node in reversed(graph.nodes):
        if node in constants or not gains[node]:
            continue
        for source, gain in _gains_of_operands(node, gains[node], constants):
            gains[source] = max(gains[source], gain)
        if node.op == "layer_norm" and node.inputs[0] in early:
            found.append(_demand_of_rows(node))
        elif _may_cancel(node, constants, early, whole):
            found += _demands_of_difference(node, gains[node], constants)
        elif node.op in ("mul", "div") and _may_cancel(node.inputs[0], constants, early, whole):
            found += _demands_of_standardized(node, gains[node], constants)
    return found[::-1]


def _before_any_layer(graph: Graph) -> set[Node]:
    """What is computed from float inputs alone, and so may have any offset, as a timestamp does."""
    early, late = {node for node in graph.inputs if node.dtype in FLOATS}, set[Node]()
    for node in graph.nodes:
        if node.op in LAYERS | {"layer_norm", "rms_norm"} or not late.isdisjoint(node.inputs):
            late.add(node)
        elif not early.isdisjoint(node.inputs):
            early.add(node)
    return early


def _gains_of_operands(
    node: Node, gain: float, constants: set[Node]
) -> Iterator[tuple[Node, float]]:
    fixed = [x for x in node.inputs[:2] if x in constants]
    if node.op == "softmax":
        gain = 0
    elif node.op in ("layer_norm", "rms_norm"):
        gain = 1 / math.sqrt(node.attrs["eps"]) if node.attrs["eps"] > 0 else math.inf
    elif node.op in LAYERS:
        gain = max(1, math.prod(constant_bounds(x).largest for x in fixed))
    elif node.op == "mul" and fixed:
        factor = constant_bounds(fixed[0]).largest
        gain = factor and gain * factor
    elif node.op == "div" and node.inputs[1] in constants:
        gain /= constant_bounds(node.inputs[1]).smallest or 1
    elif node.op == "div" and not fixed and _sums_over(node.inputs[1]):
        gain = math.inf  # a norm that is spelled out
    elif len({x for x in node.inputs if x not in constants and x.dtype in FLOATS}) > 1:
        gain = min(gain, 1)  # the other operand may be what gives the result its size
    return ((x, gain) for x in node.inputs)


def _sums_over(divisor: Node) -> bool:
    while divisor.op != "reduce" and divisor.inputs:
        if any(scalar_of(x) is None for x in divisor.inputs[1:]):
            return False
        divisor = divisor.inputs[0]
    return divisor.op == "reduce"


def _may_cancel(
    node: Node, constants: set[Node], early: set[Node], whole: Collection[Node]
) -> bool:
    """After a layer, sums are residuals and biases, which don't cancel as a whole."""
    if node.dtype not in FLOATS or node.op not in ("add", "sub"):
        return False
    if (needed := inputs_to_be_whole(node)) is not None and needed.issubset(whole):
        return False
    first, second = node.inputs
    if second.op == "floor" and first.op in ("maximum", "minimum", "where"):
        return False  # a point's place between two pixels, whose number is limited
    if node.op == "sub" or any(map(_is_negated, node.inputs)):
        return True
    return node in early and not any(_is_epsilon(x, constants) for x in node.inputs)


def _is_negated(term: Node) -> bool:
    factors = map(scalar_of, term.inputs if term.op == "mul" else ())
    return term.op == "neg" or any((factor or 0) < 0 for factor in factors)


def _is_epsilon(term: Node, constants: set[Node]) -> bool:
    return term in constants and constant_bounds(term).largest < 1e-3


def _demands_of_difference(node: Node, gain: float, constants: set[Node]) -> Iterator[Demand]:
    """If the terms cancel they are of one size, so it is enough to know one."""
    if fixed := [x for x in node.inputs if x in constants]:
        yield from _demands_beside(node, constant_bounds(fixed[0]).largest, gain)
        return
    term = min(map(whole_source, node.inputs), key=lambda x: x.numel)
    margin = _magnitude(node) - _magnitude(term) * LEAST_SPREAD
    yield Demand(margin, CANCELS, node.origin, low=-HARMLESS / gain * LEAST_SPREAD)


def _demands_of_standardized(node: Node, gain: float, constants: set[Node]) -> Iterator[Demand]:
    """In `(x - mean) / deviation`, one feature may cancel while another is the largest."""
    difference, scale = node.inputs
    means = [x for x in difference.inputs if x in constants]
    if means and scale in constants and scalar_of(scale) is None:
        offsets = np.abs(compact(value_of(ops.pointwise(node.op, means[0], scale))))
        yield from _demands_beside(node, float(offsets.max()), gain)


def _demands_beside(node: Node, offset: float, gain: float) -> Iterator[Demand]:
    least = (min(offset, LARGEST_HALF) - HARMLESS / gain) * LEAST_SPREAD  # a mask may be larger
    if least > 0:
        yield Demand(_magnitude(node), CANCELS, node.origin, low=least)


def _demand_of_rows(norm: Node) -> Demand:
    spared = HARMLESS * math.sqrt(norm.attrs["eps"])
    return Demand(spread_of_rows(norm), EVEN_ROW, norm.origin, low=-spared * LEAST_SPREAD)


def spread_of_rows(norm: Node) -> Node:
    """By how much the values in each row of a layer norm differ, beyond what they must."""
    x, axes = norm.inputs[0], norm.attrs["axes"]
    most, least = (ops.reduce(x, kind, axes) for kind in ("maximum", "minimum"))
    return most - least - ops.pointwise("maximum", most, least * -1) * LEAST_SPREAD


def _magnitude(x: Node) -> Node:
    x = ops.cast(x, DType.f32)
    return ops.reshape(ops.reduce(ops.pointwise("abs", x), "maximum", range(x.rank)), (1,))
