"""From an artifact of sources to native code, for this machine's chip and CANN."""

from pathlib import Path

import npu_codegen
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._devices.ascend.cann import Cann
from torch_npu_backend._devices.ascend.kernels import KernelCompiler
from torch_npu_backend._devices.toolchain import Compiler, folder_of

TASKS = "tasks.cpp"
CODEGEN = Path(npu_codegen.__file__).parent
NATIVE = CODEGEN / "targets/ascend/native"
FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-pipe", "-w")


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


def build_tasks(artifact: Artifact, compiler: Compiler, cann: Cann, cache: Cache) -> bytes:
    """This code only makes calls, so optimising it would gain nothing."""
    sources = {name: bytes(artifact.files[f"src/{name}"]) for name in (TASKS, "program.h")}
    return _build_library(TASKS, sources, "-O0", compiler, cann, cache)


def build_driver(compiler: Compiler, cann: Cann, cache: Cache) -> bytes:
    paths = sorted([*(CODEGEN / "native").iterdir(), *NATIVE.iterdir()])
    sources = {path.name: path.read_bytes() for path in paths if path.suffix in (".h", ".cpp")}
    return _build_library("library.cpp", sources, "-O1", compiler, cann, cache)


def _build_library(
    unit: str, sources: dict[str, bytes], level: str, compiler: Compiler, cann: Cann, cache: Cache
) -> bytes:
    key = cache_key(compiler.identity(), cann.identity(), repr(sources))
    if (built := cache.get(key)) is None:
        with folder_of(sources) as folder:
            include = cann.root / "include"
            compiler.run([*FLAGS, level, "-I", include, unit, "-ldl", "-o", "unit.so"], folder)
            built = Artifact({}, {"library": (folder / "unit.so").read_bytes()})
        cache.put(key, built)
    return bytes(built.files["library"])
