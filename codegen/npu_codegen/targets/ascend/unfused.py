"""A nest as `aclnn` calls, one for each op: for copies, and for what Huawei's compiler rejects."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_codegen.analysis.constants import NUMPY_TYPES
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import TensorType
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.ir.loops import Affine, Buffer, Expr, Nest, walk
from npu_codegen.ir.sizes import Shape
from npu_codegen.passes.values import temporary
from npu_codegen.targets.ascend.mlir import varying_axes

CALLS = {
    **{op: f"aclnn{op.title()}" for op in ("add", "sub", "mul", "div", "maximum", "minimum")},
    **{op: f"aclnn{op.title()}" for op in ("abs", "floor", "sqrt", "exp", "expm1", "log")},
    **{op: f"aclnn{op.title()}" for op in ("erf", "tanh", "sin", "cos", "cast")},
    **{op: f"aclnn{op.title()}Tensor" for op in ("eq", "ne", "lt", "le")},
    "and": "aclnnLogicalAnd",
    "or": "aclnnLogicalOr",
    "pow": "aclnnPowTensorTensor",
    "where": "aclnnSWhere",
}


def call(name: str, operands: Sequence[View], result: View, **settings: Any) -> Kernel:
    return Kernel(name, operands=list(operands), results={0: result}, attrs=settings)


def copy(source: View, target: View) -> Kernel:
    return call("aclnnInplaceCopy", [source], target)


def view_of(load: Expr, shape: Shape) -> View:
    """With size 1 where it is broadcast, which the library does itself."""
    assert load.buffer and load.address
    sizes = zip(shape, load.address.strides, strict=True)
    return View(load.buffer, tuple(size if stride else 1 for size, stride in sizes), load.address)


def unfused(nest: Nest, constants: dict[ops.Blob, Buffer]) -> list[Kernel]:
    """Its numbers are added to `constants`."""
    axes, target = varying_axes(nest), view_of(nest.target, nest.shape)
    views: dict[Expr, View] = {}
    kernels = []
    for expr in walk(nest.value):
        shape = tuple(size if at in axes[expr] else 1 for at, size in enumerate(nest.shape))
        if expr.op == "load":
            views[expr] = view_of(expr, nest.shape)
        elif expr.op == "const":
            data = np.array(expr.value, NUMPY_TYPES[expr.dtype]).tobytes()
            blob = ops.constant(TensorType(expr.dtype, ()), data).attrs["blob"]
            buffer = constants.setdefault(blob, Buffer(expr.dtype))
            views[expr] = View(buffer, shape, Affine((0,) * len(shape)))
        else:
            last = expr is nest.value and shape == target.shape
            views[expr] = target if last else temporary(TensorType(expr.dtype, shape))
            kernels.append(_computing(expr, [views[arg] for arg in expr.args], views[expr], nest))
    return kernels if views[nest.value] is target else [*kernels, copy(views[nest.value], target)]


def _computing(expr: Expr, operands: list[View], result: View, nest: Nest) -> Kernel:
    if expr.op != "reduce":
        settings: dict[str, Any] = {"dtype": expr.dtype} if expr.op == "cast" else {}
        if expr.op in ("add", "sub"):
            settings["alpha"] = (1, DType.f32 if expr.dtype is DType.f32 else DType.i64)
        return call(CALLS[expr.op], operands, result, **settings)
    (source,), outer = operands, nest.outer
    rows = View(source.buffer, source.shape[:outer] + nest.shape[outer:], source.address)
    inner = tuple(range(outer, len(nest.shape)))
    if expr.value == "sum":
        return call("aclnnReduceSum", [rows], result, dims=inner, keepDims=True, dtype=expr.dtype)
    name = "aclnnAmax" if expr.value == "maximum" else "aclnnAmin"
    return call(name, [rows], result, dim=inner, keepDim=True)
