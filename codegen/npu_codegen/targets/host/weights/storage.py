"""The form in which a matrix of weights is kept."""

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import pointwise
from npu_codegen.targets.host.ops import Weights

FLOAT_FORMATS = {DType.f32: "Float32", DType.f16: "Float16", DType.bf16: "Bfloat16"}
HALF_FORMATS = {DType.f16: "Float16Input", DType.bf16: "Bfloat16Input"}


def float_operands(x: Node, matrix: Node, halve: bool) -> tuple[Node, Weights]:
    """What to multiply. The last axis of `x` is its depth, or its channels. Halves stay whole if
    they make up pairs."""
    if x.dtype in HALF_FORMATS and x.shape[-1] % 2 == 0:
        return x, Weights(HALF_FORMATS[x.dtype], matrix)
    return ops.cast(x, DType.f32), float_weights(matrix, halve)


def float_weights(matrix: Node, halve: bool) -> Weights:
    if not halve or matrix.dtype is not DType.f32:
        return Weights(FLOAT_FORMATS[matrix.dtype], matrix)
    # A power of two brings each column into float16's range, and changes no digit.
    size = pointwise("abs", matrix)
    largest = ops.reduce(ops.where(size < float("inf"), size, 0), "maximum", [0])
    exponent = pointwise("ceil", pointwise("log2", pointwise("maximum", largest, 2.0**-100)))
    factors = pointwise("exp2", exponent - 15)
    return Weights("Float16", ops.cast(matrix / factors, DType.f16), factors=factors)
