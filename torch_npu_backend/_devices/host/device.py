"""The `host` device's side of the contract."""

import copy
import functools
import hashlib
import platform
import sys
from collections.abc import Callable, Collection, Sequence

import torch

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, Origin
from npu_codegen.targets.target import Target
from torch_npu_backend._base.artifact import Artifact, Data
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.errors import CompileError, DeviceError
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.threads import side_by_side
from torch_npu_backend._devices.contract import Deployment, Device, DeviceInfo
from torch_npu_backend._devices.host.build import build_custom_kernel, build_library
from torch_npu_backend._devices.host.executable import HostExecutable
from torch_npu_backend._devices.host.manifest import (
    LIBRARY,
    PREPARATION,
    SOURCES,
    files_in,
    preparation_of,
)
from torch_npu_backend._devices.host.tuning import Tuner
from torch_npu_backend._devices.toolchain import (
    VECTOR_EXTENSIONS,
    Compiler,
    find_compiler,
    why_no_compiler,
)

FLOAT32_ONLY = ("convolution", "window_product", "pool", "attention", "attention_backward")


class HostDevice(Device):
    target = Target(schemes=None, options=frozenset({"streams", "check_overflow", "tune"}))
    _in_place: Collection[int] = ()

    @functools.cached_property
    def _compiler(self) -> Compiler | None:
        return find_compiler(self.options.cache, VECTOR_EXTENSIONS)

    def info(self) -> DeviceInfo:
        reason = None if self._compiler else why_no_compiler(VECTOR_EXTENSIONS)
        return DeviceInfo("host", reason is None, "cpu", reason)

    def check_options(self) -> list[str]:
        unmet = self.options.precision == "fp16" and self.options.freeze is False
        return super().check_options() + ["precision"] * unmet

    def peak_rates(self, threads: int) -> dict[str, float] | None:
        from torch_npu_backend._devices.host.limits import known_limits

        return known_limits(threads)

    def identity(self) -> str:
        return f"host {_machine()} {self._compiler and self._compiler.identity()}"

    def refusal(self, node: Node) -> str | None:
        if node.op in FLOAT32_ONLY and node.inputs[0].dtype is not DType.f32:
            return f"{node.op} kernels work in float32, not {node.inputs[0].dtype}"
        return None

    def build(self, graph: Graph, dump: Dump) -> Artifact:
        # Imported here, so that loading a package needs none of the compiler.
        from torch_npu_backend._devices.host.generate import generate

        return self._compiled(generate(graph, self.options, self._in_place, dump))

    def reading_in_place(self, positions: Collection[int]) -> "HostDevice":
        device = copy.copy(self)
        device._in_place = positions
        return device

    def load(self, artifact: Artifact) -> HostExecutable:
        if artifact.manifest["machine"] != _machine():
            artifact = self._rebuilt(artifact)
        tuner = Tuner(self.options.cache, self.identity()) if self.options.tune else None
        return HostExecutable(artifact, tuner)

    def for_package(self, built: Sequence[tuple[Graph, Artifact]], helps: bool) -> list[Artifact]:
        """An NPU's package is for another machine, so it gets only the sources."""
        return [self._as_sources(artifact) if helps else artifact for _, artifact in built]

    def deploy(self, programs: Sequence[Artifact], name: str) -> Deployment:
        from torch_npu_backend._devices.host.deploy import deployment

        return deployment(programs, name)

    def needing_pytorch(self, artifact: Artifact) -> list[Origin]:
        manifest, preparation = artifact.manifest, preparation_of(artifact)
        tasks = [task for task in manifest["tasks"] if task["kind"] == "aicpu"]
        found = [Origin(**manifest["origins"][at]) for task in tasks for at in task["origins"][-1:]]
        if not all(task["origins"] for task in tasks):
            found.append(Origin("an op on weights alone", "a line that freeze=False would show"))
        return found + (self.needing_pytorch(preparation) if preparation else [])

    def _as_sources(self, artifact: Artifact) -> Artifact:
        custom = [entry["file"] for entry in artifact.manifest["constants"] if "source" in entry]
        code = {LIBRARY, PREPARATION + LIBRARY, *custom}
        files = {name: data for name, data in artifact.files.items() if name not in code}
        sources = Artifact(artifact.manifest | {"machine": None}, files)
        # Loading the package on this machine then builds nothing.
        self.options.cache.put(self._rebuilt_key(sources), Artifact({}, artifact.files))
        return sources

    def _rebuilt_key(self, artifact: Artifact) -> str:
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in artifact.files.items()}
        return cache_key(self.identity(), repr(sorted(digests.items())))

    def _rebuilt(self, artifact: Artifact) -> Artifact:
        """A package's program for this machine: its own may hold instructions that ours lacks."""
        if self._compiler is None:
            reason = why_no_compiler(VECTOR_EXTENSIONS)
            raise DeviceError(f"the program was built for another kind of machine, and {reason}")
        cache, key = self.options.cache, self._rebuilt_key(artifact)
        if (rebuilt := cache.get(key)) is None:
            rebuilt = Artifact({}, self._compiled(artifact).files)
            cache.put(key, rebuilt)
        return Artifact(artifact.manifest, rebuilt.files)

    def _compiled(self, artifact: Artifact) -> Artifact:
        if self._compiler is None:
            raise CompileError(why_no_compiler(VECTOR_EXTENSIONS))
        files, sources = dict(artifact.files), files_in(artifact, SOURCES)
        preparation, cache = preparation_of(artifact), self.options.cache
        jobs: dict[str, Callable[[], Data]] = {
            LIBRARY: functools.partial(
                build_library, self._compiler, self.identity(), sources, cache
            )
        }
        if preparation:
            jobs[PREPARATION + LIBRARY] = lambda: self._compiled(preparation).files[LIBRARY]
        files.update(zip(jobs, side_by_side(jobs.values()), strict=True))
        for constant in artifact.manifest["constants"]:
            if "source" in constant:
                files[constant["file"]] = build_custom_kernel(
                    self._compiler, bytes(files[constant["source"]])
                )
        return Artifact(artifact.manifest | {"machine": _machine()}, files)


@functools.cache
def _machine() -> str:
    """What built code depends on: the system, and the CPU's instructions, but not its size."""
    capabilities = torch.cpu.get_capabilities()
    features = sorted(name for name, present in capabilities.items() if present is True)
    system = [sys.platform, platform.machine(), *platform.libc_ver()]
    return " ".join([*system, str(capabilities.get("cpu_name")), *features])
