"""Computes attention one head at a time, on matrices.

Heads are then slices of a layer's channels, so nothing is transposed but the keys. And each head's
scores are used up while they are in the NPU's own memory, though the watch reads them too.
"""

from collections.abc import Mapping

from npu_codegen.analysis.constants import is_constant
from npu_codegen.ir import composites, ops
from npu_codegen.ir.graph import Graph, Node, rebuild
from npu_codegen.targets.hexagon.layouts import permuted
from npu_codegen.targets.hexagon.rows import finds_extreme, on_matrices, works_along_rows
from npu_codegen.targets.hexagon.tiles import CHANNELS, LEAST_ROWS

MOST_HEADS = 64  # of the whole batch. Each adds ops, which take time to build
BY_POSITION = (0, 2, 1, 3)


def split_heads(graph: Graph) -> Graph:
    heads: dict[Node, list[Node]] = {}  # of each tensor of scores or weights

    def split(old: Node, copy: Node, new: Mapping[Node, Node]) -> Node:
        if old.op == "permute":
            return permuted(copy.inputs[0], old.attrs["order"])
        if finds_extreme(old) and old.inputs[0] in heads:
            each = [ops.reduce(x, old.attrs["kind"], (0, 1)) for x in heads[old.inputs[0]]]
            joined = ops.concat([ops.reshape(x, (1,)) for x in each], 0)
            return ops.reshape(ops.reduce(joined, old.attrs["kind"], (0,)), old.shape)
        if not _is_worth_splitting(old):
            return copy
        if factors := _factors(old):
            rows, matrices = (ops.reshape(new[x], shape) for x, shape in factors)
            weights = heads.get(ops.reshape(*factors[0]))
            if not weights and rows.shape[3] % CHANNELS:
                return copy
            shared, repeats = _matrices(matrices), old.shape[1] // matrices.shape[1]
            parts = [
                composites.matmul(x, shared[at // repeats])
                for at, x in enumerate(weights or _matrices(rows))
            ]
            if weights:
                return _side_by_side(parts, old)
        elif works_along_rows(old) and any(ops.unexpanded(x) in heads for x in old.inputs):
            if len(old.inputs) > 1 and old.op in composites.ROW_OPS:
                return copy
            operands = [_operand(x, heads, new) for x in old.inputs]
            parts = [on_matrices(old, list(each)) for each in zip(*operands, strict=True)]
        else:
            return copy
        heads[old] = parts
        return ops.reshape(ops.concat(parts, 0), old.shape)  # for any other reader

    return rebuild(graph, split)


def _is_worth_splitting(node: Node) -> bool:
    if node.rank != 4 or node.op == "expand":
        return False
    return 1 < node.shape[0] * node.shape[1] <= MOST_HEADS and node.shape[2] >= LEAST_ROWS


def _factors(node: Node) -> list[tuple[Node, tuple[int, ...]]] | None:
    """If each head of `node` is a product: both operands, with their shapes by batch and head."""
    product = node.inputs[0] if node.op == "reshape" else node
    if product.op != "matmul" or product.rank < 3 or any(map(is_constant, product.inputs)):
        return None
    (rows, matrices), (batch, heads, length, width) = product.inputs, node.shape
    depth, count = rows.shape[-1], matrices.numel // (rows.shape[-1] * product.shape[-1])
    if width != product.shape[-1] or count % batch or heads % (count // batch):
        return None
    return [
        (rows, (batch, heads, length, depth)),
        (matrices, (batch, count // batch, depth, width)),
    ]


def _operand(x: Node, heads: Mapping[Node, list[Node]], new: Mapping[Node, Node]) -> list[Node]:
    """Each head's part of `x`. What is broadcast stays so."""
    (batch, count), source = x.shape[:2], ops.unexpanded(x)
    if x.op == "full":
        return [ops.full(x.shape[2:], x.attrs["value"], x.dtype)] * (batch * count)
    parts = [ops.expand(m, x.shape[2:]) for m in heads.get(source) or _matrices(new[source])]
    items, each = source.shape[:2]
    return [parts[item % items * each + at % each] for item in range(batch) for at in range(count)]


def _matrices(x: Node) -> list[Node]:
    batch, count, *shape = x.shape
    if x.op != "permute" or x.attrs["order"][:2] != BY_POSITION[:2]:
        items = [ops.slice_axis(x, 0, at, 1) for at in range(batch)]
        return [
            ops.reshape(ops.slice_axis(y, 1, at, 1), shape) for y in items for at in range(count)
        ]
    _, length, _, depth = x.inputs[0].shape
    whole = ops.reshape(x.inputs[0], (batch * length, count * depth))
    items = [ops.slice_axis(whole, 0, at * length, length) for at in range(batch)]
    parts = [ops.slice_axis(y, 1, at * depth, depth) for y in items for at in range(count)]
    return parts if x.attrs["order"] == BY_POSITION else [ops.permute(y, (1, 0)) for y in parts]


def _side_by_side(parts: list[Node], like: Node) -> Node:
    """The model's own transpose then cancels this one."""
    batch, count, length, depth = like.shape
    items = [ops.concat(parts[at * count : (at + 1) * count], 1) for at in range(batch)]
    return ops.permute(
        ops.reshape(ops.concat(items, 0), (batch, length, count, depth)), BY_POSITION
    )
