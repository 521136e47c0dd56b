"""Compiles and tries programs in a child process, where a crash or a hang can't hurt the caller.

A failure is a verdict on the program only if nothing else can have caused it. Others raise a
`Rejected` that isn't lasting, or `DeviceError` where the CPU would be no remedy.
"""

import errno
import os
import re
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from torch_npu_backend._base.artifact import Data
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._devices.contract import Rejected
from torch_npu_backend._devices.hexagon import processes, vendor
from torch_npu_backend._devices.hexagon.processes import Outcome
from torch_npu_backend._devices.hexagon.provider import NO_LIBRARIES, Provider
from torch_npu_backend._devices.hexagon.scratch import scratch_folder

TIME_LIMIT_SECONDS = 900

CRASHES = {"SIGSEGV", "SIGABRT", "SIGFPE", "SIGBUS", "SIGILL", "SIGTRAP"}
INTERRUPTIONS = {"SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"}
# Windows has exit codes in place of signals. Its other codes from 0xC0000000 up are crashes.
WINDOWS_SIGNALS = {
    3: "SIGABRT",
    0xC000013A: "SIGINT",
    0xC0000017: "SIGKILL",  # out of memory
    0xC000012D: "SIGKILL",  # out of room in the paging file
}
NO_MEMORY = re.compile(
    r"bad_alloc|bad allocation|MemoryError|Cannot allocate memory|[Oo]ut of memory"
    r"|Resource temporarily unavailable|Too many open files"
)
NO_ROOM = re.compile(
    r"No space left|File too large|quota exceeded|not enough space"
    r"|Failed to (open|write) context cache"
)
SPARE_BYTES = 2**16


def compile_model(model: Path, context: Path, provider: Provider) -> None:
    """Writes the context model, and its binary beside it."""
    folder = context.parent
    arguments = {"model": os.path.relpath(model, folder), "context": context.name}
    _perform("compile", arguments, folder, provider)


def compiled(model: Path, provider: Provider) -> dict[str, Data]:
    """The files of the program that is built from `model`."""
    compile_model(model, model.with_name(vendor.CONTEXT), provider)
    return _contexts_in(model.parent)


def estimate_model(model: Path, folder: Path, provider: Provider, whole: bool) -> None:
    """Fills `folder` with what the compiler says of the model's cost."""
    try:
        path = os.path.relpath(model, folder)
    except ValueError:  # it is on another drive
        path = os.path.abspath(model)
    _perform("compile_to_estimate", {"model": path, "whole": whole}, folder, provider)


def compiled_together(models: Sequence[Path], provider: Provider) -> dict[str, Data]:
    """A context model for each, and one binary with all their weights, which is known to load."""
    folder = models[0].parent
    _perform("compile_together", {"models": [model.name for model in models]}, folder, provider)
    _perform("load_together", {"count": len(models)}, folder, provider)
    return _contexts_in(folder)


def _contexts_in(folder: Path) -> dict[str, Data]:
    return {path.name: path.read_bytes() for path in sorted(folder.glob("context*"))}


def run_once(
    files: Mapping[str, Data],
    provider: Provider,
    names: Sequence[str],
    feeds: Mapping[str, np.ndarray],
) -> list[np.ndarray]:
    """Loads a built program, and returns the outputs with these names."""
    with scratch_folder() as folder:
        for name, data in files.items():
            (folder / name).write_bytes(data)
        for position, array in enumerate(feeds.values()):
            np.save(folder / f"input{position}.npy", array, allow_pickle=False)
        _perform("run", {"inputs": list(feeds), "outputs": list(names)}, folder, provider)
        return [np.load(folder / f"output{n}.npy", allow_pickle=False) for n in range(len(names))]


