"""Folds constant factors, such as a layer scale or attention's, into the linear layer before."""

import numpy as np

from npu_codegen.analysis.constants import compact, is_constant, value_of
from npu_codegen.analysis.intervals import constant_bounds
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, reading, rebuild, users_of
from npu_codegen.ir.integer_weights import weight_read_by

# Of the largest factor, and of that times the largest weight. Beyond these, float16 would hold the
# new weights worse than the old.
FACTORS, WEIGHTS = (2.0**-6, 2.0**6), (2.0**-9, 2.0**14)


def fold_factors(graph: Graph) -> Graph:
    users, results = users_of(graph), set(graph.results)
    read_once: set[Node] = set()

    def scaled(node: Node, factor: Node) -> Node | None:
        """`node` times `factor`, which is one number or a vector along the last axis."""
        if node not in read_once:
            return None
        if node.op == "matmul":
            return _scaled_layer(node, factor)
        keeps_rows = node.op == "reshape" and node.shape[-1:] == node.inputs[0].shape[-1:]
        if keeps_rows or (node.op in ("reshape", "permute") and factor.numel == 1):
            source = scaled(node.inputs[0], factor)
            if source:
                read_once.add(source)
            return source and reading(node, source)
        return None

    def fold(old: Node, node: Node, _: object) -> Node:
        if node.op == "mul" and node.dtype is DType.f32:
            for y, other in (node.inputs, node.inputs[::-1]):
                if y in read_once and (factor := _vector(other)) and (folded := scaled(y, factor)):
                    node = folded
                    break
        if len(users[old]) == 1 and old not in results:
            read_once.add(node)
        return node

    return rebuild(graph, fold)


def _vector(node: Node) -> Node | None:
    """`node` as a vector, if it is a constant that varies along its last axis at most."""
    if not (node.rank and is_constant(node)):
        return None
    sizes = compact(value_of(node)).shape
    if any(size != 1 for size in sizes[:-1]):
        return None
    for axis, size in enumerate(sizes):
        node = ops.slice_axis(node, axis, 0, size)
    return ops.reshape(node, (node.numel,))


def _scaled_layer(layer: Node, factor: Node) -> Node | None:
    x, weight, *bias = layer.inputs
    if layer.rank != 2 or not is_constant(weight) or weight_read_by(layer):
        return None
    largest = float(np.abs(value_of(factor)).max())
    if not FACTORS[0] <= largest <= FACTORS[1]:
        return None
    if not WEIGHTS[0] <= largest * constant_bounds(weight).largest <= WEIGHTS[1]:
        return None
    if any(largest * constant_bounds(part).largest > WEIGHTS[1] for part in bias):
        return None
    inputs = (x, *(part * factor for part in (weight, *bias)))
    return Node(layer.op, inputs, layer.type, layer.attrs, layer.origin)
