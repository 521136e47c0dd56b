import pytest

from npu_codegen.errors import InvalidGraph
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, Origin, Output, TensorType, Update
from npu_codegen.ir.printer import format_graph
from npu_codegen.ir.sizes import size_symbol
from npu_codegen.ir.verifier import verify

N = size_symbol(0)


def vector(size):
    return ops.graph_input(TensorType(DType.f32, (size,)), (1,))


X, Y, LONG, SYMBOLIC = vector(3), vector(3), vector(4), vector(N)
BROKEN = {
    "not among the graph's inputs": Graph([X], [Output(X + Y, (1,))]),
    "another shape": Graph([X, LONG], [Output(Node("add", (X, LONG), X.type), (1,))]),
    "several results": Graph([X], [Output(ops.result(X, 0, X.type), (1,))]),
    "nothing binds": Graph([SYMBOLIC], [Output(SYMBOLIC + 1, (1,))]),
    "can't have the strides": Graph([X], [Output(X + 1, (1, 1))]),
    "can't be written": Graph([X, LONG], [], [Update(X, LONG + 1)]),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_graph_is_refused(problem):
    with pytest.raises(InvalidGraph, match=problem):
        verify(BROKEN[problem])


def test_binding_a_symbol_mends_the_graph():
    graph = BROKEN["nothing binds"]
    assert verify(Graph(graph.inputs, graph.outputs, symbols=[N])) is None


def test_the_users_line_is_in_the_error_but_not_in_the_key():
    node = X + 1
    node.origin = Origin("aten.add.Tensor", "model.py:41")
    graph = Graph([X], [Output(node, ())])
    with pytest.raises(InvalidGraph, match=r"aten\.add\.Tensor at model\.py:41"):
        verify(graph)
    assert "model.py" in format_graph(graph, origins=True)
    assert "model.py" not in format_graph(graph)
