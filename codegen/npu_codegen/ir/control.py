"""Control flow: nodes whose attributes are Graphs. Their values are read through `result` nodes."""

from collections.abc import Sequence

from npu_codegen.errors import ShapeError
from npu_codegen.ir import ops
from npu_codegen.ir.composites import SEVERAL
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node

CONTROL = frozenset({"cond", "while"})


def cond(condition: Node, operands: Sequence[Node], taken: Graph, otherwise: Graph) -> list[Node]:
    """Runs one of two graphs on `operands`."""
    _require_alike(taken.results, otherwise.results)
    condition = ops.cast(ops.reshape(condition, ()), DType.bool)
    return _control("cond", (condition, *operands), (taken, otherwise), taken.results)


def while_loop(operands: Sequence[Node], test: Graph, body: Graph) -> list[Node]:
    """While `test` gives true, the results of `body` replace the leading operands."""
    _require_alike(body.results, operands[: len(body.results)])
    return _control("while", tuple(operands), (test, body), body.results)


def _control(
    op: str, inputs: tuple[Node, ...], graphs: tuple[Graph, Graph], like: Sequence[Node]
) -> list[Node]:
    random = any(node.attrs.get("random") for graph in graphs for node in graph.nodes)
    node = Node(op, inputs, SEVERAL, {"graphs": graphs, "random": random})
    return [ops.result(node, index, value.type) for index, value in enumerate(like)]


def _require_alike(first: Sequence[Node], second: Sequence[Node]) -> None:
    if [node.type for node in first] != [node.type for node in second]:
        raise ShapeError(f"control flow joins {list(first)} with {list(second)}")
