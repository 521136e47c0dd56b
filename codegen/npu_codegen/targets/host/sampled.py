"""Computes only those elements of a batched matmul that a gather picks from its rows.

Relative attention multiplies each query by a whole table of distances, and keeps one for each key.
"""

from collections.abc import Mapping

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, rebuild, users_of
from npu_codegen.ir.sizes import nominal
from npu_codegen.targets.host.ops import sampled_product

# A dot product takes about twice as long by itself as in a matmul. A long one would round worse.
MIN_SAVING, MAX_DEPTH = 2, 1024


def sample_products(graph: Graph) -> Graph:
    found = [node for node in graph.nodes if node.op == "gather" and _picks_few(node)]
    if not found:
        return graph
    users, results = users_of(graph), graph.results
    alone = {n for n in found if users[n.inputs[0]] == [n] and n.inputs[0] not in results}

    def sampled(old: Node, copy: Node, _: Mapping[Node, Node]) -> Node:
        if old not in alone:
            return copy
        a, b = copy.inputs[0].inputs
        return sampled_product(a, ops.permute(b, (0, 2, 1)), copy.inputs[3])

    return rebuild(graph, sampled)


def _picks_few(gather: Node) -> bool:
    product, *indices = gather.inputs
    if product.op != "matmul" or not product.rank == gather.rank == len(indices) == 3:
        return False
    a = product.inputs[0]
    if a.dtype is not DType.f32 or nominal(a.shape[2]) > MAX_DEPTH:
        return False
    keeps_rows = gather.shape[:2] == product.shape[:2] and all(
        _counts_along(indices[axis], axis) for axis in (0, 1)
    )
    return keeps_rows and MIN_SAVING * nominal(gather.shape[2]) <= nominal(product.shape[2])


def _counts_along(index: Node, axis: int) -> bool:
    steps = ops.unexpanded(index)
    is_iota = steps.op == "reshape" and steps.inputs[0].op == "iota"
    return is_iota and steps.numel == steps.shape[axis] == index.shape[axis]
