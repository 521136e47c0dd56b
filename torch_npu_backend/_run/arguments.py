"""Checks a call against a package's signature. Programs trust their inputs, so all is checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_npu_backend._base.layout import Layout
from torch_npu_backend._run import structure
from torch_npu_backend._run.expressions import (
    Evaluator,
    Json,
    Values,
    decode,
    format_size,
    torch_constant,
)
from torch_npu_backend._run.weights import span


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: Evaluator
    strides: Evaluator

    @staticmethod
    def read(entry: Json) -> "TensorSpec":
        dtype = torch_constant("dtype", entry["dtype"])
        return TensorSpec(dtype, decode(entry["shape"]), decode(entry["strides"]))

    def layout(self, sizes: Values) -> Layout:
        return Layout(tuple(self.shape(sizes)), tuple(self.strides(sizes)), self.dtype)


class Signature:
    def __init__(self, data: Json) -> None:
        self._positional, self._arguments = data["positional"], data["arguments"]
        self._inputs, self._symbols = data["inputs"], data["symbols"]
        self._specs = [
            TensorSpec.read(e) if "dtype" in e else decode(e.get("size", e.get("constant")))
            for e in self._inputs
        ]
        self._conditions = []
        for condition in data["conditions"]:
            reads: set[str] = set()
            self._conditions.append((decode(condition, reads), reads, format_size(condition)))
        self.names = [*self._symbols, *(entry["name"] for entry in self._inputs)]

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        leaves = self._leaves(args, kwargs)
        for entry, spec, leaf in zip(self._inputs, self._specs, leaves, strict=True):
            _check_type(entry, spec, leaf)
        return leaves

    def sizes(self, leaves: Sequence[Any]) -> dict[str, int]:
        return {name: self._size(name, leaves) for name in self._symbols}

    def too_small(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Those of `sizes` that the trace with this signature doesn't hold for."""
        return {name: size for name, size in sizes.items() if size < self._symbols[name]["min"]}

    def has_size_one(self, sizes: Mapping[str, int]) -> bool:
        shapes = (
            zip(entry["shape"], spec.shape(sizes), strict=True)
            for entry, spec in zip(self._inputs, self._specs, strict=True)
            if isinstance(spec, TensorSpec)
        )
        dynamic = [size for shape in shapes for form, size in shape if isinstance(form, dict)]
        return any(size <= 1 for size in (*sizes.values(), *dynamic))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return " and ".join(
            f"{self._where(name)} is {sizes[name] * symbol['scale'] + symbol['offset']}"
            for name, symbol in self._symbols.items()
            if name in sizes
        )

    def bind(
        self, leaves: Sequence[Any], sizes: Mapping[str, int]
    ) -> tuple[dict[str, Any], list[tuple[torch.Tensor, torch.Tensor]]]:
        """The values of `names`, and each (argument, copy) where the model writes to the copy."""
        values: dict[str, Any] = dict(sizes)
        copies = []
        for entry, spec, leaf in zip(self._inputs, self._specs, leaves, strict=True):
            value = values[entry["name"]] = _checked(entry, spec, leaf, values)
            if entry.get("written"):
                self._require_apart(entry, leaves)
                copies += [] if value is leaf else [(leaf, value)]
        for holds, reads, text in self._conditions:
            if not holds(values):
                found = " and ".join(
                    f"{self._where(s)} is {values[s]} ({s})" for s in sorted(reads)
                )
                raise ValueError(f"the package needs {text}, but {found}")
        return values, copies

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given, names = dict(zip(self._positional, args, strict=False)), list(self._arguments)
        if len(args) > len(given):
            raise TypeError(f"the package takes the arguments {names}, but got {len(args)}")
        if twice := given.keys() & kwargs.keys():
            raise TypeError(f"argument {min(twice)!r} is given twice")
        given |= kwargs
        if unknown := [name for name in given if name not in self._arguments]:
            raise TypeError(f"unexpected argument {unknown[0]!r}: the package takes {names}")
        if missing := [name for name in names if name not in given]:
            raise TypeError(f"argument {missing[0]!r} is missing: the package takes {names}")
        trees = self._arguments.items()
        return [leaf for name, tree in trees for leaf in structure.flatten(tree, given[name], name)]

    def _size(self, name: str, leaves: Sequence[Any]) -> int:
        symbol = self._symbols[name]
        leaf, scale, offset = leaves[symbol["input"]], symbol["scale"], symbol["offset"]
        size = leaf if symbol["axis"] is None else leaf.shape[symbol["axis"]]
        value, remainder = divmod(size - offset, scale)
        low, high = symbol.get("smallest", symbol["min"]), symbol["max"]
        if remainder or value < low or (high is not None and value > high):
            upper = "up" if high is None else f"to {high * scale + offset}"
            steps = f" in steps of {scale}" if scale != 1 else ""
            raise ValueError(
                f"{self._where(name)} is {size}, but the package takes sizes from "
                f"{low * scale + offset} {upper}{steps}"
            )
        return value

    def _where(self, name: str) -> str:
        symbol = self._symbols[name]
        argument = f"argument {self._inputs[symbol['input']]['label']!r}"
        return argument if symbol["axis"] is None else f"axis {symbol['axis']} of {argument}"

    def _require_apart(self, written: Json, leaves: Sequence[Any]) -> None:
        """The model was traced with arguments that don't see each other's writes."""
        extents = {
            entry["label"]: (leaf.data_ptr(), leaf.data_ptr() + span(leaf) * leaf.itemsize)
            for entry, leaf in zip(self._inputs, leaves, strict=True)
            if "dtype" in entry
        }
        start, end = extents.pop(written["label"])
        for label, (low, high) in extents.items():
            if max(start, low) < min(end, high):
                raise ValueError(
                    f"the model writes to argument {written['label']!r}, "
                    f"which shares memory with {label!r}"
                )


def _check_type(entry: Json, spec: TensorSpec | Evaluator, leaf: Any) -> None:
    argument = f"argument {entry['label']!r}"
    if "size" in entry and type(leaf) is not int:
        raise TypeError(f"{argument} must be an int, not {type(leaf).__name__}")
    if not isinstance(spec, TensorSpec):
        return
    if not isinstance(leaf, torch.Tensor):
        raise TypeError(f"{argument} must be a tensor, not {type(leaf).__name__}")
    if leaf.dtype != spec.dtype:
        raise TypeError(f"{argument} must have the dtype {spec.dtype}, not {leaf.dtype}")
    wraps = type(leaf).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if not leaf.is_cpu or leaf.layout != torch.strided or leaf.is_nested or wraps:
        raise TypeError(f"{argument} must be a plain, dense tensor in the CPU's memory")
    if leaf.dim() != len(entry["shape"]):
        shape = ", ".join(map(format_size, entry["shape"]))
        raise ValueError(f"{argument} must have the shape [{shape}], not {list(leaf.shape)}")


def _checked(entry: Json, spec: TensorSpec | Evaluator, leaf: Any, sizes: Values) -> Any:
    argument = f"argument {entry['label']!r}"
    if isinstance(spec, TensorSpec):
        layout = spec.layout(sizes)
        if leaf.shape != layout.shape:
            raise ValueError(
                f"{argument} must have the shape {list(layout.shape)}, not {list(leaf.shape)}"
            )
        return layout.conform(leaf)
    wanted = spec(sizes)
    if isinstance(leaf, torch.Tensor) or (leaf != wanted and repr(leaf) != repr(wanted)):  # NaN
        raise ValueError(f"{argument} must be {wanted!r}, as it was at export, not {leaf!r}")
    return leaf
