import numpy as np

from npu_codegen.analysis.constants import find_constants, fixed_nodes, is_constant, value_of
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Output, TensorType
from npu_codegen.ir.sizes import size_symbol


def integers(*values):
    return ops.constant(TensorType(DType.i64, (len(values),)), np.array(values, np.int64).tobytes())


def test_integers_divide_exactly_and_toward_zero():
    large = 2**62 + 1  # float64 has no such number
    quotients = integers(large, -large, 7, -7, 7, -7, -6) / integers(1, 1, 2, 2, -2, -2, 3)
    assert value_of(quotients).tolist() == [large, -large, 3, -3, -3, 3, -2]


def test_what_is_fixed_depends_on_frozen_inputs_alone():
    n = size_symbol(0)
    x, weight = (ops.graph_input(TensorType(DType.i64, (2,)), (1,)) for _ in range(2))
    table = integers(1, 2) * 3
    scaled, by_size = weight * table, weight * n
    results = [table, scaled, by_size, x + scaled]
    graph = Graph([x, weight], [Output(node, (1,)) for node in results], symbols=[n])
    assert [node in fixed_nodes(graph, [1]) for node in results] == [True, True, False, False]
    assert [node in find_constants(graph) for node in results] == [True, False, False, False]
    assert set(filter(is_constant, graph.nodes)) == find_constants(graph)
