"""What a package computes between its programs, as JSON, and the functions that it stands for.

Names are looked up in the tables here or under `torch.ops.aten`. No text is ever evaluated.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import OpOverload

from npu_codegen.errors import Unsupported
from torch_npu_backend._base.errors import PackageError
from torch_npu_backend._base.quantized_ops import DEQUANTIZE, QUANTIZE
from torch_npu_backend._base.values import SYMBOLIC, copy_of_constant

Json = Any
Values = Mapping[str, Any]
Evaluator = Callable[[Values], Any]

_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"),
    *("lshift", "rshift", "and_", "or_", "xor", "not_", "eq", "ne", "lt", "le", "gt", "ge"),
    "getitem",
)
_MATH = ("floor", "ceil", "trunc", "sqrt", "log2", "sin", "cos", "tan", "tanh")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(math, name) for name in _MATH},
    **{function.__name__: function for function in (min, max, int, float, bool, round, sum)},
    "complex": complex,
    "where": lambda condition, chosen, other: chosen if condition else other,
    **{str(op): op for op in (QUANTIZE, DEQUANTIZE)},
}
CONSTANTS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}

_TARGETS: dict[Any, str] = {
    **{function: name for name, function in FUNCTIONS.items()},
    **{getattr(torch, f"_sym_{name}"): name for name in _MATH[3:]},
    **{getattr(torch, f"sym_{name}"): name for name in ("min", "max", "int", "float", "sum")},
    torch.sym_not: "not_",
    torch.sym_ite: "where",
    copy_of_constant: "aten.clone.default",
}
# By the name of the class, in sympy or among PyTorch's additions to it.
_SYMPY = {
    **{"Add": "add", "Mul": "mul", "Min": "min", "Max": "max", "Abs": "abs"},
    **{"And": "and_", "Or": "or_", "Not": "not_", "Equality": "eq", "Unequality": "ne"},
    **{"StrictLessThan": "lt", "LessThan": "le", "StrictGreaterThan": "gt", "GreaterThan": "ge"},
    **{"ToFloat": "float", "RoundToInt": "round", "Identity": "pos", "Where": "where"},
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "pow"),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv"),
    **dict.fromkeys(("floor", "FloorToInt"), "floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "ceil"),
    "TruncToInt": "trunc",
    **{f"OpaqueUnaryFn_{name}": name for name in _MATH[3:]},
}


def call(name: str, *args: Json, **kwargs: Json) -> Json:
    return {"call": name, "args": list(args)} | ({"kwargs": kwargs} if kwargs else {})


def function_name(target: Any) -> str | None:
    """What a package calls the target of an fx node, if it can call it."""
    if isinstance(target, OpOverload):
        return str(target) if target.namespace == "aten" else _TARGETS.get(target)
    return _TARGETS.get(target)


def encode(value: Any, node: Callable[[fx.Node], Json] | None = None) -> Json:
    """`node` encodes the fx nodes among `value`. Raises `Unsupported` for what has no form."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else call("float", str(float(value)))
    if isinstance(value, complex):
        return call("complex", encode(value.real), encode(value.imag))
    if isinstance(value, list | tuple):
        return [encode(item, node) for item in value]
    if isinstance(value, fx.Node) and node:
        return node(value)
    if isinstance(value, SYMBOLIC):
        return _encode_size(value.node.expr)
    if isinstance(value, sympy.Basic):
        return _encode_size(value)
    if isinstance(value, torch.device):
        return {"device": str(value)}
    for tag, kind in CONSTANTS.items():
        if isinstance(value, kind):
            return {tag: str(value).removeprefix("torch.")}
    raise Unsupported(f"a package can't hold a value of type {type(value).__name__}")


def _encode_size(expr: sympy.Basic) -> Json:
    if expr.is_Symbol:
        return {"value": expr.name}
    if expr in (sympy.true, sympy.false):
        return bool(expr)
    if expr.is_Number:
        return int(expr) if expr.is_Integer else encode(float(expr))
    name, args = _SYMPY.get(type(expr).__name__), list(map(_encode_size, expr.args))
    if name is None:
        raise Unsupported(f"a package can't compute the size {expr}")
    if len(args) <= 2 or name == "where":
        return call(name, *args)
    return functools.reduce(functools.partial(call, name), args)


def decode(data: Json, reads: set[str] | None = None) -> Evaluator:
    """A function of the named values. The names that it reads are added to `reads`."""
    reads = set() if reads is None else reads
    if isinstance(data, list):
        if not any(isinstance(item, list | dict) for item in data):
            return lambda _: data
        items = [decode(item, reads) for item in data]
        return lambda values: [item(values) for item in items]
    if not isinstance(data, dict):
        return lambda _: data
    if "value" in data:
        reads.add(data["value"])
        return operator.itemgetter(data["value"])
    if "call" in data:
        function, args = _function(data["call"]), decode(data["args"], reads)
        kwargs = {key: decode(item, reads) for key, item in data.get("kwargs", {}).items()}
        return lambda values: function(*args(values), **{k: f(values) for k, f in kwargs.items()})
    ((tag, name),) = data.items()
    constant = torch.device(name) if tag == "device" else torch_constant(tag, name)
    return lambda _: constant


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


def format_size(data: Json) -> str:
    if not isinstance(data, dict):
        return str(data)
    if "value" in data:
        return data["value"]
    if "call" not in data:
        return str(*data.values())
    signs = {"add": "+", "mul": "*", "floordiv": "//", "mod": "%", "eq": "==", "ne": "!="}
    signs |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
    name, args = data["call"], list(map(format_size, data["args"]))
    return f"({f' {signs[name]} '.join(args)})" if name in signs else f"{name}({', '.join(args)})"
