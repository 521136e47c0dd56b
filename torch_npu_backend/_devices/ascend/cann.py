"""Finding CANN, Huawei's toolkit, and starting its runtime."""

import contextlib
import ctypes
import functools
import os
import re
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch_npu_backend._base.errors import DeviceError

VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")
USUAL_ROOTS = [
    f"{base}/Ascend/{name}"
    for base in ("/usr/local", "~")
    for name in ("cann", "ascend-toolkit/latest")
]
RUNTIME = "lib64/libascendcl.so"
# CANN 8.5 split the operators into libopapi_math.so and others.
LIBRARIES = (RUNTIME, "lib64/libnnopbase.so", "lib64/libopapi*.so")
REMEDY = "install CANN's toolkit and its operators, and source its set_env.sh"
ALREADY_INITIALIZED, NO_CONTEXT = 100002, 107002

# The chips that Huawei's compiler builds our kernels for, and their vector cores.
CHIPS = {
    **dict.fromkeys(("Ascend910B1", "Ascend910B2", "Ascend910B2C"), 48),
    **dict.fromkeys(("Ascend910B3", "Ascend910B4", "Ascend910B4-1"), 40),
    **dict.fromkeys(("Ascend910_9362", "Ascend910_9363", "Ascend910_9372"), 40),
    **dict.fromkeys(("Ascend910_9381", "Ascend910_9382", "Ascend910_9391", "Ascend910_9392"), 48),
}
# The compiler lacks this chip. By CANN's description, it is its twin with less memory.
TWINS = {"Ascend910_9363": "Ascend910_9362"}


@dataclass(frozen=True)
class Cann:
    root: Path

    def version(self) -> str:
        for path in sorted(self.root.glob("*/ascend_toolkit_install.info")):
            if found := re.search(r"^version=(.+)", path.read_text(errors="replace"), re.MULTILINE):
                return found[1].strip()
        return "unknown"

    def identity(self) -> str:
        status = (self.root / RUNTIME).stat()
        return f"CANN {self.version()} {self.root} {status.st_size} {status.st_mtime_ns}"


@dataclass(frozen=True, eq=False)
class Session:
    """ACL, started on the first visible device."""

    libraries: list[ctypes.CDLL]
    context: int
    chip: str
    process: int


def _roots() -> list[str]:
    return [os.environ[name] for name in VARIABLES if os.environ.get(name)] or USUAL_ROOTS


def find_cann() -> Cann | None:
    roots = (os.path.expanduser(root) for root in _roots())
    return next((Cann(Path(r).resolve()) for r in roots if os.path.isfile(f"{r}/{RUNTIME}")), None)


def open_session() -> Session:
    """Raises `DeviceError` with what is missing."""
    if (cann := find_cann()) is None:
        raise DeviceError(f"CANN's {RUNTIME} is not in {' or '.join(_roots())}; {REMEDY}")
    session = _start(cann)
    require_same_process(session)
    if session.chip not in CHIPS:
        raise DeviceError(f"the chip is {session.chip!r}, and not one of {', '.join(CHIPS)}")
    return session


def require_same_process(session: Session) -> None:
    if session.process != os.getpid():
        raise DeviceError("ACL doesn't survive a fork: start processes with the method 'spawn'")


@contextlib.contextmanager
def _keeping_context(acl: ctypes.CDLL) -> Iterator[None]:
    """As `KeptContext`, of native/cann.h, which says why."""
    previous = ctypes.c_void_p()
    _call(acl, "aclrtGetCurrentContext", ctypes.byref(previous), allowed=NO_CONTEXT)
    try:
        yield
    finally:
        if previous:
            _call(acl, "aclrtSetCurrentContext", previous)


@functools.cache
def _start(cann: Cann) -> Session:
    libraries = [library for pattern in LIBRARIES for library in _load(cann, pattern)]
    if not (cann.root / "include/acl/acl.h").is_file():
        raise DeviceError(f"CANN in {cann.root} has no include/acl/acl.h; {REMEDY}")
    acl = libraries[0]
    count, context = ctypes.c_uint32(), ctypes.c_void_p()
    try:
        acl.aclGetRecentErrMsg.restype = acl.aclrtGetSocName.restype = ctypes.c_char_p
        ours = _call(acl, "aclInit", None, allowed=ALREADY_INITIALIZED) == 0
        _call(acl, "aclrtGetDeviceCount", ctypes.byref(count))
        if not count.value:
            raise DeviceError("CANN finds no Ascend device; check the driver with `npu-smi info`")
        with _keeping_context(acl):
            _call(acl, "aclrtSetDevice", 0)
            _call(acl, "aclrtGetCurrentContext", ctypes.byref(context))
            chip = (acl.aclrtGetSocName() or b"unknown").decode(errors="replace")
    except AttributeError as error:
        raise DeviceError(f"CANN {cann.version()} lacks a function: {error}") from None
    session = Session(libraries, context.value or 0, chip, os.getpid())
    if ours:  # finalizers run in reverse at exit, so this follows those of the programs
        weakref.finalize(session, _stop, acl, session.process)
    return session


def _stop(acl: ctypes.CDLL, process: int) -> None:
    if process == os.getpid() and "torch_npu" not in sys.modules:  # which stops ACL itself
        _call(acl, "aclrtResetDevice", 0)
        _call(acl, "aclFinalize")


def _load(cann: Cann, pattern: str) -> list[ctypes.CDLL]:
    paths = sorted(cann.root.glob(pattern))
    if not paths:
        raise DeviceError(f"CANN in {cann.root} has no {pattern.replace('*', '')}; {REMEDY}")
    try:
        return [ctypes.CDLL(str(path)) for path in paths]
    except OSError as error:
        raise DeviceError(f"CANN's libraries don't load ({error}); {REMEDY}") from error


def _call(acl: ctypes.CDLL, function: str, *arguments: object, allowed: int = 0) -> int:
    status = getattr(acl, function)(*arguments)
    if status not in (0, allowed):
        detail = (acl.aclGetRecentErrMsg() or b"").decode(errors="replace")
        raise DeviceError(f"{function} returned {status}{detail and ': '}{detail}")
    return status
