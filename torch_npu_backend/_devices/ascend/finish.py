"""From an artifact of sources to native code, for this machine's chip and CANN."""

from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._devices.ascend.cann import Cann
from torch_npu_backend._devices.ascend.kernels import KernelCompiler
from torch_npu_backend._devices.toolchain import Compiler, folder_of

TASKS, RUNTIME = "tasks.cpp", "runtime.cpp"
# This code only makes calls, so optimising it would gain nothing.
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


def sources_of(artifact: Artifact, unit: str) -> tuple[tuple[str, bytes], ...]:
    """`unit`, and then the headers."""
    names = [f"src/{unit}", *(name for name in artifact.files if name.endswith(".h"))]
    return tuple((name.removeprefix("src/"), bytes(artifact.files[name])) for name in names)


def build_library(
    sources: tuple[tuple[str, bytes], ...], compiler: Compiler, cann: Cann, cache: Cache
) -> bytes:
    key = cache_key(compiler.identity(), cann.identity(), repr(sources))
    if (built := cache.get(key)) is None:
        with folder_of(dict(sources)) as folder:
            unit, include = sources[0][0], cann.root / "include"
            compiler.run([*FLAGS, "-I", include, unit, "-ldl", "-o", "unit.so"], folder)
            built = Artifact({}, {"library": (folder / "unit.so").read_bytes()})
        cache.put(key, built)
    return bytes(built.files["library"])
