"""Indices, for a device that indexes one axis at a time and can't stop at a bad index."""

from dataclasses import replace

from npu_codegen.analysis.constants import is_constant, value_of
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, Output, ancestors, rewrite
from npu_codegen.ir.ops import pointwise, where
from npu_codegen.ir.sizes import product


def merge_indices(node: Node) -> tuple[Node, Node]:
    """For a gather or scatter: its tensor as three axes, and one index into the middle one."""
    x, axis = node.inputs[0], node.attrs["axis"]
    indices = node.inputs[1 if node.op == "gather" else 2 :]
    end = axis + len(indices)
    merged = [product(sizes) for sizes in (x.shape[:axis], x.shape[axis:end], x.shape[end:])]
    return ops.reshape(x, merged), ops.flat_index(indices, x.shape[axis:end])


def scatter_as_rows(scatter: Node) -> tuple[Node, Node, Node]:
    """Its tensor as a matrix, the rows to replace, and their values. No element has to move."""
    table, index = merge_indices(scatter)
    before, size, after = table.shape
    if before > 1:
        index = ops.positions((before, 1), 0) * size + index
    values = ops.reshape(scatter.inputs[1], (index.numel, after))
    return ops.reshape(table, (before * size, after)), ops.reshape(index, (index.numel,)), values


def scatter_as_gather(scatter: Node) -> Node:
    """Each place takes the last of the values that are meant for it, or else keeps its own."""
    table, index = merge_indices(scatter)
    (before, size, after), count = table.shape, index.numel
    places, turns = ops.positions((size, count), 0), ops.positions((size, count), 1)
    sources = where(pointwise("eq", places, index), turns + size, places)
    latest = ops.reshape(ops.reduce(sources, "maximum", [1]), (size,))
    both = ops.concat([table, ops.reshape(scatter.inputs[1], (before, count, after))], 1)
    return ops.reshape(ops.gather(both, [latest], 1), scatter.shape)


def check_constant_index(node: Node) -> Node | None:
    """A constant index that is in range needs no check when the model runs."""
    if node.op != "check_index" or not is_constant(index := node.inputs[0]):
        return None
    values, size = value_of(index), node.attrs["size"]
    if values.min() < (-size if node.attrs["wrap"] else 0) or values.max() >= size:
        return None
    return where(index < 0, index + size, index)


def clamp_indices(graph: Graph, flag_type: DType) -> Graph:
    """Makes each checked index safe to use, and adds an output for it at the end: one number of
    `flag_type`, which is not zero if the index was out of range."""
    flags = []

    def clamp(node: Node) -> Node:
        if node.op != "check_index":
            return node
        if passed := check_constant_index(node):
            return passed
        size, wrap = node.attrs["size"], node.attrs["wrap"]
        index = ops.reshape(node.inputs[0], (node.numel,))
        safe = pointwise("minimum", pointwise("maximum", index, -size if wrap else 0), size - 1)
        flag = ops.reduce(ops.cast(pointwise("ne", index, safe), flag_type), "maximum", [0])
        for added in ancestors([flag], {*node.inputs, *node.inputs[0].inputs}):
            added.origin = node.origin
        flags.append(Output(flag, (1,)))
        return ops.reshape(where(safe < 0, safe + size, safe) if wrap else safe, node.shape)

    graph = rewrite(graph, clamp)
    return replace(graph, outputs=graph.outputs + flags)
