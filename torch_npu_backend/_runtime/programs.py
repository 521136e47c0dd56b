"""From a Graph to a loaded program: shared with an equal region, read from the cache, or built."""

import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from npu_codegen.ir.graph import Graph, Origin, origins_of
from npu_codegen.ir.printer import format_graph
from npu_codegen.passes.simplify import simplify
from torch_npu_backend._artifacts.format import Artifact
from torch_npu_backend._artifacts.keys import cache_key
from torch_npu_backend._devices.contract import Device, Executable, Rejected
from torch_npu_backend._dump import Dump
from torch_npu_backend._errors import CompileError, NpuError
from torch_npu_backend._options import Options
from torch_npu_backend._report import GraphRecord, ProgramRecord
from torch_npu_backend._threads import side_by_side

log = logging.getLogger(__name__)


class Unbuildable(Exception):
    """The device won't have the region as it is. Some of its ops must be placed elsewhere."""

    def __init__(self, message: str, key: str, objections: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.key = key
        self.objections = objections  # by the name of the ATen node, if the device can tell


@dataclass
class Programs:
    """The programs of one ATen graph."""

    device: Device
    options: Options
    record: GraphRecord
    dump: Dump
    load: Callable[[Artifact], Any] | None = None  # in place of the device's own
    _locks: dict[str, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))
    _shared: dict[str, tuple[Executable, dict[str, Any]]] = field(default_factory=dict)

    def obtain(self, graph: Graph, sizes: Sequence[int]) -> Executable:
        """`sizes` are those of the first call, for the report."""
        origins = {origin: number for number, origin in enumerate(origins_of(graph))}
        # A program knows the user's ops by number, so graphs with other names can share it.
        numbers = repr([origins.get(node.origin) for node in graph.nodes if node.origin])
        key = cache_key(self.device.identity(), self.options.key(), format_graph(graph), numbers)
        with self._locks[key]:
            if key in self._shared:
                origin, (executable, manifest) = "shared", self._shared[key]
            else:
                origin, artifact = self._artifact(graph, key)
                artifact.manifest["origins"] = [asdict(origin) for origin in origins]
                executable, manifest = self._load(artifact, key, origin), artifact.manifest
                self._shared[key] = executable, manifest
        workspace, peak = executable.workspace_bytes(sizes), manifest["peak_live_bytes"] or 0
        self.record.programs.append(
            ProgramRecord(
                key, origin, manifest["kernels"], workspace, peak, manifest.get("memory", [])
            )
        )
        log.debug("program %s: %s", key, origin)
        return executable

    def forget(self, executable: Executable) -> None:
        """Let a program be unloaded once no region holds it."""
        self._shared = {k: entry for k, entry in self._shared.items() if entry[0] is not executable}

    def _load(self, artifact: Artifact, key: str, origin: str) -> Executable:
        """A new artifact is cached meanwhile: with weights in it, each takes seconds."""
        save = functools.partial(self.options.cache.put, key, artifact)
        if "rejected" in artifact.manifest:
            if origin == "built":
                save()
            raise Unbuildable(artifact.manifest["rejected"], key)
        load = functools.partial(self.load or self.device.load, artifact)
        return side_by_side([load, save] if origin == "built" else [load])[0]

    def _artifact(self, graph: Graph, key: str) -> tuple[str, Artifact]:
        # A cached program has no stages to show, so a dump always builds.
        if not self.dump.folder and (artifact := self.options.cache.get(key)):
            return "cache", artifact
        dump = self.dump.part("program")
        dump.write("lowered.txt", lambda: format_graph(graph, origins=True))
        try:
            simplified = simplify(graph)
            dump.write("simplified.txt", lambda: format_graph(simplified, origins=True))
            if objections := self.device.objections(simplified):
                named = {node.origin.name: why for node, why in objections.items() if node.origin}
                raise Unbuildable(next(iter(objections.values())), key, named)
            artifact = self.device.build(simplified, dump)
            _number_origins(artifact, origins_of(graph))
        except Rejected as rejected:
            artifact = Artifact({"rejected": str(rejected)}, {})  # cached, so it is not tried again
        except Unbuildable:
            raise
        except Exception as error:
            if isinstance(error, NpuError) and not isinstance(error, CompileError):
                raise
            origins = [node.origin for node in graph.nodes if node.origin]
            start = f" that starts with {origins[0].op} at {origins[0].source}" if origins else ""
            raise CompileError(f"building the region{start} failed: {error}") from error
        return "built", artifact


def _number_origins(artifact: Artifact, origins: list[Origin]) -> None:
    """A device's tasks hold their `Origin`s, which become positions in the manifest's list."""
    numbers = {origin: number for number, origin in enumerate(origins)}
    for task in artifact.manifest.get("tasks", ()):
        task["origins"] = [numbers[origin] for origin in task["origins"]]
