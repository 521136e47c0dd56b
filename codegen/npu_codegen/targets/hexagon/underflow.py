"""Finds where a tensor might sink below float16's range as a whole, and demands that it doesn't.

A product that has underflowed is harmless once it is added to an ordinary value, or goes into an
exponential. It matters where it is a result, or is scaled up again by a norm or another product.
`watch` looks after divisors and logarithms, where each element counts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from npu_codegen.analysis.constants import find_constants, is_constant, scalar_of
from npu_codegen.analysis.intervals import constant_bounds
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.targets.hexagon.half import FAINT, SMALLEST_NORMAL
from npu_codegen.targets.hexagon.masks import is_whole
from npu_codegen.targets.hexagon.measure import Demand, whole_source

UNDERFLOW = "a tensor's values are too small for float16"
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


@dataclass
class Underflow:
    demands: list[Demand] = field(default_factory=list)
    # By position: inputs in which no run of so many elements may be too small.
    runs: dict[int, int] = field(default_factory=dict)


def underflow_demands(graph: Graph) -> Underflow:
    faint, found = _find_faint(graph), Underflow()
    matters = set(graph.results)
    for node in reversed(graph.nodes):
        if rows := _normalized_rows(node):
            matters.add(node.inputs[0])
            if node.inputs[0] in faint and rows[1]:
                _demand_rows(graph, node, *rows, found)
        if _ranks(node):
            matters.add(node.inputs[0])
        if node not in matters:
            continue
        found.demands += _demands(node, faint)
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


def _find_faint(graph: Graph) -> dict[Node, frozenset[int]]:
    """The nodes that may be very small, each with the inputs that it is computed from."""
    constants = find_constants(graph)
    sources = {node: frozenset([position]) for position, node in enumerate(graph.inputs)}
    faint = {node: sources[node] for node in graph.inputs if node.dtype in FLOATS}

    def is_ordinary(term: Node) -> bool:
        if term in constants:
            return constant_bounds(term).largest >= SMALLEST_NORMAL
        return term not in faint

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
                x in constants and not constant_bounds(x).largest for x in node.inputs[:2]
            )
            is_faint = not (is_zero or any(map(is_ordinary, node.inputs[2:])))  # a bias
        elif _picks_probabilities(node):
            is_faint = True
        else:
            is_faint = any(source in faint for source in node.inputs)
        if is_faint:
            faint[node] = sources[node]
    return faint


def _ranks(node: Node) -> bool:
    """Whether `node` finds the largest or smallest elements, however small they all are."""
    return node.op == "top_k" or (node.op == "eq" and ops.unexpanded(node.inputs[1]).op == "reduce")


def _shrinks(node: Node) -> bool:
    return node.op in SHRINKING and not (node.op == "mul" and any(map(is_whole, node.inputs)))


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


def _demands(node: Node, faint: dict[Node, frozenset[int]]) -> Iterator[Demand]:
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
    zero_with = sorted(faint[node]) if only_products and not _keeps_scale(node) else None
    yield Demand(node, UNDERFLOW, node.origin, floor=FAINT, zero_with=zero_with)


def _normalized_rows(node: Node) -> tuple[tuple[int, ...], float] | None:
    """A norm's axes, and the floor of each row: none if its epsilon drowns such a row."""
    if node.op in ("layer_norm", "rms_norm"):
        return node.attrs["axes"], FAINT if node.attrs["eps"] < FAINT**2 else 0
    return (node.attrs["unit_along"], SMALLEST_NORMAL) if "unit_along" in node.attrs else None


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
