"""Cuts a long reduction with few results in two, so that its first half can use every thread."""

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, rewrite
from npu_codegen.ir.sizes import is_static

MIN_ELEMENTS = 1 << 16
MAX_PARTS = 32


def split_reductions(graph: Graph) -> Graph:
    return rewrite(graph, _split) if any(map(_parts, graph.nodes)) else graph


def _parts(node: Node) -> int:
    """Into how many equal parts to cut the first reduced axis; 0 to leave it."""
    if node.op != "reduce" or not is_static(node.inputs[0].shape):
        return 0
    if node.numel >= 4 or node.inputs[0].numel < MIN_ELEMENTS:
        return 0
    size = node.inputs[0].shape[node.attrs["axes"][0]]
    return next((parts for parts in range(MAX_PARTS, 1, -1) if size % parts == 0), 0)


def _split(node: Node) -> Node:
    if not (parts := _parts(node)):
        return node
    (x,), kind, axes = node.inputs, node.attrs["kind"], node.attrs["axes"]
    first = axes[0]
    cut = ops.reshape(x, (*x.shape[:first], parts, x.shape[first] // parts, *x.shape[first + 1 :]))
    # Partial sums stay as wide as the running sum that they replace.
    cut = ops.cast(cut, DType.f64) if kind == "sum" and x.dtype in FLOATS else cut
    total = ops.reduce(ops.reduce(cut, kind, [axis + 1 for axis in axes]), kind, [first])
    return ops.reshape(ops.cast(total, node.dtype), node.shape)
