"""Layers whose weights alone are integers. They stay integers in the card's memory.

A linear layer in halves is one library call, which expands its weight a tile at a time. The library
has no such op for float32, so any other weight is expanded on the card in each call.
"""

from collections.abc import Mapping

import numpy as np

from npu_codegen.analysis.constants import is_constant
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import HALVES, DType
from npu_codegen.ir.graph import Graph, Node, TensorType, rebuild, rewrite, users_of
from npu_codegen.ir.integer_weights import IntegerWeight, integer_weight_of, two_to_a_byte
from npu_codegen.ir.quantization import as_primitives, block_of
from npu_codegen.passes.legalize.integer_weights import as_integer_weight, lifted
from npu_codegen.targets.ascend.library import call, narrowed

# What aclnnWeightQuantBatchMatmulV2.md allows on the 910B.
MAX_WIDTH, GROUP_UNIT = 65_535, 32
# A wider layer is split into parts of so many outputs, each of which starts at an aligned address.
PART_OUTPUTS = MAX_WIDTH // 512 * 512


def as_weight_only_calls(graph: Graph, in_float16: bool) -> Graph:
    """With `in_float16`, layers of float32 multiply in float16 too."""
    if not any(node.op == "dequantize" for node in graph.nodes):
        return graph
    users = users_of(graph)

    def find(old: Node, node: Node, _: Mapping[Node, Node]) -> Node:
        if node.op != "matmul":
            return node
        dtype = _half_of(old, users) or (DType.f16 if in_float16 else None)
        weight = _weight_of(node) if dtype else None
        return _product(node.inputs[0], weight, dtype) if dtype and weight else node

    return rewrite(rebuild(graph, find), _expanded)


def _half_of(matmul: Node, users: Mapping[Node, list[Node]]) -> DType | None:
    """The type of a layer in halves. `simplify` has widened its operands to float32."""
    x, found = matmul.inputs[0], set()
    if x.op != "dequantize":  # an embedding's rows, which `simplify` has left unrounded
        found.add(x.inputs[0].dtype if x.op == "cast" else x.dtype)
    pending = [matmul]
    for node in pending:  # it grows as it is walked
        if node is matmul or node.op in ("reshape", "add", "mul"):
            pending += users[node]
        else:
            found.add(node.dtype if node.op == "cast" else DType.f32)
        if node.dtype is DType.f32 and not users[node]:
            found.add(DType.f32)
        if not found <= HALVES:
            return None
    return found.pop() if len(found) == 1 else None


def _weight_of(matmul: Node) -> IntegerWeight | None:
    """Its frozen integers, if the library takes them."""
    operand = matmul.inputs[1]
    transposed = operand.op == "permute"
    matrix = as_integer_weight(operand.inputs[0] if transposed else operand)
    weight = matrix and integer_weight_of(matrix, transposed=not transposed)
    if not weight or (inputs := weight.shape[1]) > MAX_WIDTH:
        return None
    return weight if weight.group == inputs or weight.group % GROUP_UNIT == 0 else None


def _product(x: Node, weight: IntegerWeight, dtype: DType) -> Node:
    weight, factor = lifted(weight) if dtype is DType.f16 else (weight, 1)
    (outputs, inputs), x = weight.shape, narrowed(x, dtype)
    grouped = weight.group != inputs
    integers = _integers(weight)
    grids = [weight.scale] if weight.zeros is None else [weight.scale, -weight.zeros]
    parameters = [ops.cast(_constant(grid.astype(np.float32), DType.f32), dtype) for grid in grids]
    unused = ["quantScale", "quantOffset", "bias", *["antiquantOffset"] * (weight.zeros is None)]

    def part(start: int) -> Node:
        count = min(PART_OUTPUTS, outputs - start)
        matrix, *rest = (
            ops.permute(ops.slice_axis(whole, 0, start, count), (1, 0))
            for whole in (integers, *parameters)
        )
        return call(
            "aclnnWeightQuantBatchMatmulV2",
            [x, matrix, *(grid if grouped else ops.reshape(grid, (count,)) for grid in rest)],
            TensorType(dtype, (x.shape[0], count)),
            antiquantGroupSize=weight.group if grouped else 0,
            **dict.fromkeys(unused),
        )

    parts = [part(start) for start in range(0, outputs, PART_OUTPUTS)]
    y = ops.cast(ops.concat(parts, 1) if parts[1:] else parts[0], DType.f32)
    return y if factor == 1 else y * factor


def _integers(weight: IntegerWeight) -> Node:
    """A row for each output, as an embedding has, so that a tied table is held once."""
    blocks = (block.integers().reshape(block.shape) for block in weight.blocks())
    if weight.bits == 4 and weight.shape[1] % 2 == 0:
        return _constant(np.concatenate(list(map(two_to_a_byte, blocks))), DType.u8)
    return _constant(np.concatenate(list(blocks)), DType.i8)


def _constant(array: np.ndarray, dtype: DType) -> Node:
    return ops.constant(TensorType(dtype, array.shape), array.tobytes())


def _expanded(node: Node) -> Node:
    if node.op != "dequantize":
        return node
    stored, *parameters = node.inputs
    if is_constant(stored):  # a plain cast would be computed now, and stored as floats
        steps = call("aclnnCast", [stored], TensorType(DType.f32, stored.shape), dtype=DType.f32)
    else:
        steps = ops.cast(stored, DType.f32)
    if node.attrs["packed"]:
        half = block_of(node)[-1] // 2
        pairs = ops.reshape(steps, (steps.numel // half, half))
        high = ops.pointwise("floor", pairs * (1 / 16))
        steps = ops.concat([part + node.attrs["low"] for part in (pairs - high * 16, high)], 1)
    operands = ops.reshape(steps, node.shape), *parameters
    return as_primitives(Node(node.op, operands, node.type, node.attrs | {"packed": False}))
