"""Finds where a tensor might sink below float16's range as a whole, and demands that it doesn't.

A product that has underflowed is harmless once it is added to an ordinary value, or goes into an
exponential. It matters where it is a result, or is scaled up again by a norm or another product.
A device's watch looks after divisors and logarithms, where each element counts.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from npu_codegen.analysis.constants import find_constants, is_constant, scalar_of
from npu_codegen.analysis.intervals import constant_bounds
from npu_codegen.analysis.whole import is_whole
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.ir.half import FAINT, SMALLEST_NORMAL
from npu_codegen.passes.demands import Demand, whole_source

UNDERFLOW = "a tensor's values are too small for float16"
TINY_ROW = "a norm has a row that is too small or too even for float16"
IN_THE_TAIL = "an activation's values are all too near zero for float16"

PRODUCTS = frozenset({"mul", "matmul", "convolution"})
SHRINKING = PRODUCTS | {"div", "pow", "exp", "exp2", "sigmoid"}
# What these give doesn't depend on how small their operands are, or is zero in eager too.
ORDINARY = frozenset(
    {"softmax", "log_softmax", "layer_norm", "rms_norm", "log", "log2", "log10", "cos", "erfc"}
    | {"floor", "ceil", "round", "trunc", "to_floats"}
)
# Below TAIL, these activations have a fixed error, which is large beside their tiny values.
TAIL = -3
WITH_A_TAIL = frozenset({"gelu", "gelu_tanh", "silu"})
# A layer that scales typical values by at least this can't turn a tensor above FAINT into zeros.
LEAST_GAIN = 1 / 8
# A tensor that has been scaled up by this much may be wrong even beside ordinary values.
GREAT_GAIN = 2**12
LEAST_SPREAD = 1 / 32  # of a row's magnitude, which is 32 of float16's steps or more


@dataclass(frozen=True)
class _Faint:
    """A node that may be very small."""

    sources: frozenset[int]  # the inputs that it is computed from
    gain: float = 1  # by which constants have since scaled up what was rounded while it was small


@dataclass
class Underflow:
    demands: list[Demand] = field(default_factory=list)
    # By position: inputs in which no run of so many elements may be too small.
    runs: dict[int, int] = field(default_factory=dict)


def underflow_demands(graph: Graph, strict: bool = False) -> Underflow:
    """`strict` is for a device that can hand any call to its own CPU, so that a needless demand
    costs only time. It takes zeros for an underflow, and leaves no rows to the caller."""
    faint, found = _find_faint(graph, strict), Underflow()
    magnified = [x for x in faint if strict and faint[x].gain >= GREAT_GAIN and _shrinks(x)]
    matters = {*graph.results, *magnified}
    ends = set(map(whole_source, matters))  # where a tensor of zeros would go unnoticed
    for node in reversed(graph.nodes):
        rows = _normalized_rows(node, faint)
        if rows or _ranks(node):
            matters.add(node.inputs[0])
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
        if strict and node in faint and node.op != "input" and (node in ends or _picks(node)):
            zero_with: list[int] | None = [] if node in ends else None
            found.demands.append(
                Demand(node, UNDERFLOW, node.origin, floor=FAINT, zero_with=zero_with)
            )
        if node in faint and node.op not in ("add", "sub", "exp", "exp2", "sigmoid"):
            matters.update(node.inputs[:1] if node.op in ("div", "pow") else node.inputs)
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


def _find_faint(graph: Graph, strict: bool) -> dict[Node, _Faint]:
    constants, bounds = find_constants(graph), functools.cache(constant_bounds)
    sources = {node: frozenset([position]) for position, node in enumerate(graph.inputs)}
    faint = {node: _Faint(sources[node]) for node in graph.inputs if node.dtype in FLOATS}

    def is_ordinary(term: Node) -> bool:
        if term in constants:
            return bounds(term).largest >= SMALLEST_NORMAL
        return term not in faint

    def gain_of(node: Node) -> float:
        gain = max((faint[x].gain for x in node.inputs if x in faint), default=0)
        if node.op in PRODUCTS:
            gain *= math.prod(bounds(x).largest for x in node.inputs[:2] if x in constants)
        elif node.op == "div" and node.inputs[1] in constants:
            gain /= bounds(node.inputs[1]).smallest or 1
        return gain if gain > 1 and node.op not in ("exp", "exp2", "sigmoid") else 1

    for node in graph.nodes:
        if node.op == "input":
            continue
        sources[node] = frozenset().union(*map(sources.__getitem__, node.inputs))
        if node in constants or node.dtype not in FLOATS or node.op in ORDINARY:
            continue
        if node.op in ("add", "sub"):
            is_faint = not any(map(is_ordinary, node.inputs))
        elif _shrinks(node):
            is_zero = node.op in PRODUCTS and any(
                x in constants and not bounds(x).largest for x in node.inputs[:2]
            )
            is_faint = not (is_zero or any(map(is_ordinary, node.inputs[2:])))  # a bias
        elif _picks_probabilities(node):
            is_faint = True
        elif strict and node.op == "gather" and node.inputs[0] in constants:
            is_faint = True  # a table may have tiny rows
        else:
            is_faint = any(source in faint for source in node.inputs)
        if is_faint:
            faint[node] = _Faint(sources[node], gain_of(node))
    return faint


def _ranks(node: Node) -> bool:
    """Whether `node` finds the largest or smallest elements, however small they all are."""
    return node.op == "top_k" or (node.op == "eq" and ops.unexpanded(node.inputs[1]).op == "reduce")


def _shrinks(node: Node) -> bool:
    return node.op in SHRINKING and not (node.op == "mul" and any(map(is_whole, node.inputs)))


def _picks(node: Node) -> bool:
    """Whether `node` may leave out a tensor's largest elements."""
    is_masking = node.op == "mul" and not _shrinks(node)
    return is_masking or node.op in ("slice", "gather", "where")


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


