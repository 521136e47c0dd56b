"""Caches the Plan of a stored trace, and which program each of its regions takes.

A warm start then places and lowers nothing. The ATen graph is read only if a call needs more: a
program for new sizes, or PyTorch's own run of a region.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import sympy
from torch import fx

from npu_codegen.errors import Unsupported
from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.carrying import offer
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.report import Fallback
from torch_npu_backend._compile.dividing import Division
from torch_npu_backend._compile.job import Job
from torch_npu_backend._compile.parts import Built, Part
from torch_npu_backend._compile.programs import Programs
from torch_npu_backend._frontend.capture import AtenGraph
from torch_npu_backend._frontend.freeze import mark_weights
from torch_npu_backend._frontend.ops import custom
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Place, Placement
from torch_npu_backend._frontend.symbols import Symbols, by_name, find_sources
from torch_npu_backend._run.expressions import Expr, Json, evaluate
from torch_npu_backend._run.plan import Launch, Plan
from torch_npu_backend._run.typed_json import from_json, to_json


@dataclass(frozen=True)
class StoredGraph:
    digest: str  # of the ATen graph, and the names of its modules
    symbols: Mapping[str, sympy.Symbol]
    read: Callable[[], AtenGraph]


@dataclass(frozen=True)
class Outline:
    """A divided graph: its plan, and what the report says of it."""

    plan: Plan
    regions: int
    ops: dict[str, int]
    placed: Json  # rows of a module, an op, a place and a count
    fallbacks: list[Fallback]

    @staticmethod
    def of(division: Division, plan: Plan) -> "Outline":
        placement = division.placement
        placed = [[*key, count] for key, count in placement.by_module().items()]
        return Outline(plan, division.regions, placement.counts(), placed, division.fallbacks)

    def by_module(self) -> Counter[tuple[str, str, str]]:
        return Counter({(module, op, place): count for module, op, place, count in self.placed})


@dataclass(frozen=True)
class _Choice:
    """A `Built`, with its program as the key of that."""

    program: str | None
    origins: Json  # as in the program's manifest
    sizes: list[Expr]
    overflow_origins: list[Origin] | None


class PlanCache:
    """Of one graph, on a device whose programs hold no weights and need no trial."""

    def __init__(self, job: Job, stored: StoredGraph) -> None:
        self.cache, self._job, self._stored = job.options.cache, job, stored
        options = replace(job.options, cache_dir=None, cache_max_bytes=0)
        self.key = cache_key(
            "plan", stored.digest, job.device.identity(), repr(options), _kernels()
        )
        self._cuts: Json = None
        self._lock = threading.Lock()

    def recall(self) -> tuple[Outline, list[Part]] | None:
        if not (artifact := self.cache.get(self.key)):
            return None
        offer(self.cache, self.key)
        job, outline = self._job, from_json(Outline, artifact.manifest["outline"])
        self._cuts = artifact.manifest
        programs = Programs(job.device, job.options, job.record, job.dump)
        launches = [step for step in outline.plan.steps if isinstance(step, Launch)]
        return outline, [
            _CachedPart(
                self,
                number,
                functools.partial(self._cut, number),
                programs,
                [self._stored.symbols[name] for name in launch.symbols],
            )
            for number, launch in enumerate(launches)
        ]

    def keep(self, division: Division, outline: Outline) -> list[Part]:
        """The division's parts, which will also note the programs that they build later."""
        try:
            described = to_json(Outline, outline)
        except Unsupported:  # it calls more than ATen between its regions
            return list(division.parts.values())
        parts: list[Part] = []
        for number, part in enumerate(division.parts.values()):
            cut = functools.partial(lambda own: (own.region, own.placement), part)
            parts.append(new := _CachedPart(self, number, cut, part.programs, part.symbols))
            if part.built:
                new.built = new.note({}, part.built)
        manifest = {
            "outline": described,
            "places": {node.name: str(place) for node, place in division.placement.places.items()},
            "regions": [
                [[node.name for node in nodes] for nodes in (r.nodes, r.inputs, r.outputs)]
                for r in division.parts
            ],
        }
        self.cache.put(self.key, Artifact(manifest, {}))
        offer(self.cache, self.key)
        return parts

    def _cut(self, number: int) -> tuple[Region, Placement]:
        with self._lock:
            placement, nodes = self._placement
        members = ([nodes[name] for name in names] for names in self._cuts["regions"][number])
        return Region(*members), placement

    @functools.cached_property
    def _placement(self) -> tuple[Placement, dict[str, fx.Node]]:
        graph = self._stored.read()
        mark_weights(graph.module, graph.weights)
        nodes = {node.name: node for node in graph.module.graph.nodes}
        places = {nodes[name]: Place(place) for name, place in self._cuts["places"].items()}
        return Placement(graph.module, find_sources(graph.module.graph), places), nodes


class _CachedPart(Part):
    def __init__(
        self,
        plans: PlanCache,
        number: int,
        cut: Callable[[], tuple[Region, Placement]],
        programs: Programs,
        symbols: list[sympy.Symbol],
    ) -> None:
        self._plans, self._number, self._cut = plans, number, functools.cache(cut)
        self.programs, self.symbols = programs, symbols

    @property
    def region(self) -> Region:  # type: ignore[override]
        return self._cut()[0]

    @property
    def placement(self) -> Placement:  # type: ignore[override]
        return self._cut()[1]

    def build(self, fixed: Symbols, example: Symbols) -> Built:
        return self._recall(fixed, example) or self.note(fixed, super().build(fixed, example))

    def note(self, fixed: Symbols, built: Built) -> Built:
        program, overflow = built.program, built.overflow_origins
        choice = _Choice(
            program.key if program else None,
            program.artifact.manifest["origins"] if program else [],
            built.sizes,
            None if overflow is None else list(overflow),
        )
        try:
            described = to_json(_Choice, choice)
        except Unsupported:  # a size that only sympy can compute
            return built
        self._plans.cache.put(key := self._key(fixed), Artifact(described, {}))
        offer(self._plans.cache, key)
        return built

    def _recall(self, fixed: Symbols, example: Symbols) -> Built | None:
        if not (artifact := self._plans.cache.get(key := self._key(fixed))):
            return None
        offer(self._plans.cache, key)
        choice = from_json(_Choice, artifact.manifest)
        if choice.program is None:
            return Built(None, [])
        sizes = list(map(int, evaluate(choice.sizes, by_name(example))))
        origins = [Origin(**origin) for origin in choice.origins]
        program = self.programs.recall(choice.program, origins, sizes)
        return Built(program, choice.sizes, choice.overflow_origins) if program else None

    def _key(self, fixed: Symbols) -> str:
        sizes = sorted((symbol.name, size) for symbol, size in fixed.items())
        which = repr([self._number, sizes, sorted(self.in_place)])
        return cache_key(self._plans.key, which, _kernels())


def _kernels() -> str:
    return repr(sorted((str(op), kernel.digest) for op, kernel in custom.KERNELS.items()))
