"""Overloads that take a number, which the ATen bridge can't pass, as their twins on tensors."""

from typing import Any

import torch

from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node
from torch_npu_backend._frontend.ops.library import call_library
from torch_npu_backend._frontend.ops.table import Call, lowers, promoted

POLYNOMIALS = [
    *(f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he"),
    *("laguerre_polynomial_l", "legendre_polynomial_p"),
]


@lowers(*(f"special_{name}.{which}_scalar" for name in POLYNOMIALS for which in "xn"))
@lowers(
    *(f"special_{op}.{which}_scalar" for op in ("zeta", "xlog1py") for which in ("self", "other"))
)
def special_function(call: Call, *operands: Any) -> list[Node | None]:
    tensors = [promoted(operand, call.dtype) for operand in operands]
    return call_library(call.op.overloadpacket.default, tensors, call.results)


@lowers("bucketize.Scalar", "searchsorted.Scalar", "isin.Scalar_Tensor", "isin.Tensor_Scalar")
def search(call: Call, first: Any, second: Any, *rest: Any) -> list[Node | None]:
    def as_tensor(value: Any, other: Node) -> Node:
        if isinstance(value, Node):
            return value
        exact = DType.f64 if isinstance(value, float) else DType.i64
        return promoted(value, other.dtype if other.dtype in FLOATS else exact)

    packet = call.op.overloadpacket
    twin = packet.Tensor_Tensor if packet is torch.ops.aten.isin else packet.Tensor
    operands = [as_tensor(first, second), as_tensor(second, first), *rest]
    return call_library(twin, operands, call.results)
