import re

import pytest

import npu_codegen.targets.ascend.schemas
import npu_codegen.targets.hexagon.schemas
import npu_codegen.targets.host.schemas  # noqa: F401
from npu_codegen.errors import InvalidGraph
from npu_codegen.ir import composites, control, ops
from npu_codegen.ir.composites import SEVERAL, Window
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import (
    GRAPH_CHECKS,
    Graph,
    Node,
    Origin,
    Output,
    Role,
    TensorType,
    Update,
    ancestors,
    rewrite,
)
from npu_codegen.ir.printer import format_graph
from npu_codegen.ir.sizes import dense_strides, size_symbol
from npu_codegen.ir.verifier import verify
from npu_codegen.passes.precision import compute_in

N, M = size_symbol(0), size_symbol(1)
F16, I64 = DType.f16, DType.i64


@pytest.fixture
def unchecked():
    """Lets a test make a broken Graph."""
    GRAPH_CHECKS.remove(verify)
    yield
    GRAPH_CHECKS.add(verify)


def given(*shape, dtype=DType.f32, role=Role.argument):
    return ops.graph_input(TensorType(dtype, shape), dense_strides(shape), role)


def made(op, inputs, shape, dtype=DType.f32, **attrs):
    return Node(op, tuple(inputs), TensorType(dtype, shape), attrs)


def graph_of(node):
    inputs = [x for x in ancestors([node]) if x.op == "input"]
    return Graph(inputs, [Output(node, dense_strides(node.shape))], symbols=[N, M])


X, Y, LONG, SYMBOLIC, WEIGHT = given(3), given(3), given(4), given(N), given(3, role=Role.weight)
MISWIRED = {
    "not among the graph's inputs": ([X], [Output(X + Y, (1,))]),
    "several results": ([X], [Output(ops.result(X, 0, X.type), (1,))]),
    "nothing binds": ([SYMBOLIC], [Output(SYMBOLIC + 1, (1,))]),
    "can't have the strides": ([X], [Output(X + 1, (1, 1))]),
    "can't be written to the argument": ([X, LONG], [], [Update(X, LONG + 1)]),
    "can't be written to the weight": ([WEIGHT], [], [Update(WEIGHT, WEIGHT + 1)]),
}


@pytest.mark.parametrize("problem", MISWIRED)
def test_a_miswired_graph_is_invalid(problem, unchecked):
    graph = Graph(*MISWIRED[problem])
    with pytest.raises(InvalidGraph, match=problem):
        verify(graph)


