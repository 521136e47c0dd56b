"""A program in this process, which is loaded again if the NPU restarts or needed its memory."""

import contextlib
import functools
import os
import shutil
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from torch_npu_backend._base.artifact import Data
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._devices.contract import Declined
from torch_npu_backend._devices.hexagon import loading, vendor
from torch_npu_backend._devices.hexagon.provider import Provider
from torch_npu_backend._devices.hexagon.scratch import scratch_folder

# A failed load costs every other program its place, so it isn't repeated on each call.
RETRY_SECONDS = 60
# A larger file is kept on disk, at the price of a descriptor.
IN_MEMORY_UP_TO_BYTES = 4 * 2**20

_lock = threading.RLock()
_sessions: "list[weakref.ref[Session]]" = []


class Session:
    def __init__(
        self, files: Mapping[str, Data | BinaryIO], provider: Provider, count: int = 1
    ) -> None:
        """`count` programs that were compiled together are loaded and unloaded as one."""
        self._provider, self._count = provider, count
        self._files: dict[str, Data | BinaryIO] = dict(files)
        self._loaded: list[Any] | None = None  # a list frees its first item last
        self._last_used = time.monotonic()
        self._failure: tuple[str, float] | None = None  # why, and when to try again
        with contextlib.suppress(Declined):  # a call will raise it
            self._obtain()

    def run(
        self, names: Sequence[str], feeds: Mapping[str, np.ndarray], place: int = 0
    ) -> list[np.ndarray]:
        """Raises `Declined` if the NPU can't run it now."""
        self._last_used = time.monotonic()
        for _ in range(2):
            try:
                return _run(self._obtain(), place, names, feeds)
            except Declined:
                raise
            except Exception as error:  # ONNX Runtime's errors have no narrower base
                self._loaded = None  # after the NPU has restarted, only a new session works
                cause = str(error)
        raise self._give_up(f"the NPU can't run its program ({cause})")

    def copy_with(self, settings: Mapping[str, str]) -> "Session":
        """The same program, loaded again with more of the provider's settings."""
        provider = replace(self._provider, settings={**self._provider.settings, **settings})
        return Session(self._files, provider, self._count)

    def _obtain(self) -> list[Any]:
        if loading.is_forked():
            raise Declined(loading.FORKED)
        if (loaded := self._loaded) is not None:
            return loaded
        with _lock:
            if self._loaded is None:
                if self._failure and time.monotonic() < self._failure[1]:
                    raise Declined(self._failure[0])
                self._loaded = self._load()
                _sessions[:] = map(weakref.ref, _loaded_sessions() | {self})
            return self._loaded

    def _load(self) -> list[Any]:
        try:
            with scratch_folder() as folder:
                self._write_files(folder)
                try:
                    return self._open(folder)
                finally:
                    self._keep_large_files(folder)
        except DeviceError as error:
            raise self._give_up(f"the NPU can't load its program ({error})") from None

    def _open(self, folder: Path) -> list[Any]:
        """Any failure may mean that the NPU's memory is full."""
        kind, settings = self._provider.kind, self._provider.settings
        opener = functools.partial(vendor.open_program, folder, kind, settings, count=self._count)
        while True:
            try:
                return [loading.load(functools.partial(opener, at)) for at in range(self._count)]
            except DeviceError:
                if not (others := _loaded_sessions()):
                    raise
            min(others, key=lambda session: session._last_used)._loaded = None

    def _write_files(self, folder: Path) -> None:
        for name, content in self._files.items():
            with (folder / name).open("wb") as file:
                if isinstance(content, Data):
                    file.write(content)
                else:
                    content.seek(0)
                    shutil.copyfileobj(content, file)

    def _keep_large_files(self, folder: Path) -> None:
        """They stay open but lose their names, so nothing is left however the process ends."""
        for name, content in self._files.items():
            if isinstance(content, Data) and len(content) > IN_MEMORY_UP_TO_BYTES:
                with contextlib.suppress(OSError):  # it can stay in memory
                    file = open(folder / name, "rb", 0, opener=_open_deletable)  # noqa: SIM115
                    weakref.finalize(self, file.close).atexit = False
                    self._files[name] = file

    def _give_up(self, reason: str) -> Declined:
        self._failure = reason, time.monotonic() + RETRY_SECONDS
        return Declined(reason)


def _run(
    programs: list[Any], place: int, names: Sequence[str], feeds: Mapping[str, np.ndarray]
) -> list[np.ndarray]:
    """All of `programs` stay loaded during the run, even if another thread gives them up."""
    return list(programs[place].run(names, feeds))


def _loaded_sessions() -> set[Session]:
    alive = filter(None, (reference() for reference in _sessions))
    return {session for session in alive if session._loaded is not None}


def _open_deletable(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_TEMPORARY", 0))  # which Windows needs


def _renew_lock() -> None:
    """Another thread may have held it at the fork."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
