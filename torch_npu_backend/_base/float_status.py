"""The sticky float status."""

from dataclasses import dataclass

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.tracing import rehearsing


@dataclass(frozen=True)
class FloatStatus:
    overflow: bool = False
    op: str | None = None  # the first to turn finite inputs into inf or NaN
    source: str | None = None


_status = FloatStatus()


def float_status() -> FloatStatus:
    """Whether an op has overflowed since the last clearing. float16 NPUs watch by default."""
    return _status


def clear_float_status() -> None:
    global _status
    _status = FloatStatus()


def note_overflow(origin: Origin) -> None:
    global _status
    if not _status.overflow and not rehearsing.get():
        _status = FloatStatus(True, origin.op, origin.source)
