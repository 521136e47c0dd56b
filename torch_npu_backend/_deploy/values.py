"""A plan's types and size expressions as C++."""

from collections.abc import Iterable, Mapping

import torch

from npu_codegen.errors import Unsupported
from npu_codegen.formats.cpp import braces, float_literal, integer_literal
from torch_npu_backend._devices.driver import TYPE_CODES
from torch_npu_backend._run.arguments import Signature
from torch_npu_backend._run.expressions import FLOAT_FUNCTIONS, Call, Expr, Ref, function_name

MAX_RANK = 12  # as in native/npu.h
# Those of native/number.h.
FUNCTIONS = {
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs", "min", "max"),
    *("floor", "ceil", "trunc", "round", "int", "float", "bool", "fraction", *FLOAT_FUNCTIONS),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "not_"),
}
NUMBER_TYPES = {"int": torch.int64, "float": torch.float64, "bool": torch.bool}

Names = Mapping[str, str]  # the C++ for each of a plan's numbers


def type_code(dtype: torch.dtype) -> str:
    if dtype not in TYPE_CODES:
        raise Unsupported(f"the C interface has no {dtype}")
    return braces(f"NPU_{TYPE_CODES[dtype].name}", 8 * dtype.itemsize, 1)


def number_code(expr: Expr, names: Names) -> str:
    """A `Number`, or an integer."""
    if isinstance(expr, Ref) and expr.name in names:
        return names[expr.name]
    if isinstance(expr, int):
        return integer_literal(expr)
    if isinstance(expr, float):
        return f"Number::of_float({float_literal(expr)})"
    name = function_name(expr.function) if isinstance(expr, Call) else None
    if name == "float" and isinstance(expr.args[0], str):  # JSON has no infinity
        return number_code(float(expr.args[0]), names)
    if name == "where":
        condition, chosen, other = (f"Number({number_code(x, names)})" for x in expr.args)
        return f"({condition}.is_true() ? {chosen} : {other})"
    if name is None or name not in FUNCTIONS:
        raise Unsupported(f"only PyTorch can compute {name or 'one of its numbers'}")
    return f"{name.rstrip('_')}_({', '.join(number_code(x, names) for x in expr.args)})"


def integer_code(expr: Expr, names: Names) -> str:
    code = number_code(expr, names)
    is_plain = isinstance(expr, int) or code.startswith("run.symbol(")
    return code if is_plain else f"Number({code}).to_int()"


def sizes_code(sizes: Iterable[Expr], names: Names) -> str:
    codes = [integer_code(size, names) for size in sizes]
    require_rank(len(codes))
    return braces(*codes)


def require_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise Unsupported(f"a tensor has {rank} axes, and a deployed model's may have {MAX_RANK}")


def number_type(expr: Expr) -> torch.dtype:
    """Of a constant, or of a `Size` step, which ends in a cast."""
    name = function_name(expr.function) if isinstance(expr, Call) else type(expr).__name__
    return NUMBER_TYPES[name if name in NUMBER_TYPES else "int"]


def place_of(signature: Signature, name: str) -> str:
    """Where a symbol is read."""
    symbol = signature.symbols[name]
    given = f"input '{signature.inputs[symbol.input].label}'"
    return given if symbol.axis is None else f"axis {symbol.axis} of {given}"


def meaning_of(signature: Signature, name: str) -> str:
    symbol, place = signature.symbols[name], place_of(signature, name)
    is_plain = (symbol.scale, symbol.offset) == (1, 0)
    return place if is_plain else f"({place} - {symbol.offset}) / {symbol.scale}"
