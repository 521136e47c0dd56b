"""A program on the device. One native call copies its inputs, runs it and fetches its results."""

import _ctypes
import contextlib
import ctypes
import os
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base import tracing
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.float_status import note_overflow
from torch_npu_backend._base.memory import addresses_of, const_data_ptr
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._devices.ascend.cann import (
    CHIPS,
    Session,
    keeping_context,
    require_same_process,
)
from torch_npu_backend._devices.ascend.resident import Patched, bring_up_to_date
from torch_npu_backend._devices.contract import Fault, Rejected
from torch_npu_backend._devices.mirrors import Mirror, mark_current_after_writes, mirrors_of
from torch_npu_backend._devices.rows import RowWriter

Pointer = ctypes.c_void_p
Integer = ctypes.c_int64
# The statuses with which an aclnn op turns down its arguments. The second has other causes too,
# such as a missing package of operators.
INVALID_PARAMETER, UNSUPPORTED_INSIDE = "161002", "561103"

_turn = threading.RLock()  # programs share the state on the card


class RejectedByLibrary(Rejected, DeviceError):
    """The library won't run an op as it is given. In a program's trial, the CPU gets that op."""


# As in native/cann.h and native/loaded.h.
class Report(ctypes.Structure):
    _fields_ = (("task", Integer), ("message", ctypes.c_char * 2048))

    def problem(self) -> str:
        return self.message.decode(errors="replace").strip()


class Blob(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("data", Pointer), ("bytes", Integer))


class Setup(ctypes.Structure):
    _fields_ = (
        ("libraries", ctypes.POINTER(Pointer)),
        ("context", Pointer),
        ("program", Pointer),
        ("blobs", ctypes.POINTER(Blob)),
        ("blocks", Integer),
        ("watches_overflow", Integer),
    )