def _demands(node: Node, faint: dict[Node, _Faint]) -> Iterator[Demand]:
    if node.op in WITH_A_TAIL or node.op == "erfc":
        x = node.inputs[0] * -2 if node.op == "erfc" else node.inputs[0]
        yield Demand(ops.reduce(x, "maximum", range(x.rank)), IN_THE_TAIL, node.origin, low=TAIL)
    if _is_root(node) and node.inputs[0] in faint:  # it magnifies the steps between tiny values
        yield Demand(node.inputs[0], UNDERFLOW, node.origin, floor=SMALLEST_NORMAL)
    if _picks_probabilities(node):
        yield Demand(node, UNDERFLOW, node.origin, floor=FAINT, zero_with=[])
    if node not in faint or not (_shrinks(node) or node.op in ("add", "sub")):
        return
    # A difference of zero may be right. A product of zero has underflowed, unless a factor is zero.
    terms = [node] if _shrinks(node) else node.inputs if node.op == "add" else []
    only_products = terms and all(_shrinks(whole_source(term)) for term in terms)
    zero_with = sorted(faint[node].sources) if only_products and not _keeps_scale(node) else None
    yield Demand(node, UNDERFLOW, node.origin, floor=FAINT, zero_with=zero_with)


def _demands_of_totals(node: Node, faint: dict[Node, _Faint]) -> Iterator[Demand]:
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


def _normalized_rows(node: Node, faint: dict[Node, _Faint]) -> tuple[tuple[int, ...], float] | None:
    """A norm's axes, and the floor of each row: none if its epsilon drowns such a row."""
    if node.op in ("layer_norm", "rms_norm"):
        floor = FAINT * (faint[node.inputs[0]].gain if node.inputs[0] in faint else 1)
        return node.attrs["axes"], floor if node.attrs["eps"] < floor**2 else 0
    return (node.attrs["unit_along"], SMALLEST_NORMAL) if "unit_along" in node.attrs else None


def _demand_spread(norm: Node, axes: tuple[int, ...], floor: float) -> Demand:
    """A layer norm magnifies the differences within a row, whatever its mean."""
    x = norm.inputs[0]
    most, least = (ops.reduce(x, kind, axes) for kind in ("maximum", "minimum"))
    rows = ops.pointwise("maximum", most, least * -1)
    if norm.op == "layer_norm":
        rows = most - least - rows * LEAST_SPREAD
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
