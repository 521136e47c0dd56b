"""A pool of child processes, kept between requests: starting one costs more than a small build."""

import atexit
import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._devices.hexagon import worker
from torch_npu_backend._devices.hexagon.provider import Provider

# -P keeps the script's folder, with its common module names, off the child's path.
COMMAND = [sys.executable, "-P", worker.__file__]
# The compiler allocates and frees each weight several times over. This has glibc reuse that memory,
# in large pages, which spares a quarter of the child's time. Other systems ignore it.
MALLOC_TUNABLES = (
    f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**33}"
    f":glibc.malloc.top_pad={2**24}"
)
IDLE_SECONDS = 10.0
# Only ending a child gives its memory back. Where that can't be measured, its time stands in.
KEPT_UP_TO_BYTES = 512 * 2**20
KEPT_UP_TO_SECONDS = 3.0
LOG_LINES = 200


@dataclass(frozen=True)
class Outcome:
    """What became of a request."""

    started: bool  # whether the child got as far as reading it
    fresh: bool  # whether it was the child's first
    log: str  # what the child printed meanwhile
    error: str | None = None  # the exception that it ended in
    status: int | None = None  # the child's exit status, if it died
    timed_out: bool = False

    @property
    def succeeded(self) -> bool:
        return self.error is None and self.status is None and not self.timed_out


class Child:
    def __init__(self, provider: Provider) -> None:
        self.provider = provider  # it serves no other, since the libraries may keep settings
        self.fresh = True
        self.reusable = True
        self._log: deque[str] = deque(maxlen=LOG_LINES)
        self._replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        spawned: queue.SimpleQueue[subprocess.Popen[bytes] | Exception] = queue.SimpleQueue()
        threading.Thread(
            target=self._attend, args=(spawned,), name="npu-child", daemon=True
        ).start()
        if isinstance(process := spawned.get(), Exception):
            raise DeviceError(f"Qualcomm's compiler can't be started: {process}") from process
        self.process = process

    def _attend(self, spawned: "queue.SimpleQueue[subprocess.Popen[bytes] | Exception]") -> None:
        """Linux kills the child when the thread that started it ends, so this one outlasts it."""
        try:
            process = _spawn()
        except Exception as error:
            spawned.put(error)
            return
        with process:
            _running.add(process)
            spawned.put(process)
            for line in _lines(process):
                if line.startswith(worker.MARK):
                    self._replies.put(json.loads(line.removeprefix(worker.MARK)))
                elif line:
                    self._log.append(line)
            self.reusable = False
        _running.discard(process)
        self._replies.put({"status": process.returncode})

    def ask(self, request: dict[str, Any], time_limit: float) -> Outcome:
        assert self.process.stdin
        fresh, self.fresh, started = self.fresh, False, False
        if not fresh:
            self._log.clear()
        with contextlib.suppress(OSError, ValueError):  # it has ended, as its reply will say
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
        try:
            reply = self._replies.get(timeout=time_limit)
            start = time.monotonic()
            if started := "started" in reply:
                reply = self._replies.get(timeout=time_limit)
        except queue.Empty:
            return Outcome(started, fresh, "", timed_out=True)
        if peak := reply.get("peak_bytes"):
            self.reusable &= peak <= KEPT_UP_TO_BYTES
        else:
            self.reusable &= time.monotonic() - start <= KEPT_UP_TO_SECONDS
        log = "\n".join(self._log.copy())
        return Outcome(started, fresh, log, reply.get("error"), reply.get("status"))

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


_lock = threading.Lock()
_idle: list[Child] = []
_running: "set[subprocess.Popen[bytes]]" = set()


def ask(
    provider: Provider, request: dict[str, Any], time_limit: float, fresh: bool = False
) -> Outcome:
    child = _take(provider, fresh) or Child(provider)
    keep = False
    try:
        outcome = child.ask(request, time_limit)
        # An op package's library may have been rebuilt by the next request.
        keep = outcome.succeeded and child.reusable and "op_packages" not in provider.settings
        return outcome
    finally:
        if keep:
            _put_back(child)
        else:
            child.end()


def start_early(provider: Provider) -> None:
    """Have a child load the vendor's libraries while its request is being prepared."""
    _put_back(_take(provider, fresh=False) or Child(provider))


def _take(provider: Provider, fresh: bool) -> Child | None:
    with _lock:
        _idle[:] = [child for child in _idle if child.reusable]
        for child in reversed(_idle):
            if child.provider == provider and (child.fresh or not fresh):
                _idle.remove(child)
                return child
    return None


def _put_back(child: Child) -> None:
    with _lock:
        _idle.append(child)


def _spawn() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [*COMMAND, str(IDLE_SECONDS), *map(os.path.abspath, sys.path)],
        env={"GLIBC_TUNABLES": MALLOC_TUNABLES, **os.environ},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,  # a buffer has a lock, which a fork could inherit while it is held
    )


def _lines(process: "subprocess.Popen[bytes]") -> Iterator[str]:
    assert process.stdout
    rest = b""
    while chunk := process.stdout.read(2**16):
        # On Windows ONNX Runtime logs in UTF-16.
        *lines, rest = (rest + chunk.replace(b"\0", b"")).split(b"\n")
        yield from (line.decode(errors="replace").strip() for line in lines)
    yield rest.decode(errors="replace").strip()


@atexit.register
def end_all() -> None:
    with _lock:
        _idle.clear()
    for process in _running.copy():
        process.kill()
        process.wait()


def _disown() -> None:
    """After a fork, the children are still the parent's."""
    global _lock
    _lock = threading.Lock()
    _idle.clear()
    for process in _running:
        process.returncode = 0  # so nothing here signals it or waits for it
        for pipe in filter(None, (process.stdin, process.stdout)):
            pipe.close()
    _running.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown)
