"""What a device is. Other packages add one through the `torch_npu_backend.devices` entry point."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch

from npu_codegen.ir.graph import Graph, Node
from torch_npu_backend._artifacts.format import Artifact

if TYPE_CHECKING:
    from torch_npu_backend._artifacts.cache import Cache
    from torch_npu_backend._dump import Dump


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    available: bool
    mode: str  # "hardware", "emulator" or "cpu"
    reason: str | None = None  # why it is unavailable, and the remedy


class Fault(Exception):
    """A kernel met data that eager refuses, such as a bad index."""

    def __init__(self, message: str, eager_type: type[Exception] = RuntimeError) -> None:
        super().__init__(message)
        self.eager_type = eager_type  # what eager usually raises for it


class Declined(Exception):
    """The device can't hold this call's values. It has changed no input, and the CPU takes over."""

    def __init__(self, message: str, saturated: int | None = None) -> None:
        super().__init__(message)
        self.saturated = (
            saturated  # the position of the first output or update that went out of range
        )


# While a value that is out of range is being looked for, a device gives what it computed.
declining: ContextVar[bool] = ContextVar("declining", default=True)


@contextlib.contextmanager
def keep_saturated() -> Iterator[None]:
    token = declining.set(False)
    try:
        yield
    finally:
        declining.reset(token)


class Rejected(Exception):
    """The vendor's compiler refused a Graph, crashed on it, or ran out of time."""


class Executable(Protocol):
    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        """Fill `outputs`, and write the Graph's updates. Threads may call this at the same time.

        The tensors have the Graph's types and strides. `sizes` has a value for each symbol.
        """

    def workspace_bytes(self, sizes: Sequence[int]) -> int: ...


class Device(Protocol):
    """Made from the `Options`, cheaply: vendor libraries load when they are first needed.

    It may also have these:

    - `load_foreign(path)`, by which `npu.load` opens what the vendor's own tools built. It returns
      a callable, or None for a file of another kind.
    - `why_no_build()`, if it can build packages where it is unavailable: a reason, or None.
    - `note_selftest(passed)` and `has_passed_selftest()`, if `auto` may take it only after that.
    - `details()`, the facts that a bug report needs, as a dict of text.
    - `schemes`, if it runs quantized layers: their names, such as "w8a8", or None for all.
    """

    min_region_size: int
    # Whether its programs are for inference with fixed sizes and weights. Such a device gets few,
    # large regions, and the default device runs what it leaves.
    specializes: bool

    def info(self) -> DeviceInfo: ...

    def check_options(self) -> list[str]:
        """The names of the options that are set and that it ignores. Raises for a bad value."""

    def identity(self) -> str:
        """All about the device and its tools that a built program depends on."""

    def refusal(self, node: Node) -> str | None:
        """Why the device can't run `node`, or None if it can."""

    def objections(self, graph: Graph) -> dict[Node, str]:
        """The refusals that need a whole Graph, such as those of its constants' values."""

    def build(self, graph: Graph, cache: Cache, dump: Dump) -> Artifact:
        """`cache` is for parts that programs share. The program itself is cached by the caller."""

    def load(self, artifact: Artifact) -> Executable: ...
