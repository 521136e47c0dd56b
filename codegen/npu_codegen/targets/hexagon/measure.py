"""Turns the demands on a Graph's values into checks, and adds the measurements that they need."""

import math
from collections.abc import Sequence

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, Output
from npu_codegen.passes.demands import Demand, whole_source
from npu_codegen.targets.hexagon.checks import RangeCheck


def measure(graph: Graph, demands: Sequence[Demand]) -> tuple[Graph, list[RangeCheck], bool]:
    """`graph`, the checks, and whether the Graph has gained a last output of measurements."""
    ports = [*graph.inputs, *graph.results]
    places = {}
    for position, node in reversed(list(enumerate(ports))):
        places[whole_source(node), "minimum"] = 2 * position
        places[whole_source(node), "maximum"] = 2 * position + 1
    of_ports = set(places)
    extremes: list[Node] = []

    def place(node: Node, kind: str) -> int:
        if (node, kind) not in places:
            places[node, kind] = 2 * len(ports) + len(extremes)
            extremes.append(_extreme(node, kind))
        return places[node, kind]

    checks = []
    for d in demands:
        node, kinds = whole_source(d.node), ["minimum", "maximum"]
        if (d.floor or d.low == -d.high) and (node, "maximum") not in of_ports:
            kinds = ["magnitude"]
        elif not d.floor:  # each end is measured only if it has a limit
            kinds = [k for k, end in zip(kinds, (d.low, d.high), strict=True) if math.isfinite(end)]
        least, most = place(node, kinds[0]), place(node, kinds[-1])
        low, high = max(d.low, -1e9), min(d.high, 1e9)  # JSON has no infinity
        origins = [d.origin] if d.origin else []
        limits = low, high, d.floor, d.zero_with
        checks.append(RangeCheck(d.reason, origins, least, most, *limits, d.rescalable, d.shortcut))
    if extremes:
        outputs = [*graph.outputs, Output(ops.concat(extremes, 0), (1,))]
        graph = Graph(graph.inputs, outputs, graph.updates, graph.symbols)
    return graph, checks, bool(extremes)


def _extreme(node: Node, kind: str) -> Node:
    """By the vendor's estimate, a residual sum's magnitude costs a thirtieth of its two ends."""
    x = ops.cast(node, DType.f32)
    if kind == "magnitude":
        x, kind = ops.pointwise("abs", x), "maximum"
    return ops.reshape(ops.reduce(x, kind, range(x.rank)), (1,))
