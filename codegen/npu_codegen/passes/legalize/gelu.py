"""Finds a GELU that a model spells out, since its cube overflows in float16."""

import math

from npu_codegen.analysis.constants import scalar_of
from npu_codegen.ir import ops
from npu_codegen.ir.graph import Node


def find_gelu(node: Node) -> Node | None:
    """0.5 * x * (1 + erf(x / sqrt(2))), or its tanh form, with the factors in any order."""
    if node.op != "mul":
        return None
    half, factors = factors_of(node)
    if half != 0.5 or len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        one, curve = number_and_operand(gate, "add")
        if one != 1 or curve.op not in ("erf", "tanh"):
            continue
        scale, (inner, *others) = factors_of(curve.inputs[0])
        if curve.op == "erf" and [inner, *others] == [x] and _near(scale, math.sqrt(0.5)):
            return ops.pointwise("gelu", x)
        if curve.op == "tanh" and not others and inner.op == "add" and inner.inputs[0] is x:
            cubic, cube = factors_of(inner.inputs[1])
            if cube == [x] * 3 and _near(cubic, 0.044715) and _near(scale, math.sqrt(2 / math.pi)):
                return ops.pointwise("gelu_tanh", x)
    return None


def factors_of(node: Node, depth: int = 3) -> tuple[float, list[Node]]:
    """`node` as a number times other nodes."""
    if (number := scalar_of(node)) is not None:
        return number, []
    if node.op == "div" and (divisor := scalar_of(node.inputs[1])):
        scale, factors = factors_of(node.inputs[0], depth)
        return scale / divisor, factors
    if node.op != "mul" or not depth:
        return 1, [node]
    (a, left), (b, right) = (factors_of(source, depth - 1) for source in node.inputs)
    return a * b, left + right


def number_and_operand(node: Node, op: str) -> tuple[float | None, Node]:
    if node.op == op:
        for number, operand in (node.inputs, node.inputs[::-1]):
            if (value := scalar_of(number)) is not None:
                return value, operand
    return None, node


def _near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-4)
