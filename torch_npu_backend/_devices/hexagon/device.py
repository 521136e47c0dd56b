"""The `hexagon` device's side of the contract.

Loading a package needs no compiler, so that is imported by the methods that use it.
"""

import copy
import functools
import hashlib
import importlib.util
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from npu_codegen.errors import Unsupported
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.targets.hexagon.form import SHORTCUTS, Form
from npu_codegen.targets.hexagon.target import TARGET
from torch_npu_backend._base.artifact import Artifact, Data
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.options import Options
from torch_npu_backend._devices.contract import Deployment, Device, DeviceInfo, Imitation
from torch_npu_backend._devices.hexagon import child, estimate, probe, provider, vendor
from torch_npu_backend._devices.hexagon.executable import HexagonExecutable
from torch_npu_backend._devices.hexagon.finish import SHARED, Finisher
from torch_npu_backend._devices.hexagon.foreign import ContextModel, is_context_model
from torch_npu_backend._devices.hexagon.libraries import libraries
from torch_npu_backend._devices.hexagon.session import Session
from torch_npu_backend._devices.hexagon.timing import OpTimer


class HexagonDevice(Device):
    target = TARGET
    loads_apart = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._info = provider.discover()
        self._form = Form(options.precision != "fp16", shortcuts=SHORTCUTS, tiled=True)
        self._shared: dict[str, Session] = {}  # of the programs that were compiled together
        self._sharing = threading.Lock()
        self._estimates = False

    @functools.cached_property
    def _provider(self) -> provider.Provider:
        return provider.choose_provider(self.options, self._info.mode)

    @functools.cached_property
    def _finisher(self) -> Finisher:
        # The emulator can't load a binary whose programs share their weights.
        shares = self._info.mode == "hardware"
        return Finisher(self._provider, self.identity(), self.options.cache, shares)

    def info(self) -> DeviceInfo:
        return self._info

    def check_options(self) -> list[str]:
        provider.choose_provider(self.options, self._info.mode)
        unwatched = [] if self._form.watched else self.options.changed("check_overflow")
        return super().check_options() + unwatched

    def why_broken(self) -> str | None:
        if reason := self._info.reason:
            return reason if reason.startswith(provider.NO_LIBRARIES) else None
        return probe.why_broken(self._provider, self.identity(), self.options.cache)

    def identity(self) -> str:
        # A binary loads without complaint on a chip that it was not built for.
        chip = self._provider.settings.get("soc_model", "")
        if self._info.mode == "hardware" and self._info.available:
            chip += provider.detected_chip()  # a trial's verdict is for the chip that ran it
        libraries = map(provider.package_library, self.options.op_packages)
        packages = [hashlib.sha256(library.read_bytes()).hexdigest() for library in libraries]
        mode = "estimate" if self._estimates else self._info.mode
        return f"hexagon {mode} {chip} {provider.vendor_versions()} {packages}"

    def refusal(self, node: Node) -> str | None:
        from npu_codegen.targets.hexagon.refusals import float16_refusal

        return float16_refusal(node) or super().refusal(node)

    def graph_refusals(self, graph: Graph) -> dict[Node, str]:
        from npu_codegen.passes.updates import rounding_state
        from npu_codegen.targets.hexagon.graph_refusals import graph_refusals
        from npu_codegen.targets.hexagon.legalize import prepare

        return rounding_state(graph) or graph_refusals(prepare(graph).graph, self._form.watched)

    def build(self, graph: Graph, dump: Dump, guarded: bool = False) -> Artifact:
        from torch_npu_backend._devices.hexagon.build import build

        forms = [self._form]
        if guarded:
            forms = [replace(self._form, shortcuts=(), tiled=False, guarded=True)]
        elif self.options.tune:
            forms.append(replace(self._form, tiled=False))
        return build(graph, self._provider, dump, forms, self._estimates)

    def build_guarded(self, graph: Graph, dump: Dump) -> Artifact:
        return self.build(graph, dump, guarded=True)

    def for_package(self, built: Sequence[tuple[Graph, Artifact]], helps: bool) -> list[Artifact]:
        from torch_npu_backend._devices.hexagon.sources import for_package

        return for_package(built, self._finisher, self.options.tune)

    def finish(self, unfinished: Mapping[int, Artifact], wanted: int) -> dict[int, Artifact]:
        return self._finisher.finish(unfinished, wanted)

    def deploy(self, programs: Sequence[Artifact], name: str) -> Deployment:
        if not importlib.util.find_spec("onnx"):
            raise Unsupported(f"{provider.NO_EXTRA}, or at least onnx")
        from torch_npu_backend._devices.hexagon.deploy import deployment

        return deployment(programs, self.options)

    def libraries(self, folder: Path | None) -> Mapping[str, Data]:
        return libraries(folder)

    def shortcuts(self) -> Mapping[str, Imitation | None]:
        from torch_npu_backend._devices.hexagon.imitations import IMITATIONS

        return {name: IMITATIONS.get(name) for name in self._form.shortcuts}

    def with_shortcuts(self, names: Sequence[str]) -> "HexagonDevice":
        return self._with(replace(self._form, shortcuts=tuple(names)))

    def with_headroom(self, bits: int) -> "HexagonDevice":
        return self._with(replace(self._form, headroom=bits))

    def _with(self, form: Form) -> "HexagonDevice":
        device = copy.copy(self)
        device._form = form
        return device

    def for_estimates(self) -> tuple[str, "HexagonDevice"]:
        device = copy.copy(self)
        device._estimates = True
        return estimate.CHIP, device

    def load(self, artifact: Artifact) -> HexagonExecutable:
        if not (shared := artifact.manifest.get(SHARED)):
            own, mode = Session(artifact.files, self._provider), self._info.mode
            # The emulator counts cycles too, but they only follow this CPU's time.
            timer = OpTimer(own, artifact.manifest) if mode == "hardware" else None
            return HexagonExecutable(artifact, own.run, mode, timer)
        with self._sharing:
            if not (session := self._shared.get(shared["key"])):
                session = Session(artifact.files, self._provider, shared["count"])
                self._shared[shared["key"]] = session
        run_one = functools.partial(session.run, place=shared["place"])
        return HexagonExecutable(artifact, run_one, self._info.mode)

    def load_apart(self, artifact: Artifact) -> HexagonExecutable:
        files = dict(artifact.files)
        if shared := artifact.manifest.get(SHARED):
            files[vendor.CONTEXT] = files[vendor.shared_context(shared["place"])]
        run = functools.partial(child.run_once, files, self._provider)
        return HexagonExecutable(artifact, run, self._info.mode)

    def load_foreign(self, path: Path) -> ContextModel | None:
        if not is_context_model(path):
            return None
        if not self._info.available:
            raise DeviceError(f"{path} is for hexagon, which is unavailable: {self._info.reason}")
        return ContextModel(path, self._provider)
