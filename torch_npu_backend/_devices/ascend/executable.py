"""A program on the device, behind the same NpuDriver as in a deployed model."""

import _ctypes
import ctypes
import re
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from ctypes import addressof, byref, c_char_p, c_int64, c_void_p
from typing import Any

import numpy as np
import torch

from torch_npu_backend._base import tracing
from torch_npu_backend._base.artifact import Artifact, Data
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.float_status import note_overflow
from torch_npu_backend._base.memory import addresses_of, const_data_ptr
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._devices import driver
from torch_npu_backend._devices.ascend.cann import CHIPS, Session, require_same_process
from torch_npu_backend._devices.ascend.description import describe, origin_of
from torch_npu_backend._devices.contract import Fault, Rejected
from torch_npu_backend._devices.driver import Problem
from torch_npu_backend._devices.mirrors import (
    Mirror,
    mark_current,
    mark_current_after_writes,
    mirrors_of,
)

Tensors = Sequence[torch.Tensor]
# The statuses with which an aclnn op turns down its arguments. The second has other causes too,
# such as a missing package of operators.
INVALID_PARAMETER, UNSUPPORTED_INSIDE = "161002", "561103"

_turn = threading.RLock()  # programs share the state on the card


class RejectedByLibrary(Rejected, DeviceError):
    """The library won't run an op as it is given. In a program's trial, the CPU gets that op."""


class AscendExecutable:
    def __init__(
        self,
        artifact: Artifact,
        session: Session,
        library: ctypes.CDLL,
        tasks: ctypes.CDLL,
        binaries: Mapping[str, bytes],
    ) -> None:
        self._manifest, self._session, self._library = artifact.manifest, session, library
        self._mirrored, self._mirrors = self._manifest["mirrored"], mirrors_of(library)
        self._driver, self._device = driver.functions_of(library), c_void_p()
        self._tensors: Any = None  # laid out at the first call, since its sizes are fixed
        memory, problem = _Memory(), Problem()
        setup = _setup(memory, artifact, session, tasks, binaries, problem)
        if self._driver.open(setup, byref(self._device), byref(problem)):
            _ctypes.dlclose(tasks._handle)
            raise DeviceError(_message(problem))
        memory.blobs.clear()  # they are on the card
        weakref.finalize(self, _unload, self._driver, self._device, tasks, problem, memory)
        self._waiting_bytes = self._driver.workspace_bytes(self._device, 0, None, 1)

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self._manifest["workspace_bytes"]

    def __call__(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int]) -> None:
        require_same_process(self._session)  # before the lock, which a lost thread may hold
        updates = self._manifest["updates"]
        with _turn:
            mirrors = {at: self._mirrors.of(inputs[at]) for at in self._mirrored}
            for at in updates:
                inputs[at].data_ptr()  # tells the watcher
            for at, mirror in mirrors.items():
                self._tell_of_writes(mirror, inputs[at])
            self._run(inputs, outputs)
            for at in updates:
                inputs[at].data_ptr()  # again, as another thread may have frozen it halfway
            mark_current_after_writes(mirrors, inputs, updates)

    def _tell_of_writes(self, mirror: Mirror, state: torch.Tensor) -> None:
        """Here a mirror is current if the driver knows of every write."""
        addresses = addresses_of(state)
        if mirror.copy is None or mirror.copy.addresses != addresses:
            mirror.copy, mirror.stamp = _OnCard(self._library, addresses), None
        if not mirror.is_current:
            mark_current(mirror, state)
            self._driver.written(self._device, addresses.start, len(addresses))

    def _run(self, inputs: Tensors, outputs: Tensors) -> None:
        addresses = [*map(const_data_ptr, inputs), *(x.data_ptr() for x in outputs)]
        if self._tensors is None:
            layouts = map(driver.Tensor.like, (*inputs, *outputs))
            self._tensors = (driver.Tensor * len(addresses))(*layouts)
        for tensor, address in zip(self._tensors, addresses, strict=True):
            tensor.data = address
        roles = bytearray([driver.ARGUMENT] * len(addresses))
        for at in self._mirrored:
            roles[at] = driver.STATE
        workspace = torch.empty(self._waiting_bytes, dtype=torch.uint8, device="cpu")
        launch = driver.Launch(bytes(self._tensors), bytes(roles), len(inputs), len(outputs))
        probe, problem, start = (c_int64 * 6)(), Problem(), time.perf_counter_ns()
        launch.workspace, launch.probe = workspace.data_ptr(), addressof(probe)
        if status := self._driver.run(self._device, 0, byref(launch), byref(problem)):
            raise _error(status, _message(problem))
        *counts, overflow = probe
        tracing.record(lambda: self._spans(start, *counts))
        if overflow >= 0:
            note_overflow(origin_of(self._manifest, self._manifest["tasks"][overflow]))

    def _spans(
        self, start: int, sent: int, fetched: int, sending: int, running: int, fetching: int
    ) -> list[tracing.Span]:
        origins, middle = self._manifest["origins"], start + sending
        return [
            tracing.Span("copy", "inputs", start, sending, bytes_moved=sent),
            tracing.Span("aicore", "acl_tasks", middle, running, origins, mode="hardware"),
            tracing.Span("copy", "outputs", middle + running, fetching, bytes_moved=fetched),
        ]


