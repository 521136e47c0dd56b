"""Packs the fixed operands of matmuls, and merges those that multiply the same few rows."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, rebuild, users_of
from npu_codegen.ir.packed import Weights, packed_product
from npu_codegen.ir.sizes import nominal
from npu_codegen.targets.host.weights.folding import per_filter
from npu_codegen.targets.host.weights.integers import quantized_operands
from npu_codegen.targets.host.weights.storage import float_weights

# Merging saves starting a task, but what follows each part no longer fuses into it. That pays only
# while the results are small.
MAX_MERGED_ROWS = 32


def pack_matmuls(graph: Graph, fixed: set[Node], halve: bool) -> Graph:
    siblings: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "matmul" and node.rank == 2 and node.inputs[1] in fixed and node not in fixed:
            siblings[node.inputs[0]].append(node)
    matmuls = {node for group in siblings.values() for node in group}
    users, results = users_of(graph), set(graph.results)
    made: dict[Node, Node] = {}

    def biased(matmul: Node) -> Node | None:
        """The addition that alone reads `matmul`, if it adds a fixed row."""
        if matmul in results or len(users[matmul]) != 1 or (add := users[matmul][0]).op != "add":
            return None
        row = per_filter(add.inputs[1])
        return add if add.inputs[0] is matmul and row and row in fixed else None

    def operands(matmul: Node, new: Mapping[Node, Node]) -> tuple[Node, Weights]:
        x, matrix = (new[source] for source in matmul.inputs)
        if matrix.op == "permute":
            quantized = quantized_operands(x, matrix.inputs[0], _transposed)
        else:
            quantized = quantized_operands(x, matrix, lambda part: part)
        return quantized or (ops.cast(x, DType.f32), float_weights(matrix, halve))

    def pack(old: Node, copy: Node, new: Mapping[Node, Node]) -> Node:
        if old in made or old not in matmuls:
            return made.get(old, copy)
        x, weights = operands(old, new)
        group = [node for node in siblings[old.inputs[0]] if node not in made]
        if len(group) == 1 or nominal(old.shape[0]) > MAX_MERGED_ROWS:
            return packed_product(x, weights)
        parts = {node: operands(node, new)[1] for node in group}
        parts = {node: part for node, part in parts.items() if _kind(part) == _kind(weights)}
        adds = {node: add for node in parts if (add := biased(node))}
        biases = {node: new[per_filter(add.inputs[1]) or add] for node, add in adds.items()}
        for node, result in _merged(x, parts, biases).items():
            made[node] = made[adds.get(node, node)] = result
        return made[old]

    return rebuild(graph, pack, first=fixed) if matmuls else graph


def _merged(
    x: Node, parts: Mapping[Node, Weights], biases: Mapping[Node, Node]
) -> dict[Node, Node]:
    """Each matmul plus its bias, as a slice of one product."""
    merged = packed_product(x, _joined(list(parts.values())))
    if biases:
        # Adding -0.0 changes nothing, not even a zero's sign.
        rows = [biases.get(n) or ops.full((1, n.shape[1]), -0.0, DType.f32) for n in parts]
        merged = merged + ops.concat(rows, 1)
    starts = itertools.accumulate((node.shape[1] for node in parts), initial=0)
    return {
        n: ops.slice_axis(merged, 1, at, n.shape[1]) for n, at in zip(parts, starts, strict=False)
    }


def _kind(weights: Weights) -> tuple[object, ...]:
    factor_rows = weights.factors and weights.factors.shape[0]
    return weights.format, weights.group, weights.zeros is None, factor_rows


def _joined(parts: Sequence[Weights]) -> Weights:
    def join(field: str) -> Node | None:
        nodes = [getattr(part, field) for part in parts]
        return _side_by_side(nodes) if nodes[0] else None

    values = _side_by_side([part.values for part in parts])
    first = parts[0]
    return Weights(
        first.format,
        values,
        join("scales"),
        join("zeros"),
        first.group,
        join("factors"),
        first.input_zero,
    )


def _side_by_side(matrices: Sequence[Node]) -> Node:
    """Joined as their transposes, which is how layers hold them."""
    return _transposed(ops.concat(list(map(_transposed, matrices)), 0))


def _transposed(matrix: Node) -> Node:
    return ops.permute(matrix, (1, 0))
