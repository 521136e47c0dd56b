"""The part of a Graph that is the same in every call, as a Graph of its own."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from npu_codegen.ir import ops
from npu_codegen.ir.composites import SEVERAL
from npu_codegen.ir.graph import Graph, Node, Output, ancestors, rebuild, users_of
from npu_codegen.ir.printer import format_graph
from npu_codegen.ir.sizes import dense_strides

# Reading these where they lie costs no more than reading a copy. And integers are to stay small.
FREE = ops.VIEWS | {"input", "constant", "full", "iota", "dequantize"}


@dataclass(frozen=True)
class Prepared:
    """Programs that prepare equal values from the same weights can share them."""

    digest: str
    sources: list[int]  # positions among the preparation's inputs


@dataclass(frozen=True)
class Split:
    """`main` takes the original inputs, and then the outputs of `preparation`."""

    main: Graph
    preparation: Graph | None = None
    positions: list[int] = field(default_factory=list)  # of the preparation's inputs
    prepared: list[Prepared] = field(default_factory=list)


def hoist(graph: Graph, fixed: set[Node]) -> Split:
    kept = _kept_values(graph, fixed)
    if not kept:
        return Split(graph)
    stand_ins = {node: ops.graph_input(node.type, dense_strides(node.shape)) for node in kept}

    def replace(old: Node, copy: Node, _: Mapping[Node, Node]) -> Node:
        return stand_ins.get(old, copy)

    main = rebuild(graph, replace, more_inputs=stand_ins.values())
    preparation = _computing(kept)
    positions = {node: position for position, node in enumerate(graph.inputs)}
    own = {node: position for position, node in enumerate(preparation.inputs)}
    prepared = [
        Prepared(hashlib.sha256(format_graph(g).encode()).hexdigest(), [own[x] for x in g.inputs])
        for g in (_computing([node]) for node in kept)
    ]
    return Split(main, preparation, [positions[node] for node in preparation.inputs], prepared)


def _computing(nodes: list[Node]) -> Graph:
    inputs = [node for node in ancestors(nodes) if node.op == "input"]
    return Graph(inputs, [Output(node, dense_strides(node.shape)) for node in nodes])


def _kept_values(graph: Graph, fixed: set[Node]) -> list[Node]:
    """The last fixed values on the way to each call's work, before any view of them."""
    users, results = users_of(graph), set(graph.results)
    needed: set[Node] = set()  # computed in each call, or read by what is
    kept = []
    for node in reversed(graph.nodes):
        if node not in results and not any(user in needed for user in users[node]):
            continue
        if node in fixed and node.type is not SEVERAL and _is_worth_keeping(node):
            kept.append(node)
        else:
            needed.add(node)
    return kept[::-1]


def _is_worth_keeping(node: Node) -> bool:
    return node.op not in FREE and 0 not in node.shape