class _OnCard:
    """The driver frees its copy of some state when this goes."""

    def __init__(self, library: ctypes.CDLL, addresses: range) -> None:
        self.addresses = addresses
        weakref.finalize(self, _forget, library, addresses)


class _Memory:
    """Holds what the driver's structs point to. All of their fields are 64-bit words."""

    def __init__(self) -> None:
        self.blobs: list[np.ndarray] = []
        self._arrays: list[Any] = []

    def address(self, items: Sequence[Any], kind: Any = c_int64) -> int:
        self._arrays.append((kind * len(items))(*items))
        return addressof(self._arrays[-1])

    def numbers(self, items: Sequence[int]) -> tuple[int, int]:
        return self.address(items), len(items)

    def texts(self, items: Sequence[str]) -> int:
        return self.address([text.encode(errors="backslashreplace") for text in items], c_char_p)

    def lent(self, blobs: Sequence[Data]) -> int:
        arrays = [np.frombuffer(data, np.uint8) for data in blobs]
        self.blobs += arrays
        return self.address([word for array in arrays for word in (array.ctypes.data, len(array))])


def _setup(
    memory: _Memory,
    artifact: Artifact,
    session: Session,
    tasks: ctypes.CDLL,
    binaries: Mapping[str, bytes],
    closing: Problem,
) -> Any:
    """With the `Programs` of native/ascend_driver.h."""
    digests, found = artifact.manifest["constants"], describe(artifact.manifest)
    described = [
        ctypes.cast(tasks.npu_program, c_void_p).value,
        *(memory.lent(list(binaries.values())), len(binaries)),
        *memory.numbers(range(len(digests))),
        *(*memory.numbers(found.rows), *memory.numbers(found.updates)),
        *(*memory.numbers(found.patched), memory.texts(found.tasks), len(found.tasks)),
        *(found.checks, found.watches_overflow),
    ]
    programs = [
        *(memory.address(described), 1, memory.texts(digests)),
        *memory.numbers([library._handle for library in session.libraries]),
        *(session.context, CHIPS[session.chip], addressof(closing)),
    ]
    constants = [artifact.files[f"constants/{digest}"] for digest in digests]
    return driver.Setup(memory.address(programs), memory.lent(constants))


def _message(problem: Problem) -> str:
    return problem.message.decode(errors="replace").strip()


def _error(status: int, message: str) -> Exception:
    if status == driver.BAD_INDEX:
        return Fault(message, IndexError)
    planning = re.search(r"\): aclnn\w+GetWorkspaceSize returned (\d+)", message)
    if planning and planning[1] in (INVALID_PARAMETER, UNSUPPORTED_INSIDE):
        return RejectedByLibrary(message, planning[1] == INVALID_PARAMETER)
    return DeviceError(message)


def _unload(
    functions: driver.Functions, device: c_void_p, tasks: ctypes.CDLL, problem: Problem, _: _Memory
) -> None:
    functions.close(device)
    _ctypes.dlclose(tasks._handle)
    if problem.message:  # there is no caller to raise to
        warn_once("ascend unload", _message(problem))


def _forget(library: ctypes.CDLL, addresses: range) -> None:
    problem = Problem()
    if library.npu_forget(c_void_p(addresses.start), c_int64(len(addresses)), byref(problem)):
        warn_once("ascend free", _message(problem))
