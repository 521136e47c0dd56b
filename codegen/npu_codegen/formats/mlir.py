"""Writes the body of an MLIR function on whole tensors, in the upstream dialects."""

import struct
from dataclasses import dataclass

from npu_codegen.ir.dtypes import Number
from npu_codegen.ir.sizes import Shape

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Value:
    name: str
    element: str
    axes: Axes


class Writer:
    """Each tensor has some of the axes of one `shape`."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.lines: list[str] = []

    def reduce(self, combiner: str, x: Value, start: Value) -> Value:
        """Over the last axes of `x`, which `start` lacks."""
        made = Value(self.fresh(), x.element, start.axes)
        self.lines.append(
            f"{made.name} = linalg.reduce {{ {combiner} }} {self.ports([x], start)} "
            f"dimensions = {list(range(len(start.axes), len(x.axes)))}"
        )
        return made

    def fill(self, number: Number, element: str, axes: Axes) -> Value:
        # By its bits, which is exact and covers inf and NaN.
        text = f"0x{struct.pack('>f', number).hex()}" if element == "f32" else str(int(number))
        scalar = self.fresh()
        self.lines.append(f"{scalar} = arith.constant {text} : {element}")
        empty = self.empty(element, axes)
        made = Value(self.fresh(), element, axes)
        self.lines.append(
            f"{made.name} = linalg.fill ins({scalar} : {element}) "
            f"outs({empty.name} : {self.type(empty)}) -> {self.type(made)}"
        )
        return made

    def broadcast(self, x: Value, axes: Axes) -> Value:
        empty = self.empty(x.element, axes)
        made = Value(self.fresh(), x.element, axes)
        added = [position for position, axis in enumerate(axes) if axis not in x.axes]
        self.lines.append(
            f"{made.name} = linalg.broadcast {self.ports([x], empty)} dimensions = {added}"
        )
        return made

    def emit(self, op: str, operands: list[Value], element: str, axes: Axes) -> Value:
        empty = self.empty(element, axes)
        made = Value(self.fresh(), element, axes)
        self.lines.append(f"{made.name} = {op} {self.ports(operands, empty)} -> {self.type(made)}")
        return made

    def empty(self, element: str, axes: Axes) -> Value:
        made = Value(self.fresh(), element, axes)
        self.lines.append(f"{made.name} = tensor.empty() : {self.type(made)}")
        return made

    def fresh(self) -> str:
        """The name of the value that the next line defines."""
        return f"%{len(self.lines)}"

    def ports(self, operands: list[Value], out: Value) -> str:
        names, types = (", ".join(map(f, operands)) for f in (lambda x: x.name, self.type))
        return f"ins({names} : {types}) outs({out.name} : {self.type(out)})"

    def type(self, x: Value) -> str:
        return f"tensor<{''.join(f'{self.shape[axis]}x' for axis in x.axes)}{x.element}>"
