"""Folds a batch norm into its convolution. In inference it is a scale and a shift per filter."""

from collections.abc import Container, Mapping

from npu_codegen.ir import ops
from npu_codegen.ir.graph import Graph, Node, rebuild, users_of


def fold_scales(graph: Graph, fixed: Container[Node]) -> Graph:
    """All `fixed` scales and shifts become one factor in the filters, and one addition."""
    users, results = users_of(graph), set(graph.results)
    # The nodes that are a convolution plus a value for each filter.
    sums: dict[Node, tuple[Node, Node | None]] = {}

    def fold(old: Node, copy: Node, new: Mapping[Node, Node]) -> Node:
        if old.op == "convolution" and old.inputs[1] in fixed and old not in fixed:
            sums[old] = copy, None
        if old.op not in ("add", "sub", "mul"):
            return copy
        first, other = old.inputs
        if first not in sums and old.op != "sub":
            first, other = other, first
        if first not in sums or len(users[first]) > 1 or first in results or other not in fixed:
            return copy
        if not (operand := _for_each_filter(new[other])):
            return copy
        convolution, shift = sums[first]
        if old.op == "mul":
            x, weight = convolution.inputs
            if weight.op == "dequantize":  # its integers must stay as they are
                return copy
            scaled = weight * ops.reshape(operand, (operand.shape[1], *[1] * (weight.rank - 1)))
            convolution = Node(
                convolution.op, (x, scaled), old.type, convolution.attrs, convolution.origin
            )
            shift = shift * operand if shift else None
        elif shift:
            shift = ops.pointwise(old.op, shift, operand)
        else:
            shift = operand if old.op == "add" else ops.pointwise("neg", operand)
        sums[old] = convolution, shift
        return convolution + shift if shift else convolution

    return rebuild(graph, fold)


def _for_each_filter(node: Node) -> Node | None:
    """`node` with size 1 on all axes but the filters', if it varies along no other."""
    shape = (1, node.shape[1], *[1] * (node.rank - 2))
    if node.op == "full":
        return ops.full(shape, node.attrs["value"], node.dtype)
    source = ops.unexpanded(node)
    return ops.expand(source, shape) if source.numel == source.shape[1] else None
