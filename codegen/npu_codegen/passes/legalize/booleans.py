"""Ops on booleans, for a device that can do little more with them than `and` and `or`."""

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import cast, pointwise
from npu_codegen.ir.opset import OpSet


def boolean_formula(node: Node, opset: OpSet) -> Node | None:
    """Another way to compute `node`, whose op `opset` lacks."""
    if node.dtype is not DType.bool or not node.inputs:
        return None
    x, *others = node.inputs
    match node.op:
        case "add" | "maximum":
            return x | others[0]
        case "mul" | "minimum":
            return x & others[0]
        case "where":
            return (x & others[0]) | ((x ^ True) & others[1])
        case "cast":
            return pointwise("ne", cast(x, DType.f32 if x.dtype in FLOATS else DType.i64), 0)
        case "reduce":
            kind = "maximum" if node.attrs["kind"] in ("sum", "maximum") else "minimum"
            return ops.reduce(cast(x, opset.booleans_as), kind, node.attrs["axes"]) > 0
        case op if x.dtype is DType.bool and (op == "xor" or op in ops.COMPARISONS):
            numbers = (cast(operand, opset.booleans_as) for operand in node.inputs)
            return pointwise("ne" if op == "xor" else op, *numbers)
        case "ne" if opset.has("xor", DType.bool):
            return pointwise("eq", *node.inputs) ^ True
    return None
