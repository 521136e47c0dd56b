"""Folds what surrounds a convolution into it."""

from collections.abc import Mapping
from dataclasses import replace

from npu_codegen.ir import ops
from npu_codegen.ir.graph import Graph, Node, rebuild, rewrite, users_of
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


def fold_scales(graph: Graph, fixed: set[Node]) -> Graph:
    """A bias and a batch norm become one factor in the filters, and one addition."""
    users, results = users_of(graph), set(graph.results)
    # The nodes that are a convolution plus a value for each filter.
    sums: dict[Node, tuple[Node, Node | None]] = {}

    def fold(old: Node, copy: Node, _: Mapping[Node, Node]) -> Node:
        if old.op == "convolution" and old.inputs[1] in fixed and old not in fixed:
            sums[old] = copy, None
        if old.op not in ("add", "sub", "mul") or (first := old.inputs[0]) not in sums:
            return copy
        operand = per_filter(copy.inputs[1])
        if len(users[first]) > 1 or first in results or old.inputs[1] not in fixed or not operand:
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


def per_filter(node: Node) -> Node | None:
    """What `node` is a broadcast of, if that has just one value for each place on axis 1."""
    source = ops.unexpanded(node)
    return source if source.numel == source.shape[1] == node.shape[1] else None
