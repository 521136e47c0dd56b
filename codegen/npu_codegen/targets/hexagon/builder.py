"""ONNX values as Qualcomm's compiler takes them: float16 or int32, with one to five axes.

Reshapes and constants are written only when they are read.
"""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npu_codegen.formats.onnx import INLINE_BYTES, Writer

Dims = tuple[int, ...]
Narrow = Callable[[np.ndarray], np.ndarray]  # from float32 to float16

MAX_RANK = 5
LOWEST_HALF = float(np.finfo(np.float16).min)


def storable(shape: Dims) -> Dims:
    return shape if 1 <= len(shape) <= MAX_RANK else (math.prod(shape),)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that ONNX holds under a name with the shape `stored`, or an array to be written."""

    source: str | np.ndarray
    stored: Dims
    shape: Dims

    def reshape(self, shape: Sequence[int]) -> "Value":
        return replace(self, shape=tuple(shape))


def constant(array: Any, dtype: Any) -> Value:
    """Floats are narrowed when they are written, so that no second copy of a model is held."""
    array = np.asarray(array)
    if not (dtype == np.float16 and array.dtype == np.float32):
        array = array.astype(dtype, copy=False)
    return Value(array, array.shape, array.shape)


def integers(values: Sequence[int]) -> Value:
    return constant(values, np.int64)


class Builder:
    guarded = False  # whether operators take their plainest form, whatever that costs

    def __init__(self, writer: Writer, narrow: Narrow, tiled: bool = False) -> None:
        self.tiled = tiled  # whether matrices are taken as images: see `tiles`
        self._writer, self._narrow = writer, narrow
        self._names: dict[Hashable, str] = {}  # of constants
        self._written: list[np.ndarray] = []  # kept, so that their addresses stay theirs

    def add(self, op: str, inputs: Sequence[Value], shape: Sequence[int], **attrs: Any) -> Value:
        name = self._node(op, [self.name(value) for value in inputs], attrs)
        return Value(name, storable(tuple(shape)), tuple(shape))

    def second_result(self, op: str, inputs: Sequence[Value], shape: Dims, **attrs: Any) -> Value:
        name = self._writer.second_result(op, [self.name(value) for value in inputs], attrs)
        return Value(name, storable(shape), shape)

    def exact(self, array: np.ndarray) -> Value:
        """A constant that is written as it is, such as a scale, which float16 would spoil."""
        dense = np.ascontiguousarray(array).reshape(array.shape)
        key = ("exact", dense.dtype, dense.shape, hashlib.sha256(dense.data).digest())
        if key not in self._names:
            self._names[key] = self._writer.constant(dense)
        return Value(self._names[key], storable(array.shape), array.shape)

    def exact_parts(self, array: np.ndarray, spans: Sequence[slice]) -> list[Value]:
        """Such constants for spans of rows. They lie in one file, which a tied weight shares."""
        if len(spans) == 1:
            return [self.exact(array[spans[0]])]
        names = self._writer.parts(np.ascontiguousarray(array), spans)
        shapes = (array[span].shape for span in spans)
        return [Value(name, shape, shape) for name, shape in zip(names, shapes, strict=True)]

    def apart(self, x: Value) -> Value:
        """The floats `x` behind a clamp, so that their reader is not merged with their op."""
        return self.add("Clip", [x, self.exact(np.array(LOWEST_HALF, np.float16))], x.shape)

    def name(self, value: Value) -> str:
        shape = storable(value.shape)
        if isinstance(value.source, np.ndarray):
            return self._initializer(value.source, shape)
        if shape == value.stored:
            return value.source
        return self._node("Reshape", [value.source, self.name(integers(shape))], {})

    def _node(self, op: str, inputs: list[str], attrs: dict[str, Any]) -> str:
        return self._writer.node(op, inputs, attrs)

    def _initializer(self, array: np.ndarray, shape: Dims) -> str:
        small = array.nbytes <= INLINE_BYTES
        # By memory, so that a tied weight is written once whichever views lead to it.
        place = (array.ctypes.data, array.shape, array.strides)
        key = (array.dtype, shape, array.tobytes() if small else place)
        if key not in self._names:
            held = self._narrow(array) if array.dtype == np.float32 else array
            self._names[key] = self._writer.constant(np.ascontiguousarray(held).reshape(shape))
            self._written.append(array)
        return self._names[key]
