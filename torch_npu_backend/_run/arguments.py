"""Checks a call against a package's signature. Programs trust their inputs, so all is checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_npu_backend._base.memory import may_overlap
from torch_npu_backend._run import structure
from torch_npu_backend._run.expressions import Expr, Json, Values, evaluate, format_size, symbols_in
from torch_npu_backend._run.plan import TensorSpec


@dataclass(frozen=True)
class Input:
    """A leaf of the arguments."""

    name: str  # in the plans
    label: str  # as the caller would write it
    tensor: TensorSpec | None
    written: bool = False
    value: Expr = None  # what it must equal, if it is no tensor
    is_size: bool = False  # whether that is a dynamic int


@dataclass(frozen=True)
class Symbol:
    """A dynamic size. An input, or one of its axes, is `scale * symbol + offset`."""

    input: int
    axis: int | None
    scale: int
    offset: int
    smallest: int  # the values from here to `min` are for the method's variants
    min: int
    max: int | None


@dataclass(frozen=True)
class Signature:
    positional: list[str]  # the order of the arguments
    arguments: dict[str, Json]  # each one's containers, as `structure.describe` gives them
    inputs: list[Input]
    symbols: dict[str, Symbol]
    conditions: list[Expr]  # what tracing assumed of the symbols, beyond their ranges
    result: Json

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        leaves = self._leaves(args, kwargs)
        for entry, leaf in zip(self.inputs, leaves, strict=True):
            _check_type(entry, leaf)
        return leaves

    def sizes(self, leaves: Sequence[Any]) -> dict[str, int]:
        return {name: self._size(name, leaves) for name in self.symbols}

    def too_small(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Those of `sizes` that the trace with this signature doesn't hold for."""
        return {name: size for name, size in sizes.items() if size < self.symbols[name].min}

    def describe(self, sizes: Mapping[str, int]) -> str:
        return " and ".join(
            f"{self._where(name)} is {sizes[name] * symbol.scale + symbol.offset}"
            for name, symbol in self.symbols.items()
            if name in sizes
        )

    def bind(
        self, leaves: Sequence[Any], sizes: Mapping[str, int]
    ) -> tuple[dict[str, Any], list[tuple[torch.Tensor, torch.Tensor]]]:
        """The inputs and symbols by name, and each (argument, copy) whose copy is written to."""
        values: dict[str, Any] = dict(sizes)
        copies = []
        for entry, leaf in zip(self.inputs, leaves, strict=True):
            value = values[entry.name] = _checked(entry, leaf, values)
            if entry.written:
                self._require_apart(entry, leaf, leaves)
                copies += [] if value is leaf else [(leaf, value)]
        for condition in self.conditions:
            if not evaluate(condition, values):
                names = sorted(symbols_in(condition))
                found = " and ".join(f"{self._where(s)} is {values[s]} ({s})" for s in names)
                raise ValueError(f"the package needs {format_size(condition)}, but {found}")
        return values, copies

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given, names = dict(zip(self.positional, args, strict=False)), list(self.arguments)
        if len(args) > len(given):
            raise TypeError(f"the package takes the arguments {names}, but got {len(args)}")
        if twice := given.keys() & kwargs.keys():
            raise TypeError(f"argument {min(twice)!r} is given twice")
        given |= kwargs
        if unknown := [name for name in given if name not in self.arguments]:
            raise TypeError(f"unexpected argument {unknown[0]!r}: the package takes {names}")
        if missing := [name for name in names if name not in given]:
            raise TypeError(f"argument {missing[0]!r} is missing: the package takes {names}")
        trees = self.arguments.items()
        return [leaf for name, tree in trees for leaf in structure.flatten(tree, given[name], name)]

    def _size(self, name: str, leaves: Sequence[Any]) -> int:
        symbol = self.symbols[name]
        leaf, scale, offset = leaves[symbol.input], symbol.scale, symbol.offset
        size = leaf if symbol.axis is None else leaf.shape[symbol.axis]
        value, remainder = divmod(size - offset, scale)
        low, high = symbol.smallest, symbol.max
        if remainder or value < low or (high is not None and value > high):
            upper = "up" if high is None else f"to {high * scale + offset}"
            steps = f" in steps of {scale}" if scale != 1 else ""
            raise ValueError(
                f"{self._where(name)} is {size}, but the package takes sizes from "
                f"{low * scale + offset} {upper}{steps}"
            )
        return value

    def _where(self, name: str) -> str:
        symbol = self.symbols[name]
        argument = f"argument {self.inputs[symbol.input].label!r}"
        return argument if symbol.axis is None else f"axis {symbol.axis} of {argument}"

    def _require_apart(self, written: Input, tensor: torch.Tensor, leaves: Sequence[Any]) -> None:
        """The model was traced with arguments that don't see each other's writes."""
        for entry, leaf in zip(self.inputs, leaves, strict=True):
            if entry.tensor and entry is not written and may_overlap(tensor, leaf):
                raise ValueError(
                    f"the model writes to argument {written.label!r}, "
                    f"which shares memory with {entry.label!r}"
                )


def _check_type(entry: Input, leaf: Any) -> None:
    argument = f"argument {entry.label!r}"
    if entry.is_size and type(leaf) is not int:
        raise TypeError(f"{argument} must be an int, not {type(leaf).__name__}")
    if not (spec := entry.tensor):
        return
    if not isinstance(leaf, torch.Tensor):
        raise TypeError(f"{argument} must be a tensor, not {type(leaf).__name__}")
    if leaf.dtype != spec.dtype:
        raise TypeError(f"{argument} must have the dtype {spec.dtype}, not {leaf.dtype}")
    wraps = type(leaf).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if not leaf.is_cpu or leaf.layout != torch.strided or leaf.is_nested or wraps:
        raise TypeError(f"{argument} must be a plain, dense tensor in the CPU's memory")
    if leaf.dim() != len(spec.shape):
        shape = ", ".join(map(format_size, spec.shape))
        raise ValueError(f"{argument} must have the shape [{shape}], not {list(leaf.shape)}")


def _checked(entry: Input, leaf: Any, sizes: Values) -> Any:
    argument = f"argument {entry.label!r}"
    if entry.tensor:
        layout = entry.tensor.layout(sizes)
        if leaf.shape != layout.shape:
            raise ValueError(
                f"{argument} must have the shape {list(layout.shape)}, not {list(leaf.shape)}"
            )
        return layout.conform(leaf)
    wanted = evaluate(entry.value, sizes)
    if isinstance(leaf, torch.Tensor) or (leaf != wanted and repr(leaf) != repr(wanted)):  # NaN
        raise ValueError(f"{argument} must be {wanted!r}, as it was at export, not {leaf!r}")
    return leaf
