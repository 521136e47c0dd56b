"""Ops that make a tensor from numbers."""

from typing import Any

import torch

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, HALVES, DType, Number
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.sizes import Size, product
from torch_npu_backend._frontend.ops.arithmetic import as_dtype
from torch_npu_backend._frontend.ops.numbers import fitting
from torch_npu_backend._frontend.ops.table import (
    Call,
    lowers,
    promoted,
    require_floats,
    widened,
)


def filled(call: Call, value: Any) -> Node:
    # Eager lets a lone half overflow, and casts a tensor's value as it would any other.
    lone_half = call.dtype in HALVES and product(call.shape) == 1 and not isinstance(value, Number)
    if not lone_half and call.op is not torch.ops.aten.fill.Tensor:
        value = fitting(value, call.dtype)
    return ops.expand(promoted(value, call.dtype), call.shape)


@lowers("zeros", "zeros_like", "new_zeros", "zero")
@lowers("empty.memory_format", "empty_like", "new_empty")
@lowers("empty_strided", "new_empty_strided", "empty_permuted")
def zeros(call: Call) -> Node:
    return filled(call, 0)


@lowers("ones", "ones_like", "new_ones")
def ones(call: Call) -> Node:
    return filled(call, 1)


@lowers("full", "full_like", "fill.Scalar", "fill.Tensor", runtime_scalars=True)
def full(call: Call, shape: Any, value: Any) -> Node:
    return filled(call, value)


@lowers("new_full", runtime_scalars=True)
def new_full(call: Call, like: Node, shape: Any, value: Any) -> Node:
    return filled(call, value)


@lowers("scalar_tensor", runtime_scalars=True)
def scalar_tensor(call: Call, value: Any) -> Node:
    return filled(call, value)


@lowers("arange.start_step")
def arange_by(call: Call, start: Any, end: Any, step: Any) -> Node:
    if call.dtype is DType.bool:
        raise Unsupported("booleans have no range")
    steps = ops.cast(ops.iota(call.shape[0]), DType.f64 if call.dtype in FLOATS else DType.i64)
    return steps * step + start


@lowers("arange.start")
def arange_from(call: Call, start: Any) -> Node:
    return arange_by(call, start, None, 1)


@lowers("arange")
def arange(call: Call) -> Node:
    return ops.iota(call.shape[0]) if call.dtype is DType.i64 else arange_from(call, 0)


@lowers("eye", "eye.m")
def eye(call: Call) -> Node:
    return ops.pointwise("eq", ops.positions(call.shape, 0), ops.positions(call.shape, 1))


@lowers("linspace")
def linspace(call: Call, start: Any, end: Any, steps: Size) -> Node:
    require_floats(call.type)
    if steps in (0, 1):
        return filled(call, start)
    index = ops.iota(steps)
    start, end = (widened(as_dtype(fitting(x, call.dtype), call.dtype)) for x in (start, end))
    step, taken = (end - start) / (steps - 1), ops.cast(index, start.dtype)
    # From the nearer end, so that both ends are exact.
    return ops.where(index * 2 + 1 < steps, start + step * taken, end - step * (steps - 1 - taken))


@lowers("logspace")
def logspace(call: Call, start: Any, end: Any, steps: Size, base: float) -> Node:
    require_floats(call.type)
    exact = call.giving(TensorType(DType.f64, call.shape))
    return ops.pointwise("pow", base, linspace(exact, start, end, steps))
