"""Makes each frozen weight of a weight-only layer an `integer_weight`, for an NPU to read whole."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from npu_codegen.analysis.constants import is_constant, value_of
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import item_bytes
from npu_codegen.ir.graph import Graph, Node, rebuild
from npu_codegen.ir.half import SMALLEST_NORMAL
from npu_codegen.ir.integer_weights import IntegerWeight


def find_integer_weights(graph: Graph, spared: Container[Node] = ()) -> Graph:
    """A `dequantize` stays if it is `spared`, or if it is not of a constant matrix of bytes."""

    def find(old: Node, node: Node, _: Mapping[Node, Node]) -> Node:
        if old in spared:
            return node
        return as_integer_weight(node) or _rows(node) or node

    needed = any(node.op == "dequantize" for node in graph.nodes)
    return rebuild(graph, find) if needed else graph


def lifted(weight: IntegerWeight) -> tuple[IntegerWeight, float]:
    """`weight` with scales that keep their digits in float16, and the factor that undoes that."""
    largest = float(np.abs(weight.scale).max())
    if not 0 < largest < SMALLEST_NORMAL or not any(weight.extremes):
        return weight, 1
    factor = 2.0 ** math.floor(math.log2(largest / SMALLEST_NORMAL))
    return replace(weight, scale=weight.scale / np.float32(factor)), factor


def as_integer_weight(node: Node) -> Node | None:
    """The `dequantize` of a constant matrix as an `integer_weight`, or the transpose of one."""
    if node.op != "dequantize" or not _is_matrix_of_bytes(node.inputs):
        return None
    operands = list(map(value_of, node.inputs))
    # Groups that run down the columns belong to a weight that has a column for each output.
    rows, columns = operands[1].shape or (1, 1)
    if rows < node.shape[0] and columns == node.shape[1] and not node.attrs["packed"]:
        return ops.permute(_weight(node, [x.T for x in operands]), (1, 0))
    return _weight(node, operands)


def _rows(node: Node) -> Node | None:
    """`simplify` has moved an embedding's gather before its `dequantize`."""
    if node.op != "dequantize" or (first := node.inputs[0]).op != "gather":
        return None
    indices = first.inputs[1:]
    # The one scale of a single row has lost its axes.
    operands = [x.inputs[0] if x.op == "reshape" and not x.rank else x for x in node.inputs]
    gathers = [x for x in operands if x.op == "gather" or x.numel != 1]
    if any(x.op != "gather" or x.attrs["axis"] or x.inputs[1:] != indices for x in gathers):
        return None
    tables = [x.inputs[0] if x in gathers else x for x in operands]
    if len(indices) != 1 or not _is_matrix_of_bytes(tables):
        return None
    return ops.gather(_weight(node, list(map(value_of, tables))), indices, 0)


def _is_matrix_of_bytes(operands: Sequence[Node]) -> bool:
    stored = operands[0]
    return stored.rank == 2 and item_bytes(stored.dtype) == 1 and all(map(is_constant, operands))


def _weight(dequantized: Node, operands: Sequence[np.ndarray]) -> Node:
    stored, *parameters = operands

    def for_each_row(parameter: np.ndarray) -> np.ndarray:
        grid = np.atleast_2d(parameter)
        return grid.repeat(len(stored) // len(grid), 0)

    scale, zero_point, *_ = *map(for_each_row, parameters), None
    return IntegerWeight(stored, scale, zero_point, **dequantized.attrs).as_node()
