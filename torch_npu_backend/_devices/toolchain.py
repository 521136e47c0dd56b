"""Finding and running the C++ compiler, and loading what it built."""

import contextlib
import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_npu_backend._errors import CompileError, DeviceError

HOW_TO_INSTALL = (
    "install one (`apt install g++`, `dnf install gcc-c++`, or `xcode-select --install` on macOS), "
    "or set CXX to g++ or clang++"
)
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_running = threading.BoundedSemaphore(CORES)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    def identity(self) -> str:
        """By its file and not by its --version, so that a warm start never runs it."""
        # In "ccache g++", the compiler is not the first word.
        paths = [Path(found).resolve() for found in map(shutil.which, self.command) if found]
        files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return f"{files} {self.command[1:]}"

    def run(self, arguments: Sequence[str | Path], folder: Path) -> None:
        command = [*self.command, *map(str, arguments)]
        with _running:
            done = subprocess.run(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        if done.returncode:
            raise CompileError(f"{shlex.join(command)} failed:\n{done.stderr[:4000]}")


def find_compiler() -> Compiler | None:
    """CXX may be a path, with spaces or not, or a command with arguments."""
    if sys.platform == "win32":
        return None
    chosen = os.environ.get("CXX", "").strip()
    candidates = [[chosen]] if chosen else [["g++"], ["clang++"], ["c++"]]
    with contextlib.suppress(ValueError):  # a path may hold a lone quote
        candidates += [shlex.split(chosen)] if chosen else []
    for name, *arguments in candidates:
        if path := shutil.which(name):
            return Compiler((os.path.abspath(path), *arguments))
    return None


def why_no_compiler() -> str:
    if sys.platform == "win32":
        return "generated CPU kernels need Linux or macOS"
    named = f" (CXX is {os.environ['CXX']!r})" if os.environ.get("CXX", "").strip() else ""
    return f"no C++ compiler was found{named}; {HOW_TO_INSTALL}"


@contextlib.contextmanager
def folder_of(files: Mapping[str, bytes]) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="npu-build-") as folder:
            for name, data in files.items():
                if not re.fullmatch(r"\w+\.(h|cpp)", name):
                    raise CompileError(f"{name!r} is not the name of a source file")
                Path(folder, name).write_bytes(data)
            yield Path(folder)
    except OSError as error:
        raise CompileError(f"can't run the C++ compiler in a temporary folder: {error}") from error


def open_library(code: bytes) -> ctypes.CDLL:
    """Loads a private copy, so what runs is what was checksummed, whatever befalls the cache."""
    try:
        with tempfile.NamedTemporaryFile(prefix="npu-", suffix=".so") as file:
            file.write(code)
            file.flush()
            return ctypes.CDLL(file.name)
    except OSError as error:
        raise DeviceError(
            f"can't load native code: {error}. If the code is for this machine, set TMPDIR to a "
            "folder with free space, on a file system that allows execution"
        ) from error
