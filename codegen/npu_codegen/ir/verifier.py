"""The rules that every pass must keep. The tests check all of them on each Graph that is made."""

from npu_codegen.errors import InvalidGraph, ShapeError, Unsupported
from npu_codegen.ir.composites import SEVERAL
from npu_codegen.ir.dtypes import FLOATS, INTEGERS
from npu_codegen.ir.graph import Graph, Node, Role, TensorType
from npu_codegen.ir.schemas import require, type_of


def verify(graph: Graph) -> None:
    verify_wiring(graph)
    for node in graph.nodes:
        for subgraph in node.attrs.get("graphs", ()):
            verify(subgraph)
        try:
            _verify_type(node)
            _verify_compute_type(node)
        # An IndexError is a schema that met a tensor of too few axes.
        except (InvalidGraph, ShapeError, Unsupported, IndexError) as error:
            raise _broken(node, f"can't be made from {list(node.inputs)}: {error}") from error


def verify_wiring(graph: Graph) -> None:
    """The part that is cheap enough for every build: the rules that no one node can keep.

    A subgraph's symbols are those that its parent had when the subgraph was made.
    """
    inputs, symbols = set(graph.inputs), set(graph.symbols)
    for node in graph.nodes:
        if node.op == "input" and node not in inputs:
            raise _broken(node, "is not among the graph's inputs")
        if any((source.type is SEVERAL) != (node.op == "result") for source in node.inputs):
            raise _broken(node, "confuses a tensor with a node of several results")
        if any(not isinstance(n, int) and not n.free_symbols <= symbols for n in node.shape):
            raise _broken(node, "has a size that nothing binds")
    for output in graph.outputs:
        if len(output.strides) != output.value.rank:
            raise _broken(output.value, f"can't have the strides {output.strides}")
    for update in graph.updates:
        target = update.target
        if target not in inputs or target.role is Role.weight or target.type != update.value.type:
            raise _broken(update.value, f"can't be written to the {target.role} {target}")


def _verify_type(node: Node) -> None:
    expected = type_of(node)
    if isinstance(expected, TensorType):
        require(node.type == expected, f"that gives {expected}")
    else:
        require(node.type is SEVERAL, "that gives several results")


def _verify_compute_type(node: Node) -> None:
    pair = {node.dtype, node.compute_type}
    is_alike = len(pair) == 1 or pair <= FLOATS or pair <= INTEGERS
    require(is_alike, f"{node.dtype} can't be computed in {node.compute_type}")
    held = {(part.dtype, part.compute_type) for part in (node, *node.inputs)}
    require(node.op == "cast" or len(dict(held)) == len(held), "only a cast changes compute types")


def _broken(node: Node, problem: str) -> InvalidGraph:
    origin = f" (from {node.origin.op} at {node.origin.source})" if node.origin else ""
    return InvalidGraph(f"{node}{origin} {problem}")
