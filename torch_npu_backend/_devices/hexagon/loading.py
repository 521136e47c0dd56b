"""Opens the vendor's sessions in this process: quietly, and never where a fork has broken them."""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._devices.hexagon import vendor

NOISE = re.compile(rb"^.*LIBNATIVE.*\n?", re.MULTILINE)
FORKED = (
    "the process was forked after hexagon had loaded a program, which Qualcomm's runtime doesn't "
    'survive (start workers with the method "spawn" or "forkserver")'
)

_lock = threading.RLock()
_opened: "weakref.WeakSet[Any]" = weakref.WeakSet()
_started_in: int | None = None  # the process that has the runtime's threads


def is_forked() -> bool:
    return _started_in not in (None, os.getpid())


def load(open_session: Callable[[], Any]) -> Any:
    """Calls one of `vendor`'s functions. Raises `DeviceError` with the cause."""
    global _started_in
    if is_forked():
        raise DeviceError(FORKED)
    try:
        with _lock, _without_noise():
            _started_in = os.getpid()
            _opened.add(session := open_session())
    except Exception as error:  # ONNX Runtime's errors have no narrower base
        hint = f" If it logged 'SetupBackend failed': {vendor.SETUP_ADVICE}"
        raise DeviceError(f"{error}{hint if vendor.UNASSIGNED in str(error) else ''}") from error
    return session


@contextlib.contextmanager
def _without_noise() -> Iterator[None]:
    """The library prints to descriptor 1 whatever its log level. Other threads' output is kept."""
    with tempfile.TemporaryFile() as held:
        try:
            stdout = os.dup(1)
        except OSError:  # there is no stdout to keep clean
            yield
            return
        os.dup2(held.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout, 1)
            held.seek(0)
            with open(stdout, "wb") as restored:
                restored.write(NOISE.sub(b"", held.read()))


def _abandon_sessions() -> None:
    """Closing an inherited session would crash, so each gets a reference that is never dropped."""
    global _lock
    _lock = threading.RLock()
    for session in _opened:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    if _started_in is not None:
        _skip_inherited_exit_handlers()


def _skip_inherited_exit_handlers() -> None:
    """The vendor's would wait for threads that a fork lacks. Python's own clean-up still runs.

    Handlers run last first: C's files are flushed, and then `_exit` gets the exit status.
    """
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    libc.__cxa_atexit(libc.fflush, None, None)


if sys.platform != "win32":
    # A fork waits for a load, or it would inherit a redirected stdout.
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_abandon_sessions,
    )