A, IMAGE, HEADS = given(2, 3), given(1, 4, 8, 8), given(1, 2, 5, 8)
WINDOW = Window((3, 3), (1, 1), (0, 0), (1, 1))
ATTENTION = composites.attention(HEADS, HEADS, HEADS, None, 1.0, False)[0].inputs[0]
BROKEN = {
    "no such op": made("frobnicate", [X], (3,)),
    "has 1 operands and the attributes [], but takes (a, b)": made("add", [X], (3,)),
    "attributes ['fast']": made("exp", [X], (3,), fast=True),
    "attributes ['of_mask']": made("exp", [X], (3,), of_mask=True),
    "but takes (x, *, order)": made("permute", [A], (3, 2)),
    "another shape": made("add", [X, LONG], (3,)),
    "need one dtype": made("add", [X, given(3, dtype=I64)], (3,)),
    "no exp of i64": made("exp", [given(3, dtype=I64)], (3,), I64),
    "no neg of f16": made("neg", [given(3, dtype=F16)], (3,), F16),
    "that gives b8[3]": made("lt", [X, Y], (3,)),
    "f32[3] in place of b8[3]": made("where", [X, X, Y], (3,)),
    "can't multiply f32[2, 3] by f32[5, 9]": made("matmul", [A, given(5, 9)], (2, 9)),
    "can't multiply f32[2, s0] by f32[s1, 9]": made("matmul", [given(2, N), given(M, 9)], (2, 9)),
    "that gives f32[2, s0]": made("matmul", [A, given(3, N)], (2, M)),
    "matrices of one dtype": made("matmul", [A, given(3, 2, dtype=F16)], (2, 2)),
    "f32[3] in place of f32[2]": made("matmul", [A, given(3, 2), X], (2, 2)),
    "number of elements": made("reshape", [given(N, 3)], (4 * N,)),
    "no order": made("permute", [A], (2, 2), order=(0, 0)),
    "reads from 1 to s0": made("slice", [SYMBOLIC], (N,), axis=0, start=1, step=1),
    "reads from 1 to -1": made("slice", [X], (3,), axis=0, start=1, step=-1),
    "reads from 0 to 4": made("unfold", [LONG], (2, 3), axis=0, step=2),
    "can't broadcast": made("expand", [X], (6,)),
    "no axes [2]": made("reduce", [A], (2, 3), kind="sum", axes=(2,)),
    "no reduction median": made("reduce", [A], (2, 1), kind="median", axes=(1,)),
    "that gives f32[s0 + 3]": made("concat", [X, SYMBOLIC], (N,), axis=0),
    "indices of i64": made("gather", [X, Y], (3,), axis=0),
    "has 8 bytes": ops.constant(X.type, bytes(8)),
    "channels differ": composites.convolution(IMAGE, given(8, 4, 3, 3), WINDOW, 2, (6, 6)),
    "differ in rank": composites.pool(IMAGE, "sum", WINDOW, (6,)),
    "f32[4] in place of f32[3]": composites.layer_norm(A, X, LONG, 1e-5),
    "in place of f32[1, 4, 8, 8]": composites.attention(HEADS, IMAGE, HEADS, None, 1.0, False)[0],
    "no result 2": ops.result(ATTENTION, 2, X.type),
    "that gives f32[1, 2, 5]": ops.result(ATTENTION, 1, X.type),
    "aclnnAbs takes": ops.result(
        Node("aclnn", (X, Y), SEVERAL, {"name": "aclnnAbs", "settings": {}, "types": (X.type,)}),
        0,
        X.type,
    ),
    "that gives u8[1024]": made("pack", [given(1, 2, 3)], (24,), DType.u8, format="Float32"),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_node_that_breaks_its_schema_is_invalid(problem, unchecked):
    graph = graph_of(BROKEN[problem])
    with pytest.raises(InvalidGraph, match=re.escape(problem)):
        verify(graph)


def test_a_symbol_may_stand_for_a_quotient():
    assert verify(graph_of(ops.reshape(SYMBOLIC, (M, 2)))) is None


def test_a_subgraph_is_verified_and_must_take_the_operands(unchecked):
    test = given(dtype=DType.bool)
    good, bad = graph_of(X + 1), graph_of(made("frobnicate", [X], (3,)))
    with pytest.raises(InvalidGraph, match="no such op"):
        verify(graph_of(*control.cond(test, [Y], good, bad)))
    with pytest.raises(InvalidGraph, match=re.escape("f32[4] in place of f32[3]")):
        verify(graph_of(*control.cond(test, [LONG], good, good)))


def test_a_faulty_pass_is_caught_at_once_with_the_users_line():
    node = X + 1
    node.origin = Origin("aten.add.Tensor", "model.py:41")
    graph = graph_of(node)
    with pytest.raises(InvalidGraph, match=r"<add f32\[4\]> .*aten\.add\.Tensor at model\.py:41"):
        rewrite(graph, lambda new: made("add", new.inputs, (4,)) if new.op == "add" else new)
    assert "model.py" in format_graph(graph, origins=True)
    assert "model.py" not in format_graph(graph)


def test_a_compute_type_is_printed_kept_and_verified():
    graph = graph_of(ops.pointwise("exp", X) > 1)
    narrow = rewrite(compute_in(graph, {DType.f32: F16}), lambda node: node)
    assert "f32[3] in f16 = exp" in format_graph(narrow)
    assert "b8[3] = gt" in format_graph(narrow)
    assert " in " not in format_graph(graph)
    with pytest.raises(InvalidGraph, match="f32 can't be computed in i64"):
        compute_in(graph, {DType.f32: I64})
    narrow.inputs[0].computed_in = None
    with pytest.raises(InvalidGraph, match="only a cast changes compute types"):
        verify(narrow)
