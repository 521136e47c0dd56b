"""Writes an ONNX model.

Each large constant goes to a file beside it that is named by its content. So a tied weight is one
file, as is a weight of several models, and no model nears protobuf's limit of 2 GB.
"""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from npu_codegen.ir.graph import Origin

OPSET = 23  # the first with RMSNormalization
IR_VERSION = 10
INLINE_BYTES = 1024
FOLDER = "constants"


@dataclass(frozen=True)
class Port:
    """An input or output of the model."""

    name: str
    dtype: str  # NumPy's name for it
    shape: tuple[int, ...]


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Writer:
    """Values are known by their names."""

    def __init__(self, path: Path) -> None:
        self.read: set[str] = set()  # the values that some node reads
        self.files: list[str] = []  # of each large constant, from the model's folder
        self.origin: Origin | None = None  # of the nodes that are written next
        self.origins: dict[str, Origin | None] = {}  # by node
        self._path = path
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._names: dict[Hashable, str] = {}
        (path.parent / FOLDER).mkdir(exist_ok=True)

    def node(self, op: str, inputs: Sequence[str], attrs: dict[str, Any]) -> str:
        """Equal nodes are written once."""
        key = (op, *inputs, repr(attrs))
        if key not in self._names:
            name = self._names[key] = f"{op}_{len(self._nodes)}"
            self.origins[name] = self.origin
            self._append(op, inputs, name, attrs)
        return self._names[key]

    def second_result(self, op: str, inputs: Sequence[str], attrs: dict[str, Any]) -> str:
        """Of an operator that has two. Nothing reads the first."""
        name = self.node(op, inputs, attrs)
        if self._nodes[-1].output == [name]:  # it is new
            self._nodes[-1].output.insert(0, f"{name}_unread")
        return name

    def constant(self, array: np.ndarray) -> str:
        """`array` must be contiguous."""
        name = f"constant_{len(self._constants)}"
        if array.nbytes <= INLINE_BYTES:
            self._constants.append(numpy_helper.from_array(array, name))
        else:
            self.files.append(location := self._store(array))
            self._constants.append(_external(array, name, location, 0))
        return name

    def parts(self, array: np.ndarray, spans: Sequence[slice]) -> list[str]:
        """A constant for each span of the rows of `array`, which is stored whole."""
        location, names = self._store(array), []
        for span in spans:
            key = (location, array.dtype, array.shape, span.start, span.stop)
            if key not in self._names:
                name = self._names[key] = f"constant_{len(self._constants)}"
                offset = span.start * array[0].nbytes
                self._constants.append(_external(array[span], name, location, offset))
                self.files += [location] * (offset == 0)  # once for all the parts
            names.append(self._names[key])
        return names

    def output(self, value: str, port: Port) -> None:
        self._append("Identity", [value], port.name, {})

    def save(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        given, results = (
            [helper.make_tensor_value_info(p.name, element_type(p.dtype), p.shape) for p in ports]
            for ports in (inputs, outputs)
        )
        graph = helper.make_graph(self._nodes, "region", given, results, self._constants)
        others = sorted({node.domain for node in self._nodes} - {""})
        opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(d, 1) for d in others)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        self._path.write_bytes(model.SerializeToString())

    def _append(self, op: str, inputs: Sequence[str], name: str, attrs: dict[str, Any]) -> None:
        self._nodes.append(helper.make_node(op, inputs, [name], name, **attrs))
        self.read.update(inputs)

    def _store(self, array: np.ndarray) -> str:
        location = f"{FOLDER}/{hashlib.sha256(array.data).hexdigest()}"
        if not (file := self._path.parent / location).exists():
            file.write_bytes(array.data)
        return location


def _external(array: np.ndarray, name: str, location: str, offset: int) -> TensorProto:
    tensor = TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": array.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
