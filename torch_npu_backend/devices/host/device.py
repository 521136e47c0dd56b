"""The `host` device's side of the contract."""

import functools

import torch

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.program.program import Program, assemble, format_program, schedule
from npu_codegen.render.cpp.kernels import render_kernel
from npu_codegen.render.cpp.task_code import native_units, render_units
from torch_npu_backend.artifacts.cache import Cache
from torch_npu_backend.artifacts.format import Artifact
from torch_npu_backend.devices.contract import DeviceInfo
from torch_npu_backend.devices.host.build import build_library
from torch_npu_backend.devices.host.executable import HostExecutable
from torch_npu_backend.devices.host.toolchain import CORES, find_compiler, why_no_compiler
from torch_npu_backend.dump import Dump
from torch_npu_backend.errors import CompileError
from torch_npu_backend.options import Options

FLOAT32_ONLY = ("convolution", "pool", "attention")


class HostDevice:
    min_region_size = 1
    specializes = False

    def __init__(self, options: Options) -> None:
        self._options, self._compiler = options, find_compiler()

    def info(self) -> DeviceInfo:
        reason = None if self._compiler else why_no_compiler()
        return DeviceInfo("host", reason is None, "cpu", reason)

    def check_options(self) -> list[str]:
        options = self._options
        ignored = options.changed("soc", "power", "priority", "bandwidth", "op_packages", "tune")
        unmet = {"freeze": options.freeze, "precision": options.precision == "fp16"}
        return ignored + [name for name, asked in unmet.items() if asked]

    def identity(self) -> str:
        return f"host {_cpu_features()} {self._compiler and self._compiler.identity()}"

    def refusal(self, node: Node) -> str | None:
        if node.op in FLOAT32_ONLY and node.inputs[0].dtype is not DType.f32:
            return f"{node.op} kernels work in float32, not {node.inputs[0].dtype}"
        return None

    def objections(self, graph: Graph) -> dict[Node, str]:
        return {}

    def build(self, graph: Graph, cache: Cache, dump: Dump) -> Artifact:
        if self._compiler is None:
            raise CompileError(why_no_compiler())
        program = assemble(schedule(graph), lambda kernel: render_kernel(kernel, graph.symbols))
        dump.write("program.txt", lambda: format_program(program))
        units = render_units(program, most=CORES)
        for unit in units:
            dump.write("kernels.cpp", unit.__str__)
        try:
            code = build_library(
                self._compiler, self.identity(), units, native_units(program), cache
            )
        except OSError as error:
            raise CompileError(
                f"can't run the C++ compiler in a temporary folder: {error}"
            ) from error
        constants = {f"constants/{blob.digest}": bytes(blob.data) for blob in program.constants}
        return Artifact(_manifest(program, list(constants)), {"program.so": code, **constants})

    def load(self, artifact: Artifact) -> HostExecutable:
        return HostExecutable(artifact)


def _manifest(program: Program, constants: list[str]) -> dict[str, object]:
    peak = program.memory.peak_live_bytes
    return {
        "arguments": program.inputs + program.outputs,
        "symbols": len(program.symbols),
        "constants": constants,
        "kernels": [
            {"name": entry.name, "kind": entry.kind, "launches": entry.launches}
            for entry in program.registry
        ],
        "peak_live_bytes": peak if isinstance(peak, int) else None,
    }


@functools.cache
def _cpu_features() -> str:
    """What -march=native depends on: the model and its instructions, not how many cores it has."""
    capabilities = torch.cpu.get_capabilities()
    return repr(sorted(item for item in capabilities.items() if not item[0].startswith("num_")))
