"""Folds the padding before a convolution into it."""

from dataclasses import replace

from npu_codegen.ir.graph import Graph, Node, rewrite
from npu_codegen.ir.sizes import canonical
from npu_codegen.passes.simplify import number_in


def fold_padding(graph: Graph) -> Graph:
    """Models from TensorFlow pad by hand, since theirs is uneven."""
    return rewrite(graph, _without_padding)


def _without_padding(node: Node) -> Node:
    while node.op == "convolution" and (x := node.inputs[0]).op == "concat":
        axis, window = x.attrs["axis"], node.attrs["window"]
        data = [at for at, part in enumerate(x.inputs) if number_in(part) != 0]
        if axis < 2 or len(data) != 1:
            break
        padding = list(window.padding)
        before = sum(part.shape[axis] for part in x.inputs[: data[0]])
        padding[axis - 2] = canonical(padding[axis - 2] + before)
        attrs = node.attrs | {"window": replace(window, padding=tuple(padding))}
        node = Node(node.op, (x.inputs[data[0]], node.inputs[1]), node.type, attrs, node.origin)
    return node
