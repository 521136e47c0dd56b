"""Scalar expressions as C++ statements."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from npu_codegen.ir.dtypes import COMPLEX, FLOATS, HALVES, DType, Number, arithmetic_type, convert
from npu_codegen.ir.kernels import View
from npu_codegen.ir.loops import Affine, Buffer, Expr
from npu_codegen.ir.ops import CHECKS
from npu_codegen.ir.sizes import Size

Pointers = Mapping[Buffer, str]

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
BOUNDS = {"maximum": "at_least", "minimum": "at_most"}
BOOL_INFIX = INFIX | {"add": "|"}


def size_code(size: Size) -> str:
    if isinstance(size, int) or size.is_Integer:
        return str(size) if abs(size) < 2**15 else f"i64({size}ull)"
    if size.is_Symbol:
        return size.name
    if size.is_Pow:
        return "(" + " * ".join([size_code(size.base)] * int(size.exp)) + ")"
    return "(" + (" + " if size.is_Add else " * ").join(map(size_code, size.args)) + ")"


def size_list(sizes: Iterable[Size]) -> str:
    return "{" + ", ".join(map(size_code, sizes)) + "}"


def start_of(view: View, pointers: Pointers) -> str:
    return f"{pointers[view.buffer]} + {size_code(view.address.offset)}"


def literal(value: "Number | Size", dtype: DType) -> str:
    if dtype in COMPLEX:
        return f"{dtype}{{{literal(value, DType.f32 if dtype is DType.c64 else DType.f64)}, 0}}"
    if dtype in HALVES:
        return f"cast<{dtype}>({literal(value, arithmetic_type(dtype))})"
    if not isinstance(value, Number):
        size = size_code(value)
        return f"b8({size} != 0)" if dtype is DType.bool else f"cast<{dtype}>(i64({size}))"
    value = convert(value, dtype)
    if dtype not in FLOATS:
        return f"{dtype}({size_code(int(value))})"
    if math.isfinite(value):
        return f"{dtype}({value!r})"
    sign = "-" if math.copysign(1, value) < 0 else ""
    return f"{dtype}({sign}{'kNan' if math.isnan(value) else 'kInfinity'})"


def address_code(address: Affine, counters: Sequence[str]) -> str:
    terms = [
        counter if stride == 1 else f"{counter} * {size_code(stride)}"
        for counter, stride in zip(counters, address.strides, strict=True)
        if stride != 0
    ]
    if address.offset != 0 or not terms:
        terms.append(size_code(address.offset))
    return " + ".join(terms)


@dataclass
class Statements:
    """The body of one innermost loop, and what is hoisted before it.

    `known` gives the code of `reduce` and `tile` values, and whether each varies in the loop.
    """

    pointers: Pointers
    counters: Sequence[str]
    axis: int | None  # the one that the loop steps along
    known: dict[Expr, tuple[str, bool]]
    hoisted: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    names: dict[tuple[DType, str], str] = field(default_factory=dict)

    def value(self, expr: Expr) -> str:
        if expr not in self.known:
            code = self.code(expr)
            varies = any(self.known[arg][1] for arg in expr.args) or expr.op in CHECKS
            if expr.address and self.axis is not None:
                varies = varies or expr.address.strides[self.axis] != 0
            # A local variable of a half type would stop g++ from vectorising the loop.
            if expr.op != "const" and expr.dtype not in HALVES:
                if (expr.dtype, code) not in self.names:
                    name = self.names[expr.dtype, code] = f"v{len(self.names)}"
                    place = self.body if varies else self.hoisted
                    place.append(f"const {expr.dtype} {name} = {code};")
                code = self.names[expr.dtype, code]
            self.known[expr] = code, varies
        return self.known[expr][0]

    def store(self, target: Expr, value: Expr) -> None:
        code = self.value(value)
        self.body.append(f"{self.code(target)} = {code};")

    def code(self, expr: Expr) -> str:
        args = [self.value(arg) for arg in expr.args]
        if expr.op == "const":
            return literal(expr.value, expr.dtype)
        if expr.address:
            index = " + ".join([address_code(expr.address, self.counters), *args])
            return f"{self.pointers[expr.buffer]}[{index}]" if expr.buffer else index
        if expr.op == "where":
            return "({} ? {} : {})".format(*args)
        if expr.op == "cast":
            return f"{'is_true' if expr.dtype is DType.bool else f'cast<{expr.dtype}>'}({args[0]})"
        if expr.op in BOUNDS and is_plain_number(expr.args[1]):
            bound = f"bound{len(self.hoisted)}"
            self.hoisted.append(f"const f32 {bound} = hidden({args[1]});")
            return f"{BOUNDS[expr.op]}({args[0]}, {bound})"
        if expr.op in INFIX:
            symbol = (BOOL_INFIX if expr.dtype is DType.bool else INFIX)[expr.op]
            return f"{args[0]} {symbol} {args[1]}"
        return f"op_{expr.op}({', '.join([*args, 'fault'] if expr.op in CHECKS else args)})"


def is_plain_number(expr: Expr) -> bool:
    is_float = expr.op == "const" and expr.dtype is DType.f32 and isinstance(expr.value, float)
    return is_float and expr.value == expr.value