def _perform(action: str, arguments: dict[str, Any], folder: Path, provider: Provider) -> None:
    request = {"action": action, "folder": str(folder), "arguments": arguments | asdict(provider)}
    given = set(folder.iterdir())
    outcome = processes.ask(provider, request, TIME_LIMIT_SECONDS)
    if _deserves_another_try(outcome):
        for leftover in set(folder.iterdir()) - given:
            leftover.unlink()
        outcome = processes.ask(provider, request, TIME_LIMIT_SECONDS, fresh=True)
    if _ran_out_of_room(outcome, folder):
        raise DeviceError(
            f"hexagon can't write its temporary files in {folder.parent}; "
            "make room there, or set TMPDIR to another folder"
        )
    if not outcome.succeeded:
        raise _failure(outcome, action, provider)


def _deserves_another_try(outcome: Outcome) -> bool:
    if outcome.succeeded or outcome.timed_out:
        return False
    if not outcome.started and not outcome.fresh:  # it ended while it was idle
        return True
    if _signal(outcome) in INTERRUPTIONS or _is_unsupported(outcome):
        return False
    # It was idle for too long, or was killed, or its earlier requests may be to blame.
    return outcome.status == 0 or _signal(outcome) == "SIGKILL" or not outcome.fresh


def _ran_out_of_room(outcome: Outcome, folder: Path) -> bool:
    """The provider doesn't notice every failed write, so a success is checked too."""
    if _signal(outcome) == "SIGXFSZ" or NO_ROOM.search(f"{outcome.error} {outcome.log}"):
        return True
    try:
        with tempfile.TemporaryFile(dir=folder) as spare:
            spare.write(bytes(SPARE_BYTES))
    except OSError as error:
        return error.errno != errno.EFBIG
    return False


def _failure(outcome: Outcome, action: str, provider: Provider) -> Exception:
    compiles = action.startswith("compile")
    who = "Qualcomm's compiler" if compiles else "Qualcomm's runtime"
    ending = _signal(outcome) or f"status {outcome.status}"
    if outcome.timed_out:
        return Rejected(f"{who} took over {TIME_LIMIT_SECONDS} s", lasting=False)
    if ending in INTERRUPTIONS:
        return DeviceError(f"{who} was interrupted ({ending})")
    if ending == "SIGKILL":
        return Rejected(f"{who} was killed, perhaps for lack of memory", lasting=False)
    if NO_MEMORY.search(f"{outcome.error} {outcome.log}"):
        return Rejected(f"{who} ran out of memory or of another resource", lasting=False)
    if not outcome.started:
        last_line = outcome.log.rpartition("\n")[2] or ending
        return DeviceError(f"{NO_LIBRARIES} ({last_line}); reinstall onnxruntime-qnn")
    if cause := vendor.why_no_backend(outcome.log):
        return DeviceError(cause)
    if _is_unsupported(outcome):
        return Rejected(f"{who} doesn't support it")
    # Under a limit, an allocation that fails can look like any other failure.
    lasting = not _memory_is_limited()
    if outcome.error is not None:
        # A real NPU may be full, or restarting.
        lasting &= compiles or provider.kind != "NPU"
        message = outcome.error.rpartition(" : ")[2].strip()
        return Rejected(f"{who} failed: {message[:300]}", lasting=lasting)
    if ending in CRASHES:
        return Rejected(f"{who} crashed ({ending})", lasting=lasting)
    return Rejected(f"{who} ended unexpectedly ({ending})", lasting=False)


def _is_unsupported(outcome: Outcome) -> bool:
    return vendor.UNASSIGNED in (outcome.error or "") and not vendor.why_no_backend(outcome.log)


def _signal(outcome: Outcome) -> str | None:
    """The name of the signal that ended the child."""
    status = outcome.status or 0
    if sys.platform == "win32":
        return WINDOWS_SIGNALS.get(status, "SIGSEGV" if status >= 0xC0000000 else None)
    if "KeyboardInterrupt" in outcome.log:  # before the child had set up its signals
        return "SIGINT"
    return next((known.name for known in signal.Signals if known == -status), None)


def _memory_is_limited() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)
