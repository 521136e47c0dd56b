"""What a plan computes between its programs, and the JSON that a package keeps of that.

Names are looked up in the tables here or under `torch.ops.aten`. No text is ever evaluated.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, Any

import torch

from npu_codegen.errors import Unsupported
from torch_npu_backend._base.errors import PackageError
from torch_npu_backend._base.quantized_ops import DEQUANTIZE, QUANTIZE
from torch_npu_backend._base.torch_private import OpOverload
from torch_npu_backend._base.values import copy_of_constant

Json = Any
Values = Mapping[str, Any]
# A `Ref`, a `Call`, or a container of expressions. Anything else stands for itself.
Expr = Annotated[Any, "expression"]


@dataclass(frozen=True)
class Ref:
    """An input, a symbol, a weight, or the result of an earlier step."""

    name: str


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Expr]
    kwargs: Mapping[str, Expr] = field(default_factory=dict)


_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"),
    *("lshift", "rshift", "and_", "or_", "xor", "not_", "eq", "ne", "lt", "le", "gt", "ge"),
    "getitem",
)
FLOAT_FUNCTIONS = ("sqrt", "log2", "sin", "cos", "tan", "tanh")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", *FLOAT_FUNCTIONS)},
    **{function.__name__: function for function in (min, max, int, float, bool, round, sum)},
    "complex": complex,
    "fraction": Fraction,
    "where": lambda condition, chosen, other: chosen if condition else other,
    **{str(op): op for op in (QUANTIZE, DEQUANTIZE)},
}
CONSTANTS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}

_NAMES: dict[Any, str] = {
    **{function: name for name, function in FUNCTIONS.items()},
    **{getattr(torch, f"_sym_{name}"): name for name in FLOAT_FUNCTIONS},
    **{getattr(torch, f"sym_{name}"): name for name in ("min", "max", "int", "float", "sum")},
    torch.sym_not: "not_",
    torch.sym_ite: "where",
    torch.scalar_tensor: "aten.scalar_tensor.default",
    copy_of_constant: "aten.clone.default",
}


def evaluate(size: Expr, values: Values) -> Any:
    """For sizes and conditions. A plan's steps become a function instead: see `runner.py`."""
    if isinstance(size, Ref):
        return values[size.name]
    if isinstance(size, Call):
        return size.function(*evaluate(size.args, values))
    return [evaluate(item, values) for item in size] if isinstance(size, list) else size


def symbols_in(size: Expr) -> set[str]:
    if isinstance(size, Call):
        return {name for operand in size.args for name in symbols_in(operand)}
    return {size.name} if isinstance(size, Ref) else set()


def format_size(size: Expr) -> str:
    if not isinstance(size, Call):
        return size.name if isinstance(size, Ref) else str(size).removeprefix("torch.")
    signs = {"add": "+", "mul": "*", "floordiv": "//", "mod": "%", "eq": "==", "ne": "!="}
    signs |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
    name, args = function_name(size.function), list(map(format_size, size.args))
    return f"({f' {signs[name]} '.join(args)})" if name in signs else f"{name}({', '.join(args)})"


def function_name(function: Any) -> str | None:
    """What a package calls `function`, if it can call it."""
    is_aten = isinstance(function, OpOverload) and function.namespace == "aten"
    return str(function) if is_aten else _NAMES.get(function)


def encode(expr: Expr) -> Json:
    """Raises `Unsupported` for what a package can't hold."""
    if expr is None or type(expr) in (bool, int, str):
        return expr
    if isinstance(expr, Ref):
        return {"value": expr.name}
    if isinstance(expr, Call):
        if not (name := function_name(expr.function)):
            raise Unsupported(f"a package can't compute {expr.function}")
        kwargs = {key: encode(item) for key, item in expr.kwargs.items()}
        return {"call": name, "args": encode(expr.args)} | ({"kwargs": kwargs} if kwargs else {})
    if isinstance(expr, float):
        return float(expr) if math.isfinite(expr) else encode(Call(float, [str(float(expr))]))
    if isinstance(expr, complex):
        return encode(Call(complex, [expr.real, expr.imag]))
    if isinstance(expr, list | tuple):
        return list(map(encode, expr))
    for tag, kind in {**CONSTANTS, "device": torch.device}.items():
        if isinstance(expr, kind):
            return {tag: str(expr).removeprefix("torch.")}
    raise Unsupported(f"a package can't hold a value of type {type(expr).__name__}")


def decode(data: Json) -> Expr:
    if not isinstance(data, dict):
        return list(map(decode, data)) if isinstance(data, list) else data
    if "value" in data:
        return Ref(data["value"])
    if "call" in data:
        kwargs = {key: decode(item) for key, item in data.get("kwargs", {}).items()}
        return Call(_function(data["call"]), decode(data["args"]), kwargs)
    ((tag, name),) = data.items()
    return torch.device(name) if tag == "device" else torch_constant(tag, name)


def torch_constant(tag: str, name: str) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, CONSTANTS[tag]):
        raise PackageError(f"it names the {tag} {name!r}, which PyTorch doesn't have")
    return constant


def _function(name: str) -> Callable[..., Any]:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    namespace, _, rest = name.partition(".")
    packet, _, overload = rest.partition(".")
    op = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    if namespace != "aten" or not isinstance(op, OpOverload):
        raise PackageError(f"it calls {name!r}, which is no ATen op in PyTorch {torch.__version__}")
    return op
