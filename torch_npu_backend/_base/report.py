"""What was compiled, and where each op runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tabulate import tabulate

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base import tables

PLACES = ("aicore", "aicpu", "custom", "cpu")
MODES = {"cpu": "generated code on the CPU, not an NPU", "emulator": "an emulator, not hardware"}


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    source: str
    module: str = ""

    @staticmethod
    def of(origin: Origin, reason: str) -> "Fallback":
        return Fallback(origin.op, reason, origin.source, origin.module)


def format_fallbacks(fallbacks: Sequence[Fallback], most: int = 5) -> list[str]:
    """A paragraph, if there are any, with the commonest reasons and where each applies."""
    groups: dict[str, list[Fallback]] = {}
    for fallback in fallbacks:
        groups.setdefault(fallback.reason, []).append(fallback)
    families = tables.module_families(fallback.module for fallback in fallbacks)
    lines = []
    for reason, group in sorted(groups.items(), key=lambda pair: -len(pair[1]))[:most]:
        places = Counter(
            f"{f.op}{f' in {families[f.module]}' if f.module else ''} at {f.source}" for f in group
        )
        shown = [place + (f" ({n} times)" if n > 1 else "") for place, n in places.most_common(2)]
        more = f", and {len(places) - 2} more" if len(places) > 2 else ""
        lines.append(tables.paragraph(f"{len(group)} op(s) on the CPU: {reason}"))
        lines.append(tables.paragraph(", ".join(shown) + more, "    "))
    if len(groups) > most:
        lines.append(f"... and {len(groups) - most} more reason(s), which to_dict() lists")
    return ["\n".join(lines)] if lines else []


@dataclass(frozen=True)
class ProgramRecord:
    key: str
    origin: str  # "built", "cache", or "shared" with an equal region
    kernels: list[dict[str, Any]]
    workspace_bytes: int
    peak_live_bytes: int
    memory: list[list[int]]  # each temporary's offset, bytes, first task and end

    @staticmethod
    def of(key: str, origin: str, manifest: dict[str, Any], workspace: int) -> "ProgramRecord":
        peak, memory = manifest["peak_live_bytes"] or 0, manifest.get("memory", [])
        return ProgramRecord(key, origin, manifest["kernels"], workspace, peak, memory)


@dataclass(eq=False)
class GraphRecord:
    device: str
    mode: str
    regions: int = 0
    ops: Counter[str] = field(default_factory=Counter)
    fallbacks: list[Fallback] = field(default_factory=list)
    programs: list[ProgramRecord] = field(default_factory=list)
    # The default device's programs for what an NPU leaves. Their kernels are listed as `cpu`.
    helper_programs: list[ProgramRecord] = field(default_factory=list)
    compile_seconds: float = 0.0
    taken_over: int = 0  # calls of a region that the CPU ran in the device's place
    guarded: list[str] = field(default_factory=list)  # why a region has its guarded lowering
    rescaled: list[str] = field(default_factory=list)  # why a region has more headroom

    def add_fallbacks(self, fallbacks: list[Fallback]) -> None:
        """Other sizes or weights mostly repeat what is known."""
        known = set(self.fallbacks)
        self.fallbacks += [fallback for fallback in fallbacks if fallback not in known]


records: list[GraphRecord] = []


@dataclass(frozen=True)
class Report:
    """A snapshot. `print` it for tables, or take `to_dict()`."""

    device: str | None
    mode: str | None
    graphs: int
    regions: int
    builds: int
    cache_hits: int
    ops: dict[str, int]
    fallbacks: list[Fallback]
    taken_over: int
    guarded: list[str]
    rescaled: list[str]
    kernels: list[dict[str, Any]]
    tasks: int
    workspace_bytes: int
    peak_live_bytes: int
    compile_seconds: float

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        if not self.graphs:
            return "Nothing has been compiled."
        summary = [
            ("device", f"{self.device} ({MODES.get(str(self.mode), self.mode)})"),
            ("graphs, regions", f"{self.graphs}, {self.regions}"),
            ("programs", f"{self.builds} built, {self.cache_hits} from the cache"),
            ("ops", ", ".join(f"{count} {place}" for place, count in self.ops.items())),
            ("tasks", f"{self.tasks}, launching {len(self.kernels)} distinct kernels"),
            ("workspace", f"{self.workspace_bytes:,} bytes"),
            ("compile time", f"{self.compile_seconds:.2f} s, after PyTorch's tracing"),
        ]
        if self.taken_over:
            summary.insert(4, ("taken over", f"{self.taken_over} call(s) of a region, by the CPU"))
        summary += [("lowered again", why) for why in self.guarded]
        summary += [("rescaled", why) for why in self.rescaled]
        tables = [tabulate(summary, tablefmt="plain")]
        if self.kernels:
            tables.append(tabulate(self.kernels, headers={"name": "kernel"}))
        if self.fallbacks:
            counts = Counter((f.op, f.source, f.reason) for f in self.fallbacks)
            rows = [(op, count, *rest) for (op, *rest), count in counts.items()]
            tables.append(tabulate(rows, headers=("on the CPU", "count", "source", "reason")))
        return "\n\n".join(tables)


def report() -> Report:
    """All that was compiled since the last `torch.compiler.reset()`."""
    graphs = list(records)
    programs = [program for graph in graphs for program in graph.programs]
    launches: Counter[tuple[str, str]] = Counter()
    for kernel in (kernel for program in programs for kernel in program.kernels):
        launches[kernel["name"], kernel["kind"]] += kernel["launches"]
    for kernel in (k for graph in graphs for p in graph.helper_programs for k in p.kernels):
        launches[kernel["name"], "cpu"] += kernel["launches"]
    return Report(
        device=", ".join(dict.fromkeys(graph.device for graph in graphs)) or None,
        mode=", ".join(dict.fromkeys(graph.mode for graph in graphs)) or None,
        graphs=len(graphs),
        regions=sum(graph.regions for graph in graphs),
        builds=sum(program.origin == "built" for program in programs),
        cache_hits=sum(program.origin == "cache" for program in programs),
        ops={place: sum(graph.ops[place] for graph in graphs) for place in PLACES},
        fallbacks=[fallback for graph in graphs for fallback in graph.fallbacks],
        taken_over=sum(graph.taken_over for graph in graphs),
        guarded=list(dict.fromkeys(why for graph in graphs for why in graph.guarded)),
        rescaled=list(dict.fromkeys(why for graph in graphs for why in graph.rescaled)),
        kernels=[{"name": n, "kind": k, "launches": count} for (n, k), count in launches.items()],
        tasks=launches.total(),
        # Programs take turns in one arena, so the largest decides.
        workspace_bytes=max((program.workspace_bytes for program in programs), default=0),
        peak_live_bytes=max((program.peak_live_bytes for program in programs), default=0),
        compile_seconds=sum(graph.compile_seconds for graph in graphs),
    )
