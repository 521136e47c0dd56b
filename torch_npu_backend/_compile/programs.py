"""From a Graph to a program: shared with an equal region, read from the cache, or built."""

import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from npu_codegen.ir.graph import Graph, Origin, origins_of
from npu_codegen.ir.printer import format_graph
from npu_codegen.passes.simplify import simplify
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.carrying import offer
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.errors import CompileError, DeviceError, NpuError
from torch_npu_backend._base.float_status import note_overflow
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.report import GraphRecord, ProgramRecord
from torch_npu_backend._base.threads import side_by_side
from torch_npu_backend._compile import attempts, rescaling
from torch_npu_backend._compile.buckets import Bucket
from torch_npu_backend._compile.judge import Undecided, Wrong
from torch_npu_backend._compile.origins import Renamed, name_origins
from torch_npu_backend._compile.padding import Lowered
from torch_npu_backend._compile.remarks import remarks_on
from torch_npu_backend._compile.trial import Trial, Trials
from torch_npu_backend._devices.contract import (
    HEADROOM,
    SHORTCUTS,
    STOPGAP,
    Device,
    Executable,
    Rejected,
)
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement
from torch_npu_backend._run.padding import with_padding

log = logging.getLogger(__name__)


class OpsMustMove(Exception):
    """The device refuses a region's Graph, or its program was rejected. Some ops must leave it."""

    def __init__(
        self,
        message: str,
        key: str | None = None,
        refusals: dict[str, str] | None = None,
        in_trial: bool = False,
    ) -> None:
        super().__init__(message)
        self.key = key  # of a cached verdict. Without one or refusals, all ops leave
        self.refusals = refusals  # by the name of the ATen node, if the device can tell
        self.in_trial = in_trial


@dataclass(frozen=True, eq=False)
class Program:
    key: str
    device: str
    artifact: Artifact  # without its files once it is loaded, since they may hold the weights
    executable: Executable | None  # None in an export, which may be for a chip that is elsewhere
    example_sizes: list[int]
    graph: Graph | None = None  # only in an export, which may store the program in another form
    first: "Program | None" = None  # if this is that one, as another region uses it

    def serving(self, origins: list[Origin]) -> "Program":
        """For an equal region. The two are one in a package."""
        own, others = self.artifact.manifest["origins"], list(map(asdict, origins))
        if self.executable is None or own == others:
            return self
        names = {mine["name"]: other for mine, other in zip(own, others, strict=True)}
        artifact = Artifact(self.artifact.manifest | {"origins": others}, {})
        executable = Renamed(self.executable, names)
        return replace(self, artifact=artifact, executable=executable, first=self)


