"""PyTorch's symbolic sizes as a plan's expressions, which are computed without sympy."""

import functools
from collections.abc import Iterable, Set
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_npu_backend._base.layout import Layout
from torch_npu_backend._base.values import SYMBOLIC
from torch_npu_backend._frontend.symbols import Symbols, by_name, evaluate
from torch_npu_backend._run.expressions import FLOAT_FUNCTIONS, FUNCTIONS, Call, Expr, Ref
from torch_npu_backend._run.plan import TensorSpec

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
    **{f"OpaqueUnaryFn_{name}": name for name in FLOAT_FUNCTIONS},
}


def expression_of(value: Any) -> Expr:
    """A symbolic number as an expression. Any other value is one already."""
    expr = value.node.expr if isinstance(value, SYMBOLIC) else value
    if not isinstance(expr, sympy.Basic):
        return expr
    if expr.is_Symbol:
        return Ref(expr.name)
    if expr.is_Rational and not expr.is_Integer:
        return Call(FUNCTIONS["fraction"], [int(expr.p), int(expr.q)])
    if expr.is_Number or expr in (sympy.true, sympy.false):
        return _number(expr)
    if not (name := _SYMPY.get(type(expr).__name__)):  # it can be run, but not stored
        symbols = list(expr.free_symbols)
        return Call(functools.partial(_by_sympy, expr, symbols), list(map(expression_of, symbols)))
    function, args = FUNCTIONS[name], list(map(expression_of, expr.args))
    if len(args) <= 2 or name == "where":
        return Call(function, args)
    return functools.reduce(lambda left, right: Call(function, [left, right]), args)


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    shape, strides = map(expression_of, tensor.shape), map(expression_of, tensor.stride())
    return TensorSpec(tensor.dtype, list(shape), list(strides))


def layout_at(tensor: torch.Tensor, symbols: Symbols) -> Layout:
    """Of a traced tensor, in a call that has these sizes."""
    return spec_of(tensor).layout(by_name(symbols))


def _by_sympy(expr: sympy.Basic, symbols: list[sympy.Symbol], *values: int) -> Any:
    return _number(evaluate(expr, dict(zip(symbols, values, strict=True))))


def _number(expr: sympy.Basic) -> Any:
    if expr in (sympy.true, sympy.false):
        return bool(expr)
    return int(expr) if expr.is_Integer else float(expr)


def conditions_on(
    symbols: Set[sympy.Symbol], environment: ShapeEnv, more: Iterable[sympy.Basic] = ()
) -> list[Expr]:
    """What tracing assumed of `symbols`, beyond their ranges."""
    guards = dict.fromkeys([*(environment.replace(g.expr) for g in environment.guards), *more])
    return [expression_of(g) for g in guards if g.free_symbols and g.free_symbols <= symbols]
