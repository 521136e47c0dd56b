"""Pointwise arithmetic, comparisons and logic."""

import math
from collections.abc import Callable
from typing import Any

import torch

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType, arithmetic_type
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import pointwise, where
from npu_codegen.passes.simplify import number_in
from torch_npu_backend._frontend.nodes import DTYPES, TORCH_DTYPES
from torch_npu_backend._frontend.ops.numbers import fitting
from torch_npu_backend._frontend.ops.table import (
    Call,
    elementwise,
    lowers,
    primitive,
    promoted,
    widened,
)

ROUNDINGS = {"floor", "ceil", "trunc", "round"}

for name in ops.FLOAT_FUNCTIONS - ROUNDINGS - {"gelu", "gelu_tanh", "copysign"}:
    primitive(name, name)
for name in ("neg", "abs", "maximum", "minimum"):
    primitive(name, name)
for name in ("mul", "div", "copysign"):
    primitive(name, f"{name}.Tensor", f"{name}.Scalar")
primitive("div", "true_divide.Tensor")  # a quotient of Python floats that change
for name in ("and", "or", "xor"):
    primitive(name, *(f"bitwise_{name}.{kind}" for kind in ("Tensor", "Scalar", "Scalar_Tensor")))
for name, short in (("left", "l"), ("right", "r")):
    primitive(f"shift_{name}", f"__{short}shift__.Tensor", f"__{short}shift__.Scalar")
    primitive(
        f"shift_{name}",
        *(f"bitwise_{name}_shift.{k}" for k in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")),
    )
primitive("maximum", "clamp_min", "clamp_min.Tensor", rounds=True)
primitive("minimum", "clamp_max", "clamp_max.Tensor", rounds=True)


@lowers(*ROUNDINGS)
def rounding(call: Call, x: Node) -> Node:
    return pointwise(call.op._opname, widened(x)) if x.dtype in FLOATS else x


def scaled(x: Node, factor: Node) -> Node:
    return x if number_in(factor) == 1 else x * factor


@elementwise("add.Tensor", "add.Scalar", bools=True, rounds=True)
def add(a: Node, b: Node, alpha: Node) -> Node:
    return a + scaled(b, alpha)


@elementwise("sub.Tensor", "sub.Scalar", subtracts=True, rounds=True)
def sub(a: Node, b: Node, alpha: Node) -> Node:
    return a - scaled(b, alpha)


@elementwise("rsub.Tensor", "rsub.Scalar", subtracts=True, rounds=True)
def rsub(a: Node, b: Node, alpha: Node) -> Node:
    return b - scaled(a, alpha)


@elementwise("addcmul")
def addcmul(x: Node, a: Node, b: Node, value: Node) -> Node:
    return x + scaled(a, value) * b


@elementwise("addcdiv", floats=True)
def addcdiv(x: Node, a: Node, b: Node, value: Node) -> Node:
    return x + scaled(a, value) / b


@elementwise("lerp.Scalar", "lerp.Tensor", floats=True)
def lerp(start: Node, end: Node, weight: Node) -> Node:
    # From the nearer end, so that both ends are exact.
    gap = end - start
    return where(pointwise("abs", weight) < 0.5, start + weight * gap, end - (1 - weight) * gap)


@elementwise("reciprocal")
def reciprocal(x: Node) -> Node:
    return 1 / x


@elementwise("rsqrt")
def rsqrt(x: Node) -> Node:
    return 1 / pointwise("sqrt", x)


@elementwise("frac", floats=True)
def frac(x: Node) -> Node:
    return x - pointwise("trunc", x)


@elementwise("sign", "sgn", bools=True)
def sign(x: Node) -> Node:
    return x if x.dtype is DType.bool else ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


# Eager special-cases these exponents too, which shows at -0.0 and -inf.
POWERS: dict[Any, Callable[[Node], Node]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: pointwise("sqrt", x),
    -0.5: rsqrt,
    -1: reciprocal,
    -2: lambda x: 1 / (x * x),
}


@lowers("pow.Tensor_Scalar", runtime_scalars=True)
def power_by_number(call: Call, x: Node, exponent: Any) -> Node:
    if call.dtype not in FLOATS and not (isinstance(exponent, int) and exponent >= 0):
        raise Unsupported("an integer's exponent may be negative")
    x = promoted(x, call.dtype)
    if exponent in POWERS:
        return POWERS[exponent](x)
    if call.dtype not in (DType.f32, DType.f64):
        exponent = fitting(exponent, call.dtype)
    return pointwise("pow", x, promoted(exponent, call.dtype))


@lowers("pow.Tensor_Tensor", "pow.Scalar", runtime_scalars=True)
def power(call: Call, base: Any, exponent: Node) -> Node:
    if common_dtype(base, exponent) is DType.bool:
        raise Unsupported("it doesn't take booleans")
    return pointwise("pow", promoted(base, call.dtype), promoted(exponent, call.dtype))


def divisor(x: Node) -> Node:
    return x if x.dtype in FLOATS else ops.check_divisor(x)


@elementwise("fmod.Tensor", "fmod.Scalar", rounds=True)
def fmod(a: Node, b: Node) -> Node:
    return pointwise("fmod", a, divisor(b))


def _rounds_up(rest: Node, b: Node) -> Node:
    """Whether the truncated quotient that left `rest` is above the floored one."""
    return pointwise("ne", rest, 0) & ((rest < 0) ^ (b < 0))


@elementwise("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor", rounds=True)
def remainder(a: Node, b: Node) -> Node:
    rest = fmod(a, b)
    return where(_rounds_up(rest, b), rest + b, rest)


@elementwise("floor_divide", "floor_divide.Scalar")
def floor_divide(a: Node, b: Node) -> Node:
    rest = fmod(a, b)
    correction = ops.cast(_rounds_up(rest, b), a.dtype)
    if a.dtype not in FLOATS:
        return a / divisor(b) - correction
    # Python's method: floor(a / b) can be one too high after the division has rounded.
    quotient = (a - rest) / b - correction
    floor = pointwise("floor", quotient)
    floor = where(quotient - floor > 0.5, floor + 1, floor)
    floor = where(pointwise("eq", quotient, 0), pointwise("copysign", 0.0, a / b), floor)
    return where(pointwise("eq", b, 0), a / b, floor)


@elementwise("div.Tensor_mode", "div.Scalar_mode")
def divide(a: Node, b: Node, mode: str | None) -> Node:
    if mode == "floor":
        return floor_divide(a, b)
    quotient = a / divisor(b)
    return pointwise("trunc", quotient) if mode and a.dtype in FLOATS else quotient


@elementwise("clamp", "clamp.Tensor", rounds=True)
def clamp(x: Node, low: Any, high: Any) -> Node:
    x = x if low is None else pointwise("maximum", x, low)
    return x if high is None else pointwise("minimum", x, high)


def is_nan(x: Node) -> Node:
    return pointwise("ne", x, x)


@elementwise("xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other")
def xlogy(x: Node, y: Node) -> Node:
    return where(pointwise("eq", x, 0) & pointwise("eq", y, y), 0, x * pointwise("log", y))


@lowers("nan_to_num")
def nan_to_num(call: Call, x: Node, nan: Any, above: Any, below: Any) -> Node:
    if x.dtype not in FLOATS:
        return x
    largest, x = torch.finfo(TORCH_DTYPES[x.dtype]).max, widened(x)
    finite = where(pointwise("eq", x, math.inf), largest if above is None else above, x)
    finite = where(pointwise("eq", x, -math.inf), -largest if below is None else below, finite)
    return where(is_nan(x), nan or 0.0, finite)


@lowers("isnan")
def isnan(call: Call, x: Node) -> Node:
    return is_nan(widened(x))


@lowers("isinf", "isposinf", "isneginf")
def isinf(call: Call, x: Node) -> Node:
    if x.dtype not in FLOATS:
        return ops.full(x.shape, False, DType.bool)
    x = pointwise("abs", widened(x)) if call.op._opname == "isinf" else widened(x)
    return pointwise("eq", x, -math.inf if call.op._opname == "isneginf" else math.inf)


def common_dtype(*operands: Any) -> DType:
    """Eager's promotion, which ranks tensors above 0-d tensors, and those above numbers."""

    def stand_in(x: Any) -> Any:
        if isinstance(x, Node):
            return torch.empty((0,) * min(1, x.rank), dtype=TORCH_DTYPES[x.dtype], device="cpu")
        return x if isinstance(x, int | float | complex) else 0

    dtype = torch.result_type(*map(stand_in, operands))
    if dtype not in DTYPES:
        raise Unsupported(f"{dtype} is not supported")
    return DTYPES[dtype]


def as_dtype(value: Any, dtype: DType) -> Node:
    """`value` rounded to `dtype`, even if that is a half."""
    return ops.cast(value if isinstance(value, Node) else promoted(value, dtype), dtype)


@lowers(*(f"{name}.{kind}" for name in ops.COMPARISONS for kind in ("Tensor", "Scalar")))
def compare(call: Call, a: Node, b: Any) -> Node:
    dtype = common_dtype(a, b)
    operands = (ops.cast(as_dtype(x, dtype), arithmetic_type(dtype)) for x in (a, b))
    return pointwise(call.op._opname, *operands)


@lowers("logical_and", "logical_or", "logical_xor")
def logical(call: Call, a: Node, b: Node) -> Node:
    op = call.op._opname.removeprefix("logical_")
    return pointwise(op, ops.cast(a, DType.bool), ops.cast(b, DType.bool))


@lowers("logical_not")
def logical_not(call: Call, x: Node) -> Node:
    return ops.cast(x, DType.bool) ^ True


@elementwise("bitwise_not", bools=True)
def bitwise_not(x: Node) -> Node:
    return x ^ -1


@lowers("where.self")
def select(call: Call, condition: Node, chosen: Any, otherwise: Any) -> Node:
    if condition.dtype is not DType.bool:
        raise Unsupported("the condition is not boolean")
    return where(condition, as_dtype(chosen, call.dtype), as_dtype(otherwise, call.dtype))


@lowers("masked_fill.Scalar", "masked_fill.Tensor", runtime_scalars=True)
def masked_fill(call: Call, x: Node, mask: Node, value: Any) -> Node:
    return select(call, mask, fitting(value, call.dtype), x)
