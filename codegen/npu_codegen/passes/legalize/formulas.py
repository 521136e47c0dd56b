"""Elementwise ops as formulas of simpler ones. A device gets those whose op it lacks."""

import math
from collections.abc import Callable

from npu_codegen.analysis.constants import is_constant
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Node, ancestors
from npu_codegen.ir.ops import pointwise, reduce, where
from npu_codegen.ir.opset import OpSet, op_of
from npu_codegen.ir.sizes import product
from npu_codegen.passes.legalize.booleans import boolean_formula


def spell_out(node: Node, opset: OpSet) -> Node:
    """`node` in the ops of `opset`, so far as there are formulas for the others."""
    if not is_lacking(node, opset):
        return node
    formula = boolean_formula(node, opset)
    if node.op == "rms_norm":  # simplifying makes it, whatever the device has
        formula = _rms_norm(node.inputs[0], **node.attrs)
    if formula is None:
        if node.op not in FORMULAS:
            return node
        formula = FORMULAS[node.op](*node.inputs)
    spelled = {source: source for source in node.inputs}
    for part in ancestors([formula], node.inputs):  # which may be lacking in turn
        inputs = tuple(spelled[source] for source in part.inputs)
        spelled[part] = spell_out(Node(part.op, inputs, part.type, part.attrs), opset)
    return spelled[formula]


def is_lacking(node: Node, opset: OpSet) -> bool:
    return not (opset.has(*op_of(node)) or is_constant(node))


def _rms_norm(x: Node, axes: tuple[int, ...], eps: float) -> Node:
    mean = reduce(x * x, "sum", axes) / product(x.shape[axis] for axis in axes)
    return x / pointwise("sqrt", mean + eps)


def _log1p(x: Node) -> Node:
    """The quotient makes up for the rounding of 1 + x."""
    shifted = x + 1
    exact = pointwise("eq", shifted, 1) | pointwise("eq", x, math.inf)
    return where(exact, x, pointwise("log", shifted) * (x / (shifted - 1)))


def _gelu_tanh(x: Node) -> Node:
    inner = (x * x * x * 0.044715 + x) * math.sqrt(2 / math.pi)
    return x * 0.5 * (pointwise("tanh", inner) + 1)


FORMULAS: dict[str, Callable[..., Node]] = {
    "neg": lambda x: x * -1 if x.dtype in FLOATS else 0 - x,  # 0 - 0.0 would lose the sign
    "gt": lambda a, b: b < a,
    "ge": lambda a, b: b <= a,
    "ceil": lambda x: pointwise("floor", x * -1) * -1,
    "trunc": lambda x: where(x < 0, pointwise("ceil", x), pointwise("floor", x)),
    "exp2": lambda x: pointwise("pow", 2, x),
    "log2": lambda x: pointwise("log", x) * (1 / math.log(2)),
    "log10": lambda x: pointwise("log", x) * (1 / math.log(10)),
    "log1p": _log1p,
    "expm1": lambda x: pointwise("tanh", x * 0.5) * (pointwise("exp", x) + 1),  # exact near 0 too
    "abs": lambda x: pointwise("maximum", x, pointwise("neg", x)),
    "sigmoid": lambda x: 1 / (pointwise("exp", x * -1) + 1),
    "gelu": lambda x: x * 0.5 * (pointwise("erf", x * math.sqrt(0.5)) + 1),
    "gelu_tanh": _gelu_tanh,
}
