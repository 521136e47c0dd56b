"""Finds where a tensor might sink below float16's range as a whole, and demands that it doesn't.

A product that has underflowed is harmless once it is added to an ordinary value, or goes into an
exponential. It matters where it is a result, or is scaled up again by a norm or another product.
A device's watch looks after divisors and logarithms, where each element counts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from npu_codegen.analysis.constants import is_constant, scalar_of
from npu_codegen.analysis.faint import EXPONENTIALS, MOVES, Faint, find_faint, shrinks
from npu_codegen.analysis.intervals import constant_bounds
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.ir.half import FAINT, SMALLEST_NORMAL
from npu_codegen.passes.cancellation import spread_of_rows
from npu_codegen.passes.demands import Demand, whole_source

UNDERFLOW = "a tensor's values are too small for float16"
TINY_ROW = "a norm has a row that is too small or too even for float16"
IN_THE_TAIL = "an activation's values are all too near zero for float16"

# Below TAIL, these activations have a fixed error, which is large beside their tiny values.
TAIL = -3
WITH_A_TAIL = frozenset({"gelu", "gelu_tanh", "silu"})
# A layer that scales typical values by at least this can't turn a tensor above FAINT into zeros.
LEAST_GAIN = 1 / 8
# A tensor that has been scaled up by this much may be wrong even beside ordinary values.
GREAT_GAIN = 2**12
GREAT_LIFT = 16  # a layer with such weights would have made something of what was rounded to zero


@dataclass
class Underflow:
    demands: list[Demand] = field(default_factory=list)
    # By position: inputs in which no run of so many elements may be too small.
    runs: dict[int, int] = field(default_factory=dict)


def underflow_demands(graph: Graph, strict: bool = False) -> Underflow:
    """`strict` is for a device that can hand any call to its own CPU, so that a needless demand
    costs only time. It takes zeros for an underflow, and leaves no rows to the caller."""
    faint, found = find_faint(graph), Underflow()
    magnified = [x for x in faint if faint[x].gain >= GREAT_GAIN and shrinks(x)]
    results = set(graph.results)
    matters = {*results, *magnified}
    ends = set(map(whole_source, matters))  # where a tensor of zeros would go unnoticed
    used = set(magnified)  # what is computed with, and not only moved
    for node in reversed(graph.nodes):
        rows = _normalized_rows(node, faint)
        if rows or _ranks(node):
            matters.add(node.inputs[0])
            used.add(node.inputs[0])
            ends.add(whole_source(node.inputs[0]))
        if rows and rows[1] and strict:
            found.demands.append(_demand_spread(node, *rows))
        elif rows and rows[1] and node.inputs[0] in faint:
            _demand_rows(graph, node, *rows, found)
        if strict:
            found.demands += _demands_of_totals(node, faint)
        if node not in matters:
            continue
        found.demands += _demands(node, faint)
        if node not in faint:
            continue
        if strict and node.op != "input" and node in ends:
            found.demands.append(Demand(node, UNDERFLOW, node.origin, floor=FAINT, zero_with=[]))
        elif faint[node].is_part and (node in used or node in results):
            # Zeros that are only copied from an input, as the end of a sound is, are harmless.
            is_copy = node not in used and node.op in MOVES and faint[node].sources
            demand = _demand_of_part(node, faint[node])
            found.demands.append(replace(demand, zero_with=None) if is_copy else demand)
        if node.op not in EXPONENTIALS | {"add", "sub"}:
            operands = node.inputs[:1] if node.op in ("div", "pow") else node.inputs
            matters.update(operands)
            used.update(() if node.op in MOVES else operands)
    found.demands.reverse()
    return found


def compared_with_zero(graph: Graph) -> set[Node]:
    """The float inputs in which it matters whether an element is tiny or zero."""
    pending = [
        node.inputs[0]
        for node in graph.nodes
        if (node.op == "cast" and node.dtype is DType.bool)
        or (node.op in ops.COMPARISONS and scalar_of(node.inputs[1]) == 0)
    ]
    for node in pending:  # it grows as it is walked
        pending += node.inputs if node.op in ops.VIEWS or node.op in ("cast", "abs") else ()
    return {node for node in pending if node.op == "input" and node.dtype in FLOATS}


def _ranks(node: Node) -> bool:
    """Whether `node` finds the largest or smallest elements, however small they all are."""
    return node.op == "top_k" or (node.op == "eq" and ops.unexpanded(node.inputs[1]).op == "reduce")


def _picks_probabilities(node: Node) -> bool:
    """Whether `node` takes only some of a tensor's probabilities, which may all be tiny."""
    is_least = node.op == "reduce" and node.attrs["kind"] == "minimum"
    picks = is_least or node.op in ("slice", "gather")
    return picks and whole_source(node.inputs[0]).op in ("softmax", "sigmoid", "exp")


def _keeps_scale(node: Node) -> bool:
    """Whether `node` is a layer whose result is all zeros only if its operand is."""
    if node.op not in ("matmul", "convolution") or not is_constant(weight := node.inputs[1]):
        return False
    terms = weight.shape[-2] if node.op == "matmul" else math.prod(weight.shape[1:])
    return constant_bounds(weight).largest * math.sqrt(terms) >= LEAST_GAIN


