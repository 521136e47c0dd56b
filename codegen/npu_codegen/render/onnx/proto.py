"""The messages of onnx.proto that a model needs, as bytes.

The `onnx` package would write them too, but importing it takes over a second of a first call.
"""

import numbers
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Field = tuple[int, Any]  # its number in onnx.proto, and a value or a list of them

ELEMENT_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
}


def element_type(dtype: Any) -> int:
    return ELEMENT_TYPES[np.dtype(dtype).name]


def model(graph: bytes, opset: int, ir_version: int) -> bytes:
    return _message((1, ir_version), (7, graph), (8, _message((1, ""), (2, opset))))


def graph(
    name: str,
    nodes: Sequence[bytes],
    initializers: Sequence[bytes],
    inputs: Sequence[bytes],
    outputs: Sequence[bytes],
) -> bytes:
    return _message((1, nodes), (2, name), (5, initializers), (11, inputs), (12, outputs))


def node(op: str, inputs: Sequence[str], output: str, attrs: Mapping[str, Any]) -> bytes:
    """It has the name of its output."""
    attributes = [_attribute(name, value) for name, value in sorted(attrs.items())]
    return _message((1, inputs), (2, output), (3, output), (4, op), (5, attributes))


def declaration(name: str, dtype: Any, shape: Sequence[int]) -> bytes:
    dims = _message((1, [_message((1, size)) for size in shape]))
    return _message((1, name), (2, _message((1, _message((1, element_type(dtype)), (2, dims))))))


def tensor(array: np.ndarray, name: str) -> bytes:
    return _tensor(array, name, (9, array.tobytes()))


def external_tensor(array: np.ndarray, name: str, file: str, offset: int) -> bytes:
    place = {"location": file, "offset": offset, "length": array.nbytes}
    entries = [_message((1, key), (2, str(value))) for key, value in place.items()]
    return _tensor(array, name, (13, entries), (14, 1))


def _tensor(array: np.ndarray, name: str, *data: Field) -> bytes:
    return _message((1, array.shape), (2, element_type(array.dtype)), (8, name), *data)


def _attribute(name: str, value: "float | int | Sequence[int]") -> bytes:
    field, kind = (2, 1) if isinstance(value, float) else (8, 7) if _is_list(value) else (3, 2)
    return _message((1, name), (field, value), (20, kind))


def _message(*fields: Field) -> bytes:
    return b"".join(
        _field(number, value)
        for number, values in fields
        for value in (values if _is_list(values) else [values])
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _field(number: int, value: Any) -> bytes:
    if isinstance(value, numbers.Integral):
        return _varint(number << 3) + _varint(int(value) % 2**64)
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 128:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])
