"""What a device is. Other packages add one through the `torch_npu_backend.devices` entry point."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, Origin
from npu_codegen.targets.target import Target
from torch_npu_backend._base.artifact import Artifact, Data

if TYPE_CHECKING:
    from torch_npu_backend._base.dump import Dump
    from torch_npu_backend._base.options import Options

# Keys in a program's manifest.
HEADROOM = "headroom"  # the bits that `Device.with_headroom` was given
MAY_RESCALE = "may_rescale"  # it may decline calls as `rescalable`, unless that was tried in vain
SHORTCUTS = "shortcuts"  # those that it takes, in the order in which to give them up
STRICTNESS = "strictness"  # the share of the usual tolerance that its trial allows
STOPGAP = "stopgap"  # a passing fault has made it slower than it could be, so it is not cached
UNFINISHED = "unfinished"  # a package holds it as its source
COST = "cost"  # a `Cost` as a dict, from a device that is `for_estimates`


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    available: bool
    mode: str  # "hardware", "emulator" or "cpu"
    reason: str | None = None  # why it is unavailable, and the remedy


@dataclass(frozen=True)
class NodeCost:
    name: str
    kernels: dict[str, float]  # the vendor's, each with its share of the program's microseconds
    ddr_bytes: int
    origins: list[Origin] = field(default_factory=list)


@dataclass(frozen=True)
class Cost:
    """A vendor's estimate for one program."""

    microseconds: float
    uncosted: int  # the ops that its model has no cost for, and counts as free
    program_bytes: int
    nodes: list[NodeCost]


@dataclass(frozen=True)
class Imitation:
    """A shortcut's errors, in eager. It only saves builds: the trial still decides."""

    of: Callable[..., Any]  # the ATen op
    op: Callable[..., Any]
    strictness: float  # as `STRICTNESS`


class Fault(Exception):
    """A kernel met data that eager refuses, such as a bad index."""

    def __init__(self, message: str, eager_type: type[Exception] = RuntimeError) -> None:
        super().__init__(message)
        self.eager_type = eager_type  # what eager usually raises for it


class Declined(Exception):
    """The device can't hold this call's values. It has changed no input, and the CPU takes over."""

    def __init__(
        self,
        message: str,
        origin: Origin | None = None,
        rescalable: bool = False,
        shortcut: str = "",
    ) -> None:
        super().__init__(message)
        self.origin = origin  # of the op whose values left the device's range, if one did
        self.rescalable = rescalable  # whether a program with more headroom might take the call
        self.shortcut = shortcut  # without which a program might take it


class ReadInPlace(Exception):
    """Preparing these weights ahead of calls doesn't pay, or isn't safe. The program has changed
    nothing, and one from `Device.reading_in_place` takes the call."""

    def __init__(self, positions: Sequence[int], reason: str) -> None:
        super().__init__(reason)
        self.positions = positions  # among its inputs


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
    """The vendor's compiler turned a program down, crashed on it, or ran out of time."""

    def __init__(self, message: str, lasting: bool = True) -> None:
        super().__init__(message)
        # False if the cause may pass, as a lack of time or memory does. It is then never cached.
        self.lasting = lasting


@dataclass(frozen=True)
class Deployment:
    """A device's part of a deployed project. `native/driver.h` says what its C++ implements."""

    # By path in the folder that has the device's name. `device.cmake` adds the sources to
    # `${NPU_LIBRARY}`, and they define `npu::Linked npu::link_NAME()`.
    files: Mapping[str, Data]
    blobs: Sequence[Data] = ()  # they go in the weight file, and reach the driver mapped
    notes: str = ""  # a section of the project's README


class Executable(Protocol):
    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        """Fill `outputs`, and write the Graph's updates. Threads may call this at the same time.

        The tensors have the Graph's types and strides. `sizes` has a value for each symbol.
        """

    def workspace_bytes(self, sizes: Sequence[int]) -> int: ...


