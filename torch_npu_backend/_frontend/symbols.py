"""PyTorch's symbolic sizes: where their values come from, and their form in our Graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from npu_codegen.ir.graph import TensorType
from npu_codegen.ir.sizes import Shape, Size, canonical, size_symbol
from torch_npu_backend._base.values import SYMBOLIC
from torch_npu_backend._frontend.nodes import DTYPES, tensors_of, value_of

PYTHON_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
Symbols = Mapping[sympy.Symbol, int]  # a value for each


@dataclass(frozen=True)
class Source:
    """A graph input that is a symbol's value, or has it as a `size` or `stride`."""

    node: fx.Node
    method: str | None
    axis: int
    example: int

    def read(self, given: Any) -> Any:
        """The symbol's value, if the input is `given`."""
        return getattr(given, self.method)(self.axis) if self.method else given


def find_sources(graph: fx.Graph) -> dict[sympy.Symbol, Source]:
    sources: dict[sympy.Symbol, Source] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = value_of(node)
        found: list[tuple[Any, str | None, int]] = [(value, None, 0)]
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            found += [(size, "size", axis) for axis, size in enumerate(value.shape)]
            found += [(stride, "stride", axis) for axis, stride in enumerate(value.stride())]
        for size, method, axis in found:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.has_hint():
                sources.setdefault(size.node.expr, Source(node, method, axis, int(size.node.hint)))
    return sources


def examples_of(sources: Mapping[sympy.Symbol, Source]) -> Symbols:
    return {symbol: source.example for symbol, source in sources.items()}


def by_name(symbols: Symbols) -> dict[str, int]:
    """As a plan's expressions take them."""
    return {symbol.name: value for symbol, value in symbols.items()}


def symbols_of(node: fx.Node) -> set[sympy.Symbol]:
    value = value_of(node)
    if isinstance(value, SYMBOLIC):
        return set(value.node.expr.free_symbols)
    return {
        symbol
        for tensor in tensors_of(node)
        if tensor._has_symbolic_sizes_strides and tensor.layout == torch.strided
        for size in (*tensor.shape, *tensor.stride())
        if isinstance(size, torch.SymInt)
        for symbol in size.node.expr.free_symbols
    }


def evaluate(expr: sympy.Basic, values: Symbols) -> Any:
    return expr.xreplace({symbol: sympy.Integer(values[symbol]) for symbol in expr.free_symbols})


@dataclass
class Sizes:
    """Translates sizes for one Graph. The symbols in `fixed` become their values."""

    fixed: Symbols
    # PyTorch's expression for each of our symbols, which are numbered as they are met.
    symbols: dict[sympy.Expr, sympy.Symbol] = field(default_factory=dict)
    _translated: dict[sympy.Expr, Size] = field(default_factory=dict)

    def size(self, value: int | torch.SymInt) -> Size:
        if not isinstance(value, torch.SymInt):
            return value
        expr = value.node.expr
        if expr not in self._translated:
            known = {s: sympy.Integer(self.fixed[s]) for s in expr.free_symbols if s in self.fixed}
            self._translated[expr] = canonical(self._polynomial(expr.xreplace(known)))
        return self._translated[expr]

    def type(self, tensor: torch.Tensor) -> TensorType:
        return TensorType(DTYPES[tensor.dtype], tuple(map(self.size, tensor.shape)))

    def strides(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.size, tensor.stride()))

    def derive(self, expr: sympy.Expr) -> Size:
        """A size for any function of our sizes, such as their maximum."""
        theirs = expr.xreplace({ours: theirs for theirs, ours in self.symbols.items()})
        return canonical(self._polynomial(theirs))

    def _polynomial(self, expr: sympy.Expr) -> sympy.Expr:
        if expr.is_Integer:
            return expr
        if (expr.is_Add or expr.is_Mul) and all(arg.is_integer for arg in expr.args):
            return expr.func(*map(self._polynomial, expr.args))
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return self._polynomial(expr.base) ** expr.exp
        return self.symbols.setdefault(expr, size_symbol(len(self.symbols)))
