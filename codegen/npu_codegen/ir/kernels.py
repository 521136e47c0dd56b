"""Kernels: what one task computes, with its buffers, before any language is chosen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import sympy

from npu_codegen.ir.graph import Origin
from npu_codegen.ir.loops import Affine, Buffer, Nest, transform, walk
from npu_codegen.ir.ops import Blob
from npu_codegen.ir.sizes import Shape

# A `label` marks a place, a `jump` goes there, and a `switch` does if its operand is false.
CONTROL_TASKS = frozenset({"label", "jump", "switch"})


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    address: Affine


@dataclass(eq=False)
class Kernel:
    """Generated loops (`op` is "loops"), a control task, or the Graph op `op` on whole `operands`.

    A matmul, convolution or pool has one nest, its epilogue, over [batch, rows, columns].
    Attention and library calls write `results`, by position, and skip those that nothing reads.
    A custom call writes them all, and its last operand is its function.
    """

    op: str
    nests: list[Nest] = field(default_factory=list)
    operands: list[View] = field(default_factory=list)
    results: dict[int, View] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    origins: list[Origin] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return {"library": "aicpu", "custom": "custom"}.get(self.op, "aicore")

    def reads(self) -> list[Buffer]:
        roots = [root for nest in self.nests for root in (*nest.target.args, nest.value)]
        loaded = [expr.buffer for expr in walk(*roots) if expr.buffer]
        return list(dict.fromkeys([view.buffer for view in self.operands] + loaded))

    def writes(self) -> list[Buffer]:
        stored = [nest.target.buffer for nest in self.nests if nest.target.buffer]
        return list(dict.fromkeys(stored + [view.buffer for view in self.results.values()]))

    def buffers(self) -> list[Buffer]:
        """The kernel's arguments, in order."""
        return list(dict.fromkeys(self.reads() + self.writes()))

    def moved(
        self,
        places: Mapping[Buffer, Buffer],
        readdress: Callable[[Buffer, Affine], Affine] = lambda _, address: address,
    ) -> "Kernel":
        """With some buffers replaced. `readdress` takes the old buffer and an address in it."""
        if not places or not any(buffer in places for buffer in self.buffers()):
            return self

        def move(access: Any) -> Any:
            if access.buffer not in places:
                return access
            address = readdress(access.buffer, access.address)
            return replace(access, buffer=places[access.buffer], address=address)

        nests = [
            replace(nest, target=transform(nest.target, move), value=transform(nest.value, move))
            for nest in self.nests
        ]
        results = {index: move(view) for index, view in self.results.items()}
        return replace(self, nests=nests, operands=[*map(move, self.operands)], results=results)


@dataclass
class KernelList:
    """A Graph as kernels in order of execution. Buffers not named here are temporary."""

    kernels: list[Kernel]
    inputs: list[Buffer]
    outputs: list[Buffer]
    constants: dict[Blob, Buffer]
    symbols: list[sympy.Symbol]

    def external(self) -> list[Buffer]:
        return [*self.inputs, *self.outputs, *self.constants.values()]
