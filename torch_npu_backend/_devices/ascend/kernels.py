"""Running `bishengir-compile`, Huawei's compiler of MLIR kernels."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.errors import CompileError
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.notices import progress
from torch_npu_backend._base.threads import side_by_side
from torch_npu_backend._devices.ascend.cann import CHIPS, TWINS, Cann
from torch_npu_backend._devices.toolchain import CORES, Compiler

NAME = "bishengir-compile"
NO_COMPILER = (
    f"Huawei's {NAME} was not found; it comes with CANN, or with the ascend extra: "
    'pip install "torch-npu-backend[ascend]"'
)
CANN_FOLDERS = ("bin", "tools/bishengir/bin", "compiler/bishengir/bin")
TIME_LIMIT_SECONDS = 120
INTERRUPTIONS = (1, 2, 3, 9, 15)  # SIGHUP, SIGINT, SIGQUIT, SIGKILL and SIGTERM

# The flags that torch_npu builds with.
FLAGS = ("--enable-hfusion-compile=true", "--enable-bin-relocation=0")
# Without this, a kernel stores its result twice. Not every release has it.
STORE_ONCE = "--disable-auto-cv-work-space-manage=true"
# Its estimate of a kernel's buffers can be short. Each of these makes the tiles smaller.
SMALLER_TILES = [f"--hfusion-max-buffer-count-tuning={extra}" for extra in (2, 8, 32)]
# Its last step is `hivmc`, which only CANN has. This says that all the steps before that passed.
REACHED_HIVMC = "External hivmc run fails"


@dataclass(frozen=True)
class Verdict:
    rejection: str | None = None
    binary: bytes = b""  # there is none without CANN
    lasting: bool = True  # False if the rejection says nothing about the kernel


class _Unfinished(Exception):
    """The compiler was killed, or ran out of time. Unlike a verdict, this is not remembered."""


@dataclass(frozen=True)
class KernelCompiler:
    path: str
    cann: Cann | None

    def identity(self) -> str:
        return f"{Compiler((self.path,)).identity()} {self.cann and self.cann.identity()}"

    def version(self) -> str:
        done = subprocess.run([self.path, "--version"], capture_output=True, errors="replace")
        return (done.stdout or done.stderr).strip().partition("\n")[0]

    def compile(self, texts: Iterable[str], chip: str, cache: Cache) -> dict[str, Verdict]:
        identity, texts = self.identity(), list(texts)

        def verdict_on(text: str) -> Verdict:
            key = cache_key(identity, chip, text)
            if known := cache.get(key):
                return Verdict(None, bytes(known.files["kernel.o"]))
            try:
                verdict = _compile(self, identity, chip, text)
            except _Unfinished as reason:
                return Verdict(str(reason), lasting=False)
            if verdict.rejection is None:  # a rejection may be due to this process's environment
                cache.put(key, Artifact({}, {"kernel.o": verdict.binary}))
            return verdict

        jobs = [functools.partial(verdict_on, text) for text in texts]
        with progress("building kernels", len(jobs)) as bar:
            return dict(zip(texts, side_by_side(jobs, CORES, bar.update), strict=True))


def find_kernel_compiler(cann: Cann | None) -> KernelCompiler | None:
    """CANN's own comes first, since it matches CANN's `hivmc`."""
    path = shutil.which(NAME, path=_search_path(cann)) if cann else None
    if path is None and (wheel := importlib.util.find_spec("ascendnpuir")) and wheel.origin:
        path = shutil.which(NAME, path=Path(wheel.origin).with_name("bin"))
    return KernelCompiler(path, cann) if path else None


def _search_path(cann: Cann | None) -> str:
    own = [str(cann.root / folder) for folder in CANN_FOLDERS] if cann else []
    return os.pathsep.join([*own, os.environ.get("PATH", os.defpath)])


@functools.lru_cache(maxsize=1024)  # building asks for the verdict, and loading for the binary
def _compile(compiler: KernelCompiler, identity: str, chip: str, text: str) -> Verdict:
    command = [compiler.path, "kernel.mlir", "-o", "kernel", *FLAGS, STORE_ONCE]
    command += [f"--target={TWINS.get(chip, chip)}", f"--block-dim={CHIPS[chip]}"]
    try:
        with tempfile.TemporaryDirectory(prefix="npu-build-") as folder:
            Path(folder, "kernel.mlir").write_text(text, encoding="ascii")
            status, errors = _run(command, folder, compiler.cann)
            if "Unknown command line argument" in errors:
                command.remove(STORE_ONCE)
                status, errors = _run(command, folder, compiler.cann)
            for flag in SMALLER_TILES:
                if "ub overflow" in errors and status and REACHED_HIVMC not in errors:
                    status, errors = _run([*command, flag], folder, compiler.cann)
            made = [path for path in Path(folder).glob("kernel*") if path.suffix in ("", ".o")]
            if status == 0 and made:
                return Verdict(None, made[0].read_bytes())
    except subprocess.TimeoutExpired:
        raise _Unfinished(f"it took over {TIME_LIMIT_SECONDS} s") from None
    except OSError as error:
        raise CompileError(f"can't run {compiler.path} in a temporary folder: {error}") from error
    if compiler.cann is None and REACHED_HIVMC in errors:
        return Verdict()
    complaints = re.findall(r"(?:error:|\[ERROR\]) (?!Failed to run)(.*)", errors)
    if compiler.cann is None:
        complaints = [line for line in complaints if "hivmc" not in line]
    return Verdict(complaints[0].strip()[:300] if complaints else f"it ended with status {status}")


def _run(command: list[str], folder: str, cann: Cann | None) -> tuple[int, str]:
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"PATH": _search_path(cann), "TMPDIR": folder},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=TIME_LIMIT_SECONDS,
    )
    if -done.returncode in INTERRUPTIONS:
        raise _Unfinished(f"it was interrupted by signal {-done.returncode}")
    return done.returncode, done.stderr
