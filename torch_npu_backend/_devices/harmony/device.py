"""The `harmony` device's side of the contract. No phone runs PyTorch, so here it is the CPU."""

import importlib.util
from collections.abc import Sequence

from npu_codegen.ir.dtypes import FLOATS, INTEGERS
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.targets.harmony.target import TARGET
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._devices.contract import Deployment, Device, DeviceInfo
from torch_npu_backend._devices.harmony import runtime

LARGEST_UNSIGNED = 200 * 2**20


class HarmonyDevice(Device):
    target = TARGET

    def info(self) -> DeviceInfo:
        reason = runtime.why_absent(self.options.cache) or self.why_no_build()
        return DeviceInfo("harmony", reason is None, "cpu", reason)

    def why_no_build(self) -> str | None:
        found = importlib.util.find_spec("flatbuffers")
        return None if found else 'it needs flatbuffers: pip install "torch-npu-backend[harmony]"'

    def identity(self) -> str:
        return f"harmony {'on the CPU runtime' if self.info().available else 'untried'}"

    def refusal(self, node: Node) -> str | None:
        if node.op == "cast" and node.dtype in INTEGERS and node.inputs[0].dtype in FLOATS:
            return "nothing keeps a float within the NPU's int32"
        return super().refusal(node)

    def graph_refusals(self, graph: Graph) -> dict[Node, str]:
        from torch_npu_backend._devices.harmony import build  # loading needs no compiler

        return build.rounding_state(graph) or build.refusals(build.prepare(graph))

    def build(self, graph: Graph, dump: Dump) -> Artifact:
        from torch_npu_backend._devices.harmony import build

        return build.build(graph, dump, watched=self.options.precision != "fp16")

    def load(self, artifact: Artifact) -> runtime.HarmonyExecutable:
        return runtime.HarmonyExecutable(artifact, self.options.cache)

    def for_package(self, built: Sequence[tuple[Graph, Artifact]], helps: bool) -> list[Artifact]:
        if reason := self.info().reason:
            warn_once("harmony untried", f"the .ms files were not tried, because {reason}")
        if (size := max(len(a.files[runtime.MODEL]) for _, a in built)) > LARGEST_UNSIGNED:
            warn_once(
                "harmony size",
                f"a .ms file has {size >> 20} MiB. Over 200, a phone's NPU may refuse it, and its "
                'CPU then runs it. precision="fp16" or the scheme "w8a8" makes it smaller',
            )
        return super().for_package(built, helps)

    def deploy(self, programs: Sequence[Artifact], name: str) -> Deployment:
        from torch_npu_backend._devices.harmony.deploy import deployment

        return deployment(programs, self.options)
