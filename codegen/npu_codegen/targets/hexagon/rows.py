"""Pads matrices whose rows make no image, such as a vision transformer's 197, from layer to layer.

The added rows repeat the first ones. So they overflow nowhere else, and change no extreme.
"""

from collections.abc import Mapping

from npu_codegen.analysis.constants import is_constant
from npu_codegen.ir import composites, ops
from npu_codegen.ir.graph import Graph, Node, TensorType, rebuild
from npu_codegen.ir.integer_weights import weight_read_by
from npu_codegen.targets.hexagon.tiles import HEIGHT, LEAST_ROWS


def pad_rows(graph: Graph) -> Graph:
    padded: dict[Node, Node] = {}  # matrices, whatever the shapes that they stand for

    def pad(old: Node, copy: Node, new: Mapping[Node, Node]) -> Node:
        if finds_extreme(old) and old.inputs[0] in padded:
            extreme = ops.reduce(padded[old.inputs[0]], old.attrs["kind"], (0, 1))
            return ops.reshape(extreme, old.shape)
        rows = _rows(old)
        if rows < LEAST_ROWS or rows % HEIGHT == 0 or is_constant(old):
            return copy
        is_reached = any(ops.unexpanded(x) in padded for x in old.inputs)
        if old.op == "reshape" and old.inputs[0] in padded and _rows(old.inputs[0]) == rows:
            result = padded[old.inputs[0]]
        elif _is_worth_padding(old, padded) or (is_reached and works_along_rows(old)):
            count = 1 if old.op == "matmul" or old.op in composites.ROW_OPS else len(old.inputs)
            operands = [_operand(x, padded, new) for x in old.inputs[:count]]
            result = on_matrices(old, [*operands, *copy.inputs[count:]])
        else:
            return copy
        padded[old] = result
        return ops.reshape(ops.slice_axis(result, 0, 0, rows), old.shape)  # for any other reader

    return rebuild(graph, pad)


def works_along_rows(node: Node) -> bool:
    """Whether each row of the result depends on that row of the operands alone."""
    if node.op in ("slice", "concat"):
        return node.attrs["axis"] == node.rank - 1
    if node.op in composites.ROW_OPS or node.op == "reduce":
        return node.attrs["axes"] == (node.rank - 1,)
    return node.op in ops.POINTWISE or node.op == "silu"


def finds_extreme(node: Node) -> bool:
    is_whole = node.op == "reduce" and node.numel == 1
    return is_whole and node.attrs["kind"] in ("minimum", "maximum")


def on_matrices(node: Node, operands: list[Node]) -> Node:
    """`node`, which works along rows, for operands that are matrices."""
    moved = {name: to for name, to in (("axis", 1), ("axes", (1,))) if name in node.attrs}
    type_ = TensorType(node.dtype, (operands[0].shape[0], node.shape[-1]))
    return Node(node.op, tuple(operands), type_, node.attrs | moved)


def _rows(node: Node) -> int:
    return node.numel // node.shape[-1] if node.rank > 1 else 1


def _is_worth_padding(node: Node, padded: Mapping[Node, Node]) -> bool:
    """Whether `node` is costly, and works on a matrix, not on the pixels of an image."""
    if node.op in ("gelu", "gelu_tanh", "silu"):
        return node.rank < 4 and "shortcut" not in node.attrs
    if node.op != "matmul" or node.rank != 2 or weight_read_by(node):
        return False
    x = node.inputs[0]
    shape = x.inputs[0].shape if x.op == "reshape" else ()
    return x in padded or not (len(shape) == 4 and shape[3] == x.shape[1] and min(shape[1:3]) > 1)


def _operand(x: Node, padded: Mapping[Node, Node], new: Mapping[Node, Node]) -> Node:
    rows, source = _rows(x), ops.unexpanded(x)
    shape = (rows + -rows % HEIGHT, x.shape[-1])
    if x.op == "full":
        return ops.full(shape, x.attrs["value"], x.dtype)
    if _rows(source) not in (1, rows):
        source = x
    if source in padded:
        return ops.expand(padded[source], shape)
    matrix = ops.reshape(new[source], (_rows(source), source.shape[-1]))
    if matrix.shape[0] > 1:
        matrix = ops.concat([matrix, ops.slice_axis(matrix, 0, 0, shape[0] - rows)], 0)
    return ops.expand(matrix, shape)
