"""Finds where a tensor might sink below float16's range as a whole, and demands that it doesn't.

A product that has underflowed is harmless once it is added to an ordinary value, or goes into an
exponential. It matters where it is a result, or is scaled up again by a norm or another product.
`watch` looks after divisors and logarithms, where each element counts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from npu_codegen.analysis.intervals import constant_bounds
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.passes.constants import find_constants
from npu_codegen.render.onnx.checks import Demand, whole_source
from npu_codegen.render.onnx.half import FAINT, SMALLEST_NORMAL
from npu_codegen.render.onnx.masks import is_whole

UNDERFLOW = "a tensor's values are too small for float16"
IN_THE_TAIL = "an activation's values are all too near zero for float16"

SHRINKING = frozenset({"mul", "div", "matmul", "convolution", "pow", "exp", "exp2", "sigmoid"})
# What these give doesn't depend on how small their operands are, or is zero in eager too.
ORDINARY = frozenset(
    {"softmax", "log_softmax", "layer_norm", "rms_norm", "log", "log2", "log10", "cos", "erfc"}
    | {"floor", "ceil", "round", "trunc", "to_floats"}
)
# Below this, these are right to a fixed amount and not to a share of their value.
TAIL = -3
WITH_A_TAIL = frozenset({"gelu", "gelu_tanh", "silu"})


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
        if node not in matters:
            continue
        found.demands += _demands(node, faint)
        if node in faint and node.op not in ("add", "sub", "exp", "exp2", "sigmoid"):
            matters.update(node.inputs[:1] if node.op in ("div", "pow") else node.inputs)
    found.demands.reverse()
    return found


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
            is_faint = not any(map(is_ordinary, node.inputs[2:]))  # a bias
        else:
            is_faint = any(source in faint for source in node.inputs)
        if is_faint:
            faint[node] = sources[node]
    return faint


def _shrinks(node: Node) -> bool:
    return node.op in SHRINKING and not (node.op == "mul" and any(map(is_whole, node.inputs)))


def _demands(node: Node, faint: dict[Node, frozenset[int]]) -> Iterator[Demand]:
    if node.op in WITH_A_TAIL or node.op == "erfc":
        x = node.inputs[0] * -2 if node.op == "erfc" else node.inputs[0]
        yield Demand(ops.reduce(x, "maximum", range(x.rank)), IN_THE_TAIL, node.origin, low=TAIL)
    if node not in faint or not (_shrinks(node) or node.op in ("add", "sub")):
        return
    # Terms that are rounded apart may cancel, but a product is zero only if a factor is.
    terms = [node] if _shrinks(node) else node.inputs if node.op == "add" else []
    only_products = terms and all(_shrinks(whole_source(term)) for term in terms)
    zero_with = sorted(faint[node]) if only_products else None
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
