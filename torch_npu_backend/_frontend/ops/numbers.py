"""Eager refuses a number that overflows the dtype which an op converts it to. So do we."""

import math
from typing import Any

import sympy
import torch

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import COMPLEX, FLOATS, DType, limits
from npu_codegen.ir.graph import Node
from torch_npu_backend._base import torch_private
from torch_npu_backend._frontend.nodes import TORCH_DTYPES


def fitting(value: Any, dtype: DType) -> Any:
    """`value`, if `dtype` can hold it. A fixed number that it can't is left to eager. One that
    changes between calls, as a size or a node, becomes a node that is checked in each."""
    if dtype is DType.bool:
        return value
    low, high = _finite_range(dtype)
    is_float = dtype in FLOATS or dtype in COMPLEX
    is_whole = (
        value.dtype not in FLOATS if isinstance(value, Node) else not isinstance(value, float)
    )
    if dtype is DType.u8 and is_whole:
        low = -high  # eager lets these wrap around
    if not (is_whole or is_float) and torch_private.CUTS_FRACTION_TO_FIT:
        high = math.nextafter(high + 1, 0)
    if isinstance(value, int | float):
        if not (low <= value <= high or (is_float and not math.isfinite(value))):
            raise Unsupported(f"{value} is out of range for {dtype}")
        return value
    number = ops.full((), value, DType.i64) if isinstance(value, sympy.Expr) else value
    if not isinstance(number, Node):
        return value
    lowest, highest = _finite_range(number.dtype)
    if low <= lowest and highest <= high:
        return value

    wide = ops.cast(number, DType.f64 if number.dtype in FLOATS else DType.i64)
    fits = (wide >= low) & (wide <= high)
    if is_float and wide.dtype is DType.f64:
        fits = fits | ((ops.pointwise("abs", wide) < math.inf) ^ True)
    return ops.where(ops.check_fit(fits), wide, 0)


def _finite_range(dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS or dtype in COMPLEX:
        largest = torch.finfo(TORCH_DTYPES[dtype]).max
        return -largest, largest
    return limits(dtype)