class AscendExecutable:
    def __init__(
        self,
        artifact: Artifact,
        session: Session,
        runtime: ctypes.CDLL,
        tasks: ctypes.CDLL,
        binaries: Mapping[str, bytes],
    ) -> None:
        self._manifest, self._session, self._runtime = artifact.manifest, session, runtime
        self._writer, self._mirrors = RowWriter(self._manifest), mirrors_of(session)
        self._mirrored = self._manifest.get("mirrored", [])
        self._patched: dict[int, Patched] = {}
        runtime.npu_load.restype, runtime.npu_run.restype = Pointer, Integer
        constants = [(n, artifact.files[f"constants/{n}"]) for n in self._manifest["constants"]]
        arrays = [(n, np.frombuffer(data, np.uint8)) for n, data in (*binaries.items(), *constants)]
        blobs = [Blob(name.encode(), array.ctypes.data, len(array)) for name, array in arrays]
        handles = [library._handle for library in session.libraries]
        setup = Setup(
            (Pointer * (len(handles) + 1))(*handles),
            session.context,
            ctypes.cast(tasks.npu_program, Pointer),
            (Blob * len(blobs))(*blobs),
            CHIPS[session.chip],
            self._manifest["watches_overflow"],
        )
        report = Report()
        with keeping_context(session.acl):
            self._handle = Pointer(runtime.npu_load(ctypes.byref(setup), ctypes.byref(report)))
            if report.message:
                _ctypes.dlclose(tasks._handle)
                raise DeviceError(f"ascend can't load a program: {report.problem()}")
            weakref.finalize(self, _unload, runtime, self._handle, tasks, session)

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self._manifest["workspace_bytes"]

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        require_same_process(self._session)
        with _turn:
            mirrors = {at: self._mirrors.of(inputs[at]) for at in self._mirrored}
            addresses = self._send(inputs, mirrors)
            # The card writes to these as it goes, so after a failure they are sent again.
            for position in self._writer.targets & mirrors.keys():
                mirrors[position].stamp = None
            # Inputs are written last, so that a call that fails changes none.
            targets = [inputs[position].detach() for position in self._writer.whole]
            updates = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in targets]
            returned = self._writer.allocate()
            fetched = self._run(addresses, [*outputs, *returned, *updates])
            with tracing.span("copy", "outputs", bytes_moved=fetched):
                for rows in self._writer.rows(inputs, returned):
                    rows.write_to(inputs[rows.position])
                    if rows.collide_in(inputs[rows.position]):  # the card may have kept another
                        mirrors.pop(rows.position, None)
                for target, update in zip(targets, updates, strict=True):
                    target.copy_(update)
                mark_current_after_writes(mirrors, inputs, self._manifest["updates"])

    def _send(self, inputs: Sequence[torch.Tensor], mirrors: Mapping[int, Mirror]) -> list[int]:
        """Each input's address: on the card if it stays there, and else in the CPU's memory."""
        addresses, sent = list(map(const_data_ptr, inputs)), self._manifest.get("sent_bytes", 0)
        with tracing.span("copy", "inputs", bytes_moved=lambda: sent):
            for at, mirror in mirrors.items():
                sent += bring_up_to_date(mirror, inputs[at], self._session)
                addresses[at] = mirror.copy.address
            for at in self._manifest.get("patched", ()):
                if at not in self._patched:
                    self._patched[at] = Patched(self._session, inputs[at])
                sent += self._patched[at].bring_up_to_date(inputs[at])
                addresses[at] = self._patched[at].memory.address
        return addresses

    def _run(self, inputs: list[int], results: list[torch.Tensor]) -> int:
        """Returns the bytes fetched."""
        checks = torch.empty(self._manifest["checks"], dtype=torch.float32, device="cpu")
        addresses = inputs + [x.data_ptr() for x in (*results, *checks)]
        blocking = os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1"
        report = Report()
        span = tracing.span("aicore", "acl_tasks", self._manifest["origins"], mode="hardware")
        with span, keeping_context(self._session.acl):
            overflow = self._runtime.npu_run(
                self._handle, (Pointer * len(addresses))(*addresses), blocking, ctypes.byref(report)
            )
        if report.message:
            planning = re.match(r"aclnn\w+GetWorkspaceSize returned (\d+)", report.problem())
            if planning and planning[1] in (INVALID_PARAMETER, UNSUPPORTED_INSIDE):
                raise RejectedByLibrary(self._failure(report), planning[1] == INVALID_PARAMETER)
            raise DeviceError(self._failure(report))
        if checks.any():
            raise Fault("an index is out of range", IndexError)
        if overflow >= 0:
            note_overflow(self._origin(self._manifest["tasks"][overflow]))
        return sum(len(addresses_of(x)) for x in (*results, checks))

    def _failure(self, report: Report) -> str:
        problem = report.problem()
        if report.task >= 0:
            task = self._manifest["tasks"][report.task]
            origin = self._origin(task)
            where = f", for {origin.op} at {origin.source}" if task["origins"] else ""
            return f"ascend failed in task {report.task} ({task['name']}{where}): {problem}"
        if problem.startswith("aclrtSynchronizeStream"):
            problem += ". Set ASCEND_LAUNCH_BLOCKING=1 to learn which task failed"
        return f"ascend can't run a program: {problem}"

    def _origin(self, task: dict[str, Any]) -> Origin:
        if not task["origins"]:
            return Origin(task["name"], "an unknown line")
        return Origin(**self._manifest["origins"][task["origins"][-1]])


def _unload(runtime: ctypes.CDLL, handle: Pointer, tasks: ctypes.CDLL, session: Session) -> None:
    if session.process != os.getpid():
        return
    report, failure = Report(), ""
    try:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(keeping_context(session.acl))
            finally:  # the memory is freed whatever becomes of the context
                runtime.npu_unload(handle, ctypes.byref(report))
                _ctypes.dlclose(tasks._handle)
    except DeviceError as error:
        failure = str(error)
    if problem := report.problem() or failure:  # there is no caller to raise to
        warn_once("ascend unload", f"ascend can't unload a program: {problem}")
