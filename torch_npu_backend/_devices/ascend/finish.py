"""From an artifact of sources to native code, for this machine's chip and CANN."""

from pathlib import Path

import npu_codegen
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._devices.ascend.cann import Cann
from torch_npu_backend._devices.ascend.kernels import KernelCompiler
from torch_npu_backend._devices.toolchain import build_library

TASKS = "tasks.cpp"
CODEGEN = Path(npu_codegen.__file__).parent
NATIVE = CODEGEN / "targets/ascend/native"


def build_binaries(
    artifact: Artifact, compiler: KernelCompiler, chip: str, cache: Cache
) -> dict[str, bytes]:
    names = artifact.manifest["binaries"]
    texts = {name: str(artifact.files[f"kernels/{name}.mlir"], "ascii") for name in names}
    verdicts = compiler.compile(texts.values(), chip, cache)
    for name, text in texts.items():
        if rejection := verdicts[text].rejection:
            raise DeviceError(
                f"this machine's {compiler.path} rejects the kernel {name}: {rejection}. "
                "Export the model again here, and aclnn ops will run what it rejects"
            )
    return {name: verdicts[text].binary for name, text in texts.items()}


def build_tasks(artifact: Artifact, cann: Cann, cache: Cache) -> bytes:
    """This code only makes calls, so optimising it would gain nothing."""
    sources = {name: bytes(artifact.files[f"src/{name}"]) for name in (TASKS, "program.h")}
    return _build_library(TASKS, sources, "-O0", cann, cache)


def build_driver(cann: Cann, cache: Cache) -> bytes:
    paths = sorted([*(CODEGEN / "native").iterdir(), *NATIVE.iterdir()])
    sources = {path.name: path.read_bytes() for path in paths if path.suffix in (".h", ".cpp")}
    return _build_library("library.cpp", sources, "-O1", cann, cache)


def _build_library(
    unit: str, sources: dict[str, bytes], level: str, cann: Cann, cache: Cache
) -> bytes:
    arguments = ["-fvisibility=hidden", level, f"-I{cann.root / 'include'}", unit, "-ldl"]
    return build_library(sources, arguments, cann.identity(), cache)
