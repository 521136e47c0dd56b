"""The second lowering, for a program that has failed its trial.

Most of that compiler's faults are in its rewrites, which merge an op with the reshapes, transposes
and layers around it. Here it finds no such neighbours, since a clamp stands between every two.
"""

from typing import Any

import numpy as np
from onnx import TensorProto

from npu_codegen.formats.onnx import Writer
from npu_codegen.targets.hexagon.builder import LOWEST_HALF, Builder, Narrow

GIVE_BOOL = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})


class GuardedBuilder(Builder):
    guarded = True

    def __init__(self, writer: Writer, narrow: Narrow, halves: set[str]) -> None:
        """`halves` names the inputs that are float16."""
        super().__init__(writer, narrow)
        self._halves = set(halves)

    def _node(self, op: str, inputs: list[str], attrs: dict[str, Any]) -> str:
        name = super()._node(op, inputs, attrs)
        if not self._gives_halves(op, inputs, attrs):
            return name
        name = super()._node(
            "Clip", [name, self.name(self.exact(np.array(LOWEST_HALF, np.float16)))], {}
        )
        self._halves.add(name)
        return name

    def _initializer(self, array: np.ndarray, shape: tuple[int, ...]) -> str:
        name = super()._initializer(array, shape)
        if array.dtype.kind == "f":
            self._halves.add(name)
        return name

    def _gives_halves(self, op: str, inputs: list[str], attrs: dict[str, Any]) -> bool:
        if op in ("Cast", "DequantizeLinear"):
            return attrs.get("to", attrs.get("output_dtype")) == TensorProto.FLOAT16
        if op == "QuantizeLinear" or op in GIVE_BOOL:
            return False
        return inputs[1 if op == "Where" else 0] in self._halves