@dataclass
class Programs:
    """The programs of one ATen graph."""

    device: Device
    options: Options
    record: GraphRecord
    dump: Dump
    exports: bool = False  # whether they are stored, and not loaded
    trials: Trials | None = None
    bucket: Bucket | None = None  # on a device that needs fixed sizes
    _locks: dict[str, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))
    _shared: dict[str, Program] = field(default_factory=dict)
    _entries: list[ProgramRecord] = field(default_factory=list)  # that it has put in the report
    _withdrawn: dict[str, str] = field(default_factory=dict)  # where each came from, by its key

    def trial_of(self, region: Region, placement: Placement, lowered: Lowered) -> Trial | None:
        return Trial(region, placement, lowered, self.device, self.trials) if self.trials else None

    def obtain(
        self,
        graph: Graph,
        sizes: list[int],
        trial: Trial | None,
        notes: dict[str, Any],
        in_place: Collection[int] = (),
    ) -> Program:
        """`sizes` are those of the first call, for the report. `notes` go in the manifest.
        `in_place` has the inputs that the device is not to freeze of its own accord."""
        origins = {origin: number for number, origin in enumerate(origins_of(graph))}
        numbers = repr([origins.get(node.origin) for node in graph.nodes if node.origin])
        text = format_graph(graph) + repr(notes)
        verdict_key = cache_key(SHORTCUTS, self.options.key(), text)
        allowed = self._shortcuts_allowed(trial, verdict_key)
        device = self.device if allowed is None else self.device.with_shortcuts(allowed)
        key = cache_key(device.identity(), self.options.key(), text, numbers, repr(allowed))
        # A package can't know how much memory it will have, nor build another program.
        in_place = range(len(graph.inputs)) if self.exports else in_place
        if in_place and (other := device.reading_in_place(in_place)) is not device:
            device, key = other, cache_key(key, repr(sorted(in_place)))
        with self._locks[key]:
            if key in self._shared:
                origin, program = "shared", self._shared[key].serving(list(origins))
            else:
                origin, artifact, is_new = self._artifact(device, graph, key, trial)
                if is_new and attempts.GIVEN_UP in artifact.manifest:
                    verdict = {SHORTCUTS: artifact.manifest[SHORTCUTS]}
                    self.options.cache.put(verdict_key, Artifact(verdict, {}))
                name_origins(artifact, list(origins))
                artifact.manifest.update(notes)
                executable = self._load(artifact, key, is_new, trial.loaded if trial else None)
                kept = artifact if self.exports else Artifact(artifact.manifest, {})
                source = graph if self.exports else None
                program = Program(key, self.device.info().name, kept, executable, sizes, source)
                self._shared[key] = program
        return self._reported(program, origin, sizes)

    def recall(self, key: str, origins: list[Origin], sizes: list[int]) -> Program | None:
        """What `obtain` gave for this key in an earlier process, if the cache still has it."""
        with self._locks[key]:
            if key in self._shared:
                return self._reported(self._shared[key].serving(origins), "shared", sizes)
            if not (artifact := self.options.cache.get(key)):
                return None
            name_origins(artifact, origins)
            executable, kept = (
                self._load(artifact, key, False, None),
                Artifact(artifact.manifest, {}),
            )
            self._shared[key] = Program(key, self.device.info().name, kept, executable, sizes)
            return self._reported(self._shared[key], "cache", sizes)

    def withdraw(self) -> None:
        """The graph is to be divided again. Each program leaves the report until it is obtained."""
        while self._entries:
            self.record.programs.remove(entry := self._entries.pop())
            if entry.origin != "shared":
                self._withdrawn[entry.key] = entry.origin

    def settle(self) -> None:
        """The division is final. Lets go of the first call's tensors, and of unused programs."""
        self.trials = None
        while self._withdrawn:
            del self._shared[self._withdrawn.popitem()[0]]

    def _reported(self, program: Program, origin: str, sizes: list[int]) -> Program:
        key, manifest = program.key, program.artifact.manifest
        origin = self._withdrawn.pop(key, origin)
        workspace = program.executable.workspace_bytes(sizes) if program.executable else 0
        entry = ProgramRecord.of(key, origin, manifest, workspace, remarks_on(manifest))
        self.record.programs.append(entry)
        self._entries.append(entry)
        log.debug("program %s: %s", key, origin)
        return program

    def _shortcuts_allowed(self, trial: Trial | None, verdict_key: str) -> list[str] | None:
        """None for all. A program that is only estimated follows an earlier trial, if any."""
        if trial:
            return None if trial.trials.runs else []
        verdict = self.options.cache.get(verdict_key) if self.device.target.needs_trial else None
        return verdict.manifest[SHORTCUTS] if verdict else None

    def raise_if_exporting(self, rejected: Rejected) -> None:
        """A temporary fault may send a region to the CPU in this process, but not in a package."""
        if self.exports:
            raise DeviceError(f"the model can't be built now: {rejected}") from None

    def forget(self, program: Program) -> None:
        """Let a program be unloaded once no region holds it."""
        program = program.first or program
        self._shared = {key: other for key, other in self._shared.items() if other is not program}

    def _save(self, key: str, artifact: Artifact) -> None:
        if not artifact.manifest.get(STOPGAP):
            self.options.cache.put(key, artifact)

    def _load(
        self, artifact: Artifact, key: str, is_new: bool, tried: Executable | None
    ) -> Executable | None:
        """A new artifact is cached while it loads, since with weights in it both take seconds."""
        save = functools.partial(self._save, key, artifact)
        if not self.exports:
            offer(self.options.cache, key)
        if "rejected" in artifact.manifest:
            if is_new:
                save()
            verdict = artifact.manifest
            raise OpsMustMove(verdict["rejected"], key, in_trial=verdict["in_trial"])

        def load() -> Executable | None:
            if self.exports:
                return None
            return tried or with_padding(self.device.load(artifact), artifact.manifest)

        jobs: list[Callable[[], Any]] = [load, save] if is_new else [load]
        return side_by_side(jobs)[0]

    def _artifact(
        self, device: Device, graph: Graph, key: str, trial: Trial | None
    ) -> tuple[str, Artifact, bool]:
        """Where it came from, and whether the cache lacks it as it is now."""
        # A cached program has no stages to show, so a dump always builds.
        cached = None if self.dump.folder else self.options.cache.get(key)
        if cached and (not trial or "rejected" in cached.manifest or trial.is_settled(cached)):
            return "cache", cached, False
        dump = self.dump.part("program")
        try:
            artifact = cached or self._build(device, graph, trial, dump)
            name_origins(artifact, origins_of(graph))
            artifact = rescaling.passed(artifact, graph, trial, dump) if trial else artifact
        except Undecided as undecided:
            self._save(key, artifact)  # other inputs may decide, in another process
            if undecided.origin:
                note_overflow(undecided.origin)
            raise OpsMustMove(f"its region could pass no trial, since {undecided}") from None
        except Rejected as rejected:
            if not rejected.lasting:
                self.raise_if_exporting(rejected)
                raise OpsMustMove(str(rejected)) from None
            verdict = {"rejected": str(rejected), "in_trial": isinstance(rejected, Wrong)}
            artifact = Artifact(verdict, {})  # cached, so it is not tried again
        changes = (HEADROOM, SHORTCUTS)
        is_old = cached and all(cached.manifest.get(k) == artifact.manifest.get(k) for k in changes)
        return "cache" if is_old else "built", artifact, True

    def _build(self, device: Device, graph: Graph, trial: Trial | None, dump: Dump) -> Artifact:
        dump.write("lowered.txt", lambda: format_graph(graph, origins=True))
        try:
            simplified = simplify(graph)
            dump.write("simplified.txt", lambda: format_graph(simplified, origins=True))
            if refusals := device.graph_refusals(simplified):
                named = {node.origin.name: why for node, why in refusals.items() if node.origin}
                raise OpsMustMove(next(iter(refusals.values())), refusals=named)
            if trial and trial.trials.runs:
                return attempts.build_for_trial(trial, graph, simplified, dump)
            return attempts.build(device, graph, simplified, dump)
        except (Rejected, OpsMustMove):
            raise
        except Exception as error:
            if isinstance(error, NpuError) and not isinstance(error, CompileError):
                raise
            origins = [node.origin for node in graph.nodes if node.origin]
            start = f" that starts with {origins[0].op} at {origins[0].source}" if origins else ""
            raise CompileError(f"building the region{start} failed: {error}") from error
