"""Collects ONNX nodes and weights. Reshapes and constants are written only when they are read."""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

Dims = tuple[int, ...]
Narrow = Callable[[np.ndarray], np.ndarray]  # from float32 to float16

MAX_RANK = 5
INLINE_BYTES = 1024
LOWEST_HALF = float(np.finfo(np.float16).min)


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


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

    def __init__(self, weights: BinaryIO, narrow: Narrow) -> None:
        """Large weights go to the file `weights`, since a protobuf ends at 2 GB."""
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.read: set[str] = set()  # the names that some node reads
        self._weights, self._narrow = weights, narrow
        self._names: dict[Hashable, str] = {}
        self._written: list[np.ndarray] = []  # kept, so that their addresses stay theirs

    def add(self, op: str, inputs: Sequence[Value], shape: Sequence[int], **attrs: Any) -> Value:
        name = self._node(op, [self.name(value) for value in inputs], attrs)
        return Value(name, storable(tuple(shape)), tuple(shape))

    def exact(self, array: np.ndarray) -> Value:
        """A constant that is written as it is, such as a scale, which float16 would spoil."""
        dense = np.ascontiguousarray(array).reshape(array.shape)
        key = ("exact", dense.dtype, dense.shape, hashlib.sha256(dense.data).digest())
        if key not in self._names:
            name = self._names[key] = f"constant_{len(self.initializers)}"
            write = numpy_helper.from_array if dense.nbytes <= INLINE_BYTES else self._external
            self.initializers.append(write(dense, name))
        return Value(self._names[key], storable(array.shape), array.shape)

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

    def output(self, value: Value, name: str) -> None:
        self._append("Identity", [self.name(value)], name, {})

    def _node(self, op: str, inputs: list[str], attrs: dict[str, Any]) -> str:
        key = (op, *inputs, repr(attrs))
        if key not in self._names:
            name = self._names[key] = f"{op}_{len(self.nodes)}"
            self._append(op, inputs, name, attrs)
        return self._names[key]

    def _append(self, op: str, inputs: list[str], name: str, attrs: dict[str, Any]) -> None:
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attrs))
        self.read.update(inputs)

    def _initializer(self, array: np.ndarray, shape: Dims) -> str:
        small = array.nbytes <= INLINE_BYTES
        # By memory, so that a tied weight is written once whichever views lead to it.
        place = (array.ctypes.data, array.shape, array.strides)
        key = (array.dtype, shape, array.tobytes() if small else place)
        if key not in self._names:
            name = self._names[key] = f"constant_{len(self.initializers)}"
            held = self._narrow(array) if array.dtype == np.float32 else array
            dense = np.ascontiguousarray(held).reshape(shape)
            tensor = numpy_helper.from_array(dense, name) if small else self._external(dense, name)
            self.initializers.append(tensor)
            self._written.append(array)
        return self._names[key]

    def _external(self, array: np.ndarray, name: str) -> TensorProto:
        self._weights.write(bytes(-self._weights.tell() % 64))
        file, offset = Path(self._weights.name).name, self._weights.tell()
        self._weights.write(array.data)
        tensor = TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": file, "offset": offset, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor
