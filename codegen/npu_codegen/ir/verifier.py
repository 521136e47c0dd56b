"""The rules that every pass must keep. A node's own rules are checked where it is made."""

from npu_codegen.errors import InvalidGraph
from npu_codegen.ir.composites import SEVERAL
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.ir.ops import POINTWISE


def verify(graph: Graph) -> None:
    """A subgraph's symbols are those that its parent had when the subgraph was made."""
    inputs, symbols = set(graph.inputs), set(graph.symbols)
    for node in graph.nodes:
        if node.op == "input" and node not in inputs:
            raise _broken(node, "is not among the graph's inputs")
        if node.op in POINTWISE and any(source.shape != node.shape for source in node.inputs):
            raise _broken(node, "has an operand of another shape")
        if any((source.type is SEVERAL) != (node.op == "result") for source in node.inputs):
            raise _broken(node, "confuses a tensor with a node of several results")
        if any(not isinstance(n, int) and not n.free_symbols <= symbols for n in node.shape):
            raise _broken(node, "has a size that nothing binds")
    for output in graph.outputs:
        if len(output.strides) != output.value.rank:
            raise _broken(output.value, f"can't have the strides {output.strides}")
    for update in graph.updates:
        if update.target not in inputs or update.target.type != update.value.type:
            raise _broken(update.value, f"can't be written to {update.target}")


def _broken(node: Node, problem: str) -> InvalidGraph:
    origin = f" (from {node.origin.op} at {node.origin.source})" if node.origin else ""
    return InvalidGraph(f"{node}{origin} {problem}")
