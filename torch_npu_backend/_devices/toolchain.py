"""Finding and running the C++ compiler, and loading what it built."""

import contextlib
import ctypes
import functools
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

from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.errors import CompileError, DeviceError
from torch_npu_backend._base.keys import cache_key

HOW_TO_INSTALL = (
    "install one (`apt install g++`, `dnf install gcc-c++`, or `xcode-select --install` on macOS), "
    "or set CXX to g++ or clang++"
)
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_running = threading.BoundedSemaphore(CORES)
NO_CACHE = Cache(None, 0)

# What a compiler is tried on: for any code of ours, and for the CPU's kernels.
CXX17 = """#ifndef __cpp_inline_variables
#error "it is too old for C++17"
#endif
"""
VECTOR_EXTENSIONS = f"""{CXX17}#if !defined(__clang__) && __GNUC__ < 9
#error "it is too old: GCC 9 or newer is needed"
#endif
"""
# Failures that won't pass: an old release, a driver with no C++ behind it, or the stand-in that
# macOS has until its developer tools are installed.
UNFIT = re.compile(r"too old|(option|value) \S*c\+\+17|cc1plus\W.*No such|xcode-select|xcrun")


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


def find_compiler(cache: Cache = NO_CACHE, needs: str = CXX17) -> Compiler | None:
    """The first compiler that takes the source `needs`. The cache keeps the choice, so that a warm
    start runs none."""
    candidates = _candidates()
    if not candidates:
        return None
    key = cache_key("compiler", needs, *(compiler.identity() for compiler in candidates))
    if known := cache.get(key):
        return candidates[known.manifest["position"]]
    for position, compiler in enumerate(candidates):
        complaint = _complaint(compiler, compiler.identity(), needs)
        if complaint is None:
            cache.put(key, Artifact({"position": position}, {}))
            return compiler
        if _chosen() and not UNFIT.search(complaint):
            return compiler  # it was asked for and may recover, so a build shows how it fails
    return None


def why_no_compiler(needs: str = CXX17) -> str:
    if sys.platform == "win32":
        return "generated CPU kernels need Linux or macOS"
    causes = [f"CXX is {_chosen()!r}"] if _chosen() else []
    for compiler in _candidates():
        complaint = _complaint(compiler, compiler.identity(), needs)
        causes.append(f"{shlex.join(compiler.command)} is of no use: {complaint}")
    listed = f" ({'; '.join(causes)})" if causes else ""
    return f"no C++ compiler was found{listed}; {HOW_TO_INSTALL}"


def _chosen() -> str:
    return os.environ.get("CXX", "").strip()


def _candidates() -> list[Compiler]:
    """CXX may be a path, with spaces or not, or a command with arguments."""
    if sys.platform == "win32":
        return []
    chosen = _chosen()
    commands = [[chosen]] if chosen else [["g++"], ["clang++"], ["c++"]]
    with contextlib.suppress(ValueError):  # a path may hold a lone quote
        commands += [shlex.split(chosen)] if chosen else []
    found = [
        Compiler((os.path.abspath(path), *arguments))
        for name, *arguments in commands
        if (path := shutil.which(name))
    ]
    return found[:1] if chosen else found


@functools.cache
def _complaint(compiler: Compiler, identity: str, source: str) -> str | None:
    """Why the compiler can't take `source`. This writes no file, so a full disk is no verdict."""
    try:
        done = subprocess.run(
            [*compiler.command, "-std=c++17", "-fsyntax-only", "-x", "c++", "-"],
            input=source,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return str(error)
    if done.returncode <= 0:  # a signal says nothing about the compiler
        return None
    lines = done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"]
    return next(filter(UNFIT.search, lines), lines[0]).strip()[:300]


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


def build_library(
    sources: Mapping[str, bytes], arguments: Sequence[str], identity: str, cache: Cache
) -> bytes:
    """A shared library, from the cache if it is there. `identity` is all else that it depends on,
    such as a vendor's headers. The caller has made sure that there is a compiler."""
    compiler = find_compiler(cache)
    assert compiler
    key = cache_key(compiler.identity(), identity, repr(arguments), repr(sources))
    if (built := cache.get(key)) is None:
        with folder_of(sources) as folder:
            flags = ("-std=c++17", "-shared", "-fPIC", "-pthread", "-pipe", "-w")
            compiler.run([*flags, *arguments, "-o", "unit.so"], folder)
            built = Artifact({}, {"library": (folder / "unit.so").read_bytes()})
        cache.put(key, built)
    return bytes(built.files["library"])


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