class Device(ABC):
    """Making one is cheap: vendor libraries load when they are first needed."""

    target: Target
    loads_apart = False  # whether `load_apart` differs from `load`
    needs_selftest = False  # before `auto` may take it

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def info(self) -> DeviceInfo: ...

    @abstractmethod
    def identity(self) -> str:
        """All about the device and its tools that a built program depends on."""

    @abstractmethod
    def build(self, graph: Graph, dump: Dump) -> Artifact:
        """The caller caches the result. Parts that programs share may go in `options.cache`."""

    @abstractmethod
    def load(self, artifact: Artifact) -> Executable: ...

    def refusal(self, node: Node) -> str | None:
        """Why it can't run `node`, or None if it can. Extend this with what `target` can't say."""
        from npu_codegen.targets.refusals import refusal  # only compiling needs it

        # Arithmetic on float16 tensors is float32 in the Graph too, so only tensors tell.
        wide = node.op == "input" and node.dtype in (DType.f32, DType.bf16)
        if wide and self.target.computes_in_float16 and self.options.precision == "exact":
            return f'precision is "exact", and the NPU would narrow {node.dtype} to f16'
        return refusal(self.target, node)

    def check_options(self) -> list[str]:
        """The names of the options that are set and that it ignores. Raises for a bad value."""
        options, target = self.options, self.target
        ignored = [name for name in options.changed_for_devices() if name not in target.options]
        pads = target.fixed_sizes and options.shapes != "strict"
        return ignored if pads else ignored + options.changed("buckets")

    def build_guarded(self, graph: Graph, dump: Dump) -> Artifact | None:
        """A slower lowering that leaves the vendor's compiler less freedom, if it has one. It is
        tried when the first gives a wrong answer."""
        return None

    def shortcuts(self) -> Mapping[str, Imitation | None]:
        """Its faster, less exact ways to compute an op, by name."""
        return {}

    def with_shortcuts(self, names: Sequence[str]) -> Device:
        """A device that takes only these."""
        return self

    def reading_in_place(self, positions: Collection[int]) -> Device:
        """A device that doesn't freeze these inputs of its own accord."""
        return self

    def with_headroom(self, bits: int) -> Device:
        """A device whose programs shrink by `2**bits` the values whose scale doesn't matter. It is
        asked for only after a call was declined as `rescalable`."""
        raise NotImplementedError

    def for_estimates(self) -> tuple[str, Device] | None:
        """If it has a cost model: the chip that is modelled, and a device whose programs can't be
        loaded, and have a `COST` in their manifests."""
        return None

    def load_apart(self, artifact: Artifact) -> Executable:
        """For a trial. If it can, it runs where a crash raises `Rejected` and spares the caller."""
        return self.load(artifact)

    def for_package(self, built: Sequence[tuple[Graph, Artifact]], helps: bool) -> list[Artifact]:
        """What a package stores of its programs for this device, which `helps` if the package is
        for another. A program that it marks `UNFINISHED` goes to `finish` at its first call."""
        return [artifact for _, artifact in built]

    def finish(self, unfinished: Mapping[int, Artifact], wanted: int) -> dict[int, Artifact]:
        """Builds one of a package's programs, and any others that are best built along with it."""
        raise NotImplementedError

    def deploy(self, programs: Sequence[Artifact], name: str) -> Deployment | None:
        """For all its programs of a package, which the driver numbers in this order; or None if it
        has no driver in C++. `name` is the model's. It may raise `Unsupported`."""
        return None

    def libraries(self, folder: Path | None) -> Mapping[str, Data]:
        """The vendor's files that a deployed project takes along, by path as in `Deployment`. They
        come from `folder`, or else from this machine. It may raise `Unsupported`."""
        return {}

    def needing_pytorch(self, artifact: Artifact) -> list[Origin]:
        """The ops for which a program calls PyTorch, so that it can't be deployed."""
        return []

    def narrows(self) -> bool:
        """Whether float32 results have only float16's digits."""
        precision = self.options.precision
        return precision == "fp16" or (self.target.computes_in_float16 and precision != "exact")

    def graph_refusals(self, graph: Graph) -> dict[Node, str]:
        """The refusals that need a whole Graph, such as those of its constants' values."""
        return {}

    def why_no_build(self) -> str | None:
        """Some devices can build packages where they are unavailable."""
        return self.info().reason

    def why_broken(self) -> str | None:
        """Why hardware that seems to be here doesn't work. `auto` asks, warns, and passes it by."""
        return None

    def load_foreign(self, path: Path) -> Callable[..., Any] | None:
        """What the vendor's own tools built, or None for a file of another kind."""
        return None

    def details(self) -> dict[str, str]:
        """The facts that a bug report needs."""
        return {}

    def peak_rates(self, threads: int) -> dict[str, float] | None:
        """Its measured `flops_per_s` and `bytes_per_s`, which the profiler shows."""
        return None

    def note_selftest(self, passed: bool) -> None:
        """With `needs_selftest`, keep the verdict for `has_passed_selftest`."""
        return None

    def has_passed_selftest(self) -> bool:
        return False