def _is_root(node: Node) -> bool:
    return node.op == "sqrt" or (node.op == "pow" and 0 < (scalar_of(node.inputs[1]) or 0) < 1)


def _demands(node: Node, faint: dict[Node, Faint]) -> Iterator[Demand]:
    if node.op in WITH_A_TAIL or node.op == "erfc":
        x = node.inputs[0] * -2 if node.op == "erfc" else node.inputs[0]
        yield Demand(ops.reduce(x, "maximum", range(x.rank)), IN_THE_TAIL, node.origin, low=TAIL)
    if _is_root(node) and node.inputs[0] in faint:  # it magnifies the steps between tiny values
        yield Demand(node.inputs[0], UNDERFLOW, node.origin, floor=SMALLEST_NORMAL)
    if _picks_probabilities(node):
        yield Demand(node, UNDERFLOW, node.origin, floor=FAINT, zero_with=[])
    if node not in faint or not (shrinks(node) or node.op in ("add", "sub")):
        return
    # A difference of zero may be right. A product of zero has underflowed, unless a factor is zero.
    terms = [node] if shrinks(node) else node.inputs if node.op == "add" else []
    only_products = terms and all(shrinks(whole_source(term)) for term in terms)
    is_suspect = only_products and not (_keeps_scale(node) and faint[node].lift < GREAT_LIFT)
    zero_with = sorted(faint[node].sources) if is_suspect else None
    yield Demand(node, UNDERFLOW, node.origin, floor=FAINT * faint[node].lift, zero_with=zero_with)
    if not shrinks(node) and all(x in faint and faint[x].is_part for x in node.inputs):
        first, second = (ops.pointwise("abs", x) for x in node.inputs)
        is_clipped = any(faint[x].is_clipped for x in node.inputs)
        both = replace(faint[node], is_clipped=is_clipped)
        yield replace(_demand_of_part(first + second, both), origin=node.origin)


def _demand_of_part(node: Node, faint: Faint) -> Demand:
    """A part that is all zeros may have been rounded to that, unless the whole is zeros too."""
    zero_with = None if faint.is_clipped else sorted(faint.sources)
    return Demand(node, UNDERFLOW, node.origin, floor=FAINT * faint.lift, zero_with=zero_with)


def _demands_of_totals(node: Node, faint: dict[Node, Faint]) -> Iterator[Demand]:
    """A norm that is spelled out divides by a sum, or by its root. Each term has been rounded."""
    if not (node.op == "div" or _is_root(node)):
        return
    total, epsilon = whole_source(node.inputs[node.op == "div"]), 0.0
    while total.op in ("add", "maximum") and (number := scalar_of(total.inputs[1])) is not None:
        total, epsilon = whole_source(total.inputs[0]), max(epsilon, number)
    if total in faint and total.op == "reduce" and total.attrs["kind"] == "sum":
        least = FAINT * faint[total].gain * (total.inputs[0].numel // total.numel)
        if epsilon < least:
            yield Demand(ops.pointwise("abs", total), UNDERFLOW, node.origin, low=least)


def _normalized_rows(node: Node, faint: dict[Node, Faint]) -> tuple[tuple[int, ...], float] | None:
    """A norm's axes, and the floor of each row: none if its epsilon drowns such a row."""
    if node.op in ("layer_norm", "rms_norm"):
        floor = FAINT * (faint[node.inputs[0]].gain if node.inputs[0] in faint else 1)
        return node.attrs["axes"], floor if node.attrs["eps"] < floor**2 else 0
    return (node.attrs["unit_along"], SMALLEST_NORMAL) if "unit_along" in node.attrs else None


def _demand_spread(norm: Node, axes: tuple[int, ...], floor: float) -> Demand:
    """A layer norm magnifies the differences within a row, whatever its mean."""
    if norm.op == "layer_norm":
        return Demand(spread_of_rows(norm), TINY_ROW, norm.origin, low=floor)
    rows = ops.reduce(ops.pointwise("abs", norm.inputs[0]), "maximum", axes)
    return Demand(rows, TINY_ROW, norm.origin, low=floor)


def _demand_rows(
    graph: Graph, norm: Node, axes: tuple[int, ...], floor: float, found: Underflow
) -> None:
    x = source = norm.inputs[0]
    while source.op in ("reshape", "cast"):
        source = source.inputs[0]
    if source.op == "input" and axes == tuple(range(x.rank - len(axes), x.rank)):
        # The caller can tell a row of zeros, which is harmless, from one that will become zeros.
        position, width = graph.inputs.index(source), math.prod(x.shape[a] for a in axes)
        found.runs[position] = math.gcd(found.runs.get(position, 0), width)
        return
    rows = ops.reduce(ops.pointwise("abs", x), "maximum", axes)
    found.demands.append(Demand(rows, UNDERFLOW, norm.origin, low=floor))
