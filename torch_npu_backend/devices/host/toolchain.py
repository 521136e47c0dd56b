"""Finding and running the C++ compiler."""

import contextlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_npu_backend.errors import CompileError

HOW_TO_INSTALL = (
    "install one (`apt install g++`, `dnf install gcc-c++`, or `xcode-select --install` on macOS), "
    "or set CXX to g++ or clang++"
)
# No -ffast-math: NaN, inf and -0.0 keep their meaning. Integers wrap, as PyTorch's do.
FLAGS = (
    "-std=c++17",
    "-O2",
    "-mcpu=native" if platform.machine().lower() in ("arm64", "aarch64") else "-march=native",
    "-fPIC",
    "-fvisibility=hidden",
    "-fopenmp-simd",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-pipe",
    "-w",
)
# Generated code rounds after each op as eager does, so that a * b - a * b is 0.
GENERATED_FLAGS = (*FLAGS, "-ffp-contract=off")
NATIVE_FLAGS = (*FLAGS, "-ffp-contract=fast")
CUSTOM_FLAGS = (*FLAGS[:4], "-shared")
# Neither the C++ library nor OpenMP's is needed, and leaving them out halves the time to link.
LINK_FLAGS = (
    ("-shared",)
    if sys.platform == "darwin"
    else ("-shared", "-nodefaultlibs", "-lm", "-lc", "-lgcc")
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
