"""Reductions."""

import math
from collections.abc import Sequence
from typing import Any

import sympy

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType, limits
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import pointwise
from npu_codegen.ir.sizes import Size, product
from torch_npu_backend._frontend.ops.arithmetic import is_nan
from torch_npu_backend._frontend.ops.table import (
    Call,
    at_least_1d,
    axes_of,
    axis_of,
    lowers,
    on_cpu,
    promoted,
    require_floats,
    widened,
)

Dims = Sequence[int] | int | None


def count_of(x: Node, axes: Sequence[int]) -> Size:
    return product(x.shape[axis] for axis in axes)


def mean_over(x: Node, axes: Sequence[int]) -> Node:
    return ops.reduce(x, "sum", axes) / count_of(x, axes)


def squared_deviations(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """The mean, and the sum of squares around it, in two passes so that nothing cancels."""
    mean = mean_over(x, axes)
    centred = x - mean
    return mean, ops.reduce(centred * centred, "sum", axes)


def _all_axes(call: Call, x: Node, dims: Any) -> list[int]:
    """The axes named by the second argument, in overloads that have one for that."""
    named = call.op._schema.arguments[1:2]
    return axes_of(dims if named and named[0].name == "dim" else None, x)


@lowers("sum", "sum.dim_IntList", "prod", "prod.dim_int")
def total(call: Call, x: Node, dims: Any) -> Node:
    kind = "maximum" if (call.op._opname, call.dtype) == ("sum", DType.bool) else call.op._opname
    summed = ops.reduce(widened(ops.cast(x, call.dtype)), kind, _all_axes(call, x, dims))
    return ops.reshape(summed, call.shape)


@lowers("mean", "mean.dim")
def mean(call: Call, x: Node, dims: Any) -> Node:
    require_floats(call.type)
    x = widened(ops.cast(x, call.dtype))
    return ops.reshape(mean_over(x, _all_axes(call, x, dims)), call.shape)


def extreme_over(x: Node, axes: Sequence[int], name: str) -> Node:
    if count_of(x, axes) == 0:
        raise Unsupported("an empty tensor has no extreme")
    return ops.reduce(widened(x), "maximum" if "max" in name else "minimum", axes)


@lowers("amax", "amin", "max", "min")
def extreme(call: Call, x: Node, dims: Dims = None) -> Node:
    return ops.reshape(extreme_over(x, axes_of(dims, x), call.op._opname), call.shape)


@lowers("max.dim", "min.dim")
def extreme_and_index(call: Call, x: Node, dim: int) -> list[Node]:
    x = widened(at_least_1d(x))
    axis = axis_of(dim, x)
    best = extreme_over(x, [axis], call.op._opname)
    found = pointwise("eq", x, best) | is_nan(x) if x.dtype in FLOATS else pointwise("eq", x, best)
    return [ops.reshape(best, call.shape), ops.reshape(first_true(found, axis), call.shape)]


def first_true(found: Node, axis: int) -> Node:
    candidates = ops.where(found, ops.positions(found.shape, axis), found.shape[axis] - 1)
    return ops.reduce(candidates, "minimum", [axis])


@lowers("argmax", "argmin")
def index_of_extreme(call: Call, x: Node, dim: int | None) -> Node:
    if x.dtype is DType.bool:
        raise Unsupported("booleans have no arg-reduction")
    flat = ops.reshape(x, (x.numel,)) if dim is None else x
    return extreme_and_index(call, flat, dim or 0)[1]


@lowers("any", "any.dim", "any.dims", "all", "all.dim", "all.dims")
def any_or_all(call: Call, x: Node, dims: Dims = None) -> Node:
    axes = [] if dims == [] else axes_of(dims, x)
    kind = "maximum" if call.op._opname == "any" else "minimum"
    return ops.reshape(ops.reduce(ops.cast(x, DType.bool), kind, axes), call.shape)


@lowers("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def variance(call: Call, x: Node, dims: Dims, correction: Any) -> list[Node]:
    require_floats(x)
    axes = axes_of(dims, x)
    # Eager keeps its running moments in float64 too.
    mean, squares = squared_deviations(ops.cast(x, DType.f64), axes)
    freedom = count_of(x, axes) - (1 if correction is None else correction)
    if isinstance(freedom, sympy.Expr) and not freedom.is_integer:
        raise Unsupported("a fractional correction needs a fixed size")
    spread = squares / pointwise("maximum", ops.full((), freedom, DType.f64), 0)
    spread = pointwise("sqrt", spread) if call.op._opname.startswith("std") else spread
    return [ops.reshape(value, call.shape) for value in (spread, mean)[: len(call.results)]]


@lowers("dist")
def distance(call: Call, a: Node, b: Node, order: Any) -> Node:
    return vector_norm(call, promoted(a, call.dtype) - promoted(b, call.dtype), order, None)


@lowers("norm.Scalar", "norm.ScalarOpt_dtype")
def norm_of_all(call: Call, x: Node, order: Any) -> Node:
    return vector_norm(call, x, order, None)


@lowers("linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype")
def vector_norm(call: Call, x: Node, order: Any, dims: Dims) -> Node:
    require_floats(x)
    order = 2 if order is None else order
    if not isinstance(order, int | float):
        raise Unsupported("its order changes between calls")
    x, axes = pointwise("abs", widened(ops.cast(x, call.dtype))), axes_of(dims, x)
    if order in limits(DType.f64):
        norm = extreme_over(x, axes, "max" if order > 0 else "min")
    elif order in (0, 1):
        norm = ops.reduce(x if order else ops.cast(pointwise("ne", x, 0), x.dtype), "sum", axes)
    elif order == 2:
        norm = pointwise("sqrt", ops.reduce(x * x, "sum", axes))
    else:
        norm = pointwise("pow", ops.reduce(pointwise("pow", x, order), "sum", axes), 1 / order)
    return ops.reshape(norm, call.shape)


@on_cpu("logsumexp")
def log_sum_exp(call: Call, x: Node, dims: Dims) -> Node:
    require_floats(x)
    if not dims:
        raise Unsupported("it names no axis")
    x, axes = widened(x), axes_of(dims, x)
    largest = ops.reduce(x, "maximum", axes)
    shift = ops.where(pointwise("eq", pointwise("abs", largest), math.inf), 0, largest)
    total = ops.reduce(pointwise("exp", x - shift), "sum", axes)
    return ops.reshape(pointwise("log", total) + shift, call.shape)
