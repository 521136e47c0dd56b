"""The sticky float status."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from npu_codegen.ir.graph import Origin
from torch_npu_backend._devices.contract import Executable
from torch_npu_backend._frontend.overflow import NO_OVERFLOW
from torch_npu_backend._runtime.tracing import rehearsing


@dataclass(frozen=True)
class FloatStatus:
    overflow: bool = False
    op: str | None = None  # the first to turn finite inputs into inf or NaN
    source: str | None = None


_status = FloatStatus()


def float_status() -> FloatStatus:
    """Whether an op has overflowed since the last clearing. Only `hexagon` watches by default."""
    return _status


def clear_float_status() -> None:
    global _status
    _status = FloatStatus()


def note_overflow(origin: Origin) -> None:
    global _status
    if not _status.overflow and not rehearsing.get():
        _status = FloatStatus(True, origin.op, origin.source)


@dataclass(frozen=True)
class Watched:
    """Runs a program whose last output is the position in `origins` of the first op to overflow."""

    program: Executable
    origins: Sequence[Origin]

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        first = torch.empty((), dtype=torch.int32, device="cpu")
        self.program(inputs, [*outputs, first], sizes)
        if first != NO_OVERFLOW:
            note_overflow(self.origins[int(first)])

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self.program.workspace_bytes(sizes)
