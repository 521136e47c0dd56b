"""Packs the fixed operands of matmuls.

Each weight is packed by itself, in a format that doesn't depend on the number of rows. So all the
programs that read it can share one copy.
"""

from collections.abc import Mapping

from npu_codegen.ir import ops
from npu_codegen.ir.graph import Graph, Node, rebuild
from npu_codegen.targets.host.ops import packed_product
from npu_codegen.targets.host.weights.integers import quantized_operands
from npu_codegen.targets.host.weights.storage import float_operands


def pack_matmuls(graph: Graph, fixed: set[Node], halve: bool, vnni: bool) -> Graph:
    def pack(old: Node, copy: Node, _: Mapping[Node, Node]) -> Node:
        if old.op != "matmul" or old.rank != 2 or old.inputs[1] not in fixed or old in fixed:
            return copy
        x, matrix = copy.inputs
        facts = vnni, "in_bfloat16" in old.attrs
        if matrix.op == "permute":
            quantized = quantized_operands(
                x, matrix.inputs[0], lambda m: ops.permute(m, (1, 0)), *facts
            )
        else:
            quantized = quantized_operands(x, matrix, lambda m: m, *facts)
        x, weights = quantized or float_operands(x, matrix, halve)
        return packed_product(x, weights)

    return rebuild(graph, pack)
