"""A program on the device. One native call copies its inputs, runs it and fetches its results."""

import _ctypes
import contextlib
import ctypes
import os
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base import tracing
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.float_status import note_overflow
from torch_npu_backend._base.memory import const_data_ptr
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._devices.ascend.cann import (
    CHIPS,
    Session,
    keeping_context,
    require_same_process,
)
from torch_npu_backend._devices.contract import Fault, Rejected

Pointer = ctypes.c_void_p
Integer = ctypes.c_int64
# The statuses with which an aclnn op turns down its arguments. The second has other causes too,
# such as a missing package of operators.
INVALID_PARAMETER, UNSUPPORTED_INSIDE = "161002", "561103"


class RejectedByLibrary(Rejected, DeviceError):
    """The library won't run an op as it is given. In a program's trial, the CPU gets that op."""


# As in native/cann.h and native/loaded.h.
class Report(ctypes.Structure):
    _fields_ = (("task", Integer), ("message", ctypes.c_char * 2048))

    def problem(self) -> str:
        return self.message.decode(errors="replace").strip()


class Blob(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("data", ctypes.c_char_p), ("bytes", Integer))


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
        runtime.npu_load.restype, runtime.npu_run.restype = Pointer, Integer
        constants = [(n, artifact.files[f"constants/{n}"]) for n in self._manifest["constants"]]
        blobs = [Blob(n.encode(), data, len(data)) for n, data in (*binaries.items(), *constants)]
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
        # Inputs are written last, so that a call that fails changes none.
        targets = [inputs[position].detach() for position in self._manifest["updates"]]
        updates = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in targets]
        checks = torch.empty(self._manifest["checks"], dtype=torch.float32, device="cpu")
        addresses = list(map(const_data_ptr, inputs))
        addresses += [x.data_ptr() for x in (*outputs, *updates, *checks)]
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
        for target, update in zip(targets, updates, strict=True):
            target.copy_(update)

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
