"""The refusals that the Target's table of ops can't express."""

import math

from npu_codegen.analysis.constants import is_constant, scalar_of
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import COMPARISONS


def float16_refusal(node: Node) -> str | None:
    if node.op == "tan":
        return "float16 can't resolve large angles"
    if node.op in COMPARISONS and _tests_for_special(node) and not is_constant(node):
        return "the NPU has no NaN or infinity"
    return None


def _tests_for_special(comparison: Node) -> bool:
    left, right = comparison.inputs
    if left.dtype not in FLOATS or finds_masked_rows(comparison):
        return False
    return left is right or not math.isfinite(scalar_of(right) or 0)


def finds_masked_rows(node: Node) -> bool:
    """Whether `node` is softmax's test for rows that are all -inf."""
    return "of_rows" in node.attrs or (
        node.op == "eq"
        and node.inputs[0].op == "reduce"
        and node.inputs[0].attrs["kind"] == "maximum"
        and scalar_of(node.inputs[1]) == -math.inf
    )
