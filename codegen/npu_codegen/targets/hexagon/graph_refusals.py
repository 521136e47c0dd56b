"""The nodes of a prepared Graph that would meet a number that the NPU can't hold, in any call."""

import numpy as np

from npu_codegen.analysis.constants import compact, find_constants, value_of
from npu_codegen.analysis.intervals import constant_bounds
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.ir.half import LARGEST_HALF, SMALLEST_HALF, SMALLEST_NORMAL
from npu_codegen.passes.legalize.integers import LARGEST_INT, overflowing
from npu_codegen.targets.hexagon import integer_layers
from npu_codegen.targets.hexagon.half import HALF_INTEGERS, LARGEST_DIVISOR


def graph_refusals(graph: Graph, watched: bool) -> dict[Node, str]:
    if found := integer_layers.refusals(graph):
        return found
    constants = find_constants(graph)
    for node in (node for node in graph.nodes if node not in constants):
        for source in (source for source in node.inputs if source in constants):
            if reason := _why_not_held(source, node, watched):
                found[node] = reason
    return found or dict.fromkeys(overflowing(graph, HALF_INTEGERS), "its integers may overflow")


def _why_not_held(constant: Node, user: Node, watched: bool) -> str | None:
    if constant.dtype is DType.bool:
        return None
    if user.op == "check_index":  # legalization has removed the checks that pass
        return "an index is out of range"
    largest = constant_bounds(constant).largest
    if constant.dtype not in FLOATS:
        return "a constant is beyond int32's range" if largest > LARGEST_INT else None
    if not largest <= LARGEST_HALF:
        return "a weight or constant is beyond float16's range"
    if user.op == "div" and constant is user.inputs[1]:
        if np.abs(compact(value_of(constant))).min() < SMALLEST_NORMAL:
            return "a divisor is too small for float16"
        if largest > LARGEST_DIVISOR:
            return "a divisor is too large for float16 to hold its reciprocal"
    is_bias = constant in user.inputs[2:] and user.op != "where"
    # An epsilon may be lost where the watch sees each value that it would have kept from zero.
    if is_bias or (watched and user.op in ("add", "maximum")):
        return None
    if 0 < largest < (SMALLEST_NORMAL if user.op in ("mul", "matmul") else SMALLEST_HALF):
        return "a weight or constant is too small for float16"
    return None
