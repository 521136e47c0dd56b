"""The part of a Graph that is the same in every call, as a Graph of its own."""

import hashlib
from dataclasses import dataclass, field

from npu_codegen.ir import ops
from npu_codegen.ir.composites import SEVERAL
from npu_codegen.ir.graph import Graph, Node, Output, ancestors, rebuild, users_of
from npu_codegen.ir.sizes import dense_strides

# These are never kept. Reading them in place costs no more than reading a copy, and a dequantized
# weight would be several times as large as its integers.
FREE = ops.VIEWS | {"input", "constant", "full", "iota", "dequantize"}


@dataclass(frozen=True)
class Prepared:
    """How a value is made. Programs that make it from the same weights share one copy."""

    digest: str  # of the ops
    sources: tuple[int, ...]  # the weights, as positions among the preparation's inputs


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
    weights = [node for node in ancestors(kept) if node.op == "input"]
    recipes = _recipes(ancestors(kept), weights)
    distinct = {recipes[node]: node for node in kept}  # two layers may read one weight
    stand_ins = {
        recipe: ops.graph_input(node.type, dense_strides(node.shape))
        for recipe, node in distinct.items()
    }
    replacements = {node: stand_ins[recipes[node]] for node in kept}
    main = rebuild(
        graph, lambda old, copy, _: replacements.get(old, copy), more_inputs=stand_ins.values()
    )
    outputs = [Output(node, dense_strides(node.shape)) for node in distinct.values()]
    positions = {node: position for position, node in enumerate(graph.inputs)}
    return Split(main, Graph(weights, outputs), [positions[x] for x in weights], list(distinct))


def _recipes(nodes: list[Node], weights: list[Node]) -> dict[Node, Prepared]:
    """A digest leaves out what differs between graphs: the names and the order of their nodes."""
    positions = {node: position for position, node in enumerate(weights)}
    recipes: dict[Node, Prepared] = {}
    for node in nodes:
        operands = [recipes[source] for source in node.inputs]
        sources = tuple(dict.fromkeys(at for operand in operands for at in operand.sources))
        how: object = node.attrs, [(x.digest, [*map(sources.index, x.sources)]) for x in operands]
        if node.op == "input":
            sources, how = (positions[node],), node.attrs["strides"]
        digest = hashlib.sha256(f"{node.op} {node.type} {how}".encode()).hexdigest()
        recipes[node] = Prepared(digest, sources)
    return recipes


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
