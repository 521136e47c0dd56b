"""What was compiled, and where each op runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tabulate import tabulate

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base import tables
from torch_npu_backend._base.uncompiled import Uncompiled, format_uncompiled, uncompiled

PLACES = ("aicore", "aicpu", "custom", "cpu")
SHOWN = 6  # rows of each printed table
MODES = {"cpu": "code on the CPU, not an NPU", "emulator": "an emulator, not hardware"}


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    source: str
    module: str = ""

    @staticmethod
    def of(origin: Origin, reason: str) -> "Fallback":
        return Fallback(origin.op, reason, origin.source, origin.module)

    def place(self) -> str:
        return f"{self.op}{f' in {self.module}' if self.module else ''} at {self.source}"


def format_fallbacks(fallbacks: Sequence[Fallback], most: int = 4) -> list[str]:
    """A paragraph, if there are any, with the commonest reasons and where each applies."""
    groups: dict[str, list[Fallback]] = {}
    for fallback in fallbacks:
        groups.setdefault(fallback.reason, []).append(fallback)
    families = tables.module_families(fallback.module for fallback in fallbacks)
    lines = []
    for reason, group in sorted(groups.items(), key=lambda pair: -len(pair[1]))[:most]:
        places = Counter(replace(f, module=f.module and families[f.module]).place() for f in group)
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
    remarks: Sequence[tuple[str, str]]  # a field of `Report`, and a sentence for it

    @staticmethod
    def of(
        key: str,
        origin: str,
        manifest: dict[str, Any],
        workspace: int,
        remarks: Sequence[tuple[str, str]] = (),
    ) -> "ProgramRecord":
        peak, memory = manifest["peak_live_bytes"] or 0, manifest.get("memory", [])
        return ProgramRecord(key, origin, _with_modules(manifest), workspace, peak, memory, remarks)


def _with_modules(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """A program's kernels, each with the modules that it works for."""
    modules = [origin.get("module", "") for origin in manifest.get("origins", ())]
    by_kernel: dict[str, list[str]] = defaultdict(list)
    for task in manifest.get("tasks", ()):
        by_kernel[task["name"]] += [modules[number] for number in task["origins"]]
    return [
        kernel | {"modules": list(dict.fromkeys(by_kernel.get(kernel["name"], modules)))}
        for kernel in manifest["kernels"]
    ]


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
    in_place: list[str] = field(default_factory=list)  # why weights are not frozen after all
    placed: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by module, op, place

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
    modules: list[dict[str, Any]]
    fallbacks: list[Fallback]
    uncompiled: list[Uncompiled]
    taken_over: int
    careful: list[str]  # why a region lacks one of the NPU's own ops
    guarded: list[str]  # why a region has its guarded lowering
    rescaled: list[str]  # why a region has more headroom
    sensitive: list[str]  # where a model magnifies rounding
    in_place: list[str]
    kernels: list[dict[str, Any]]
    tasks: int
    workspace_bytes: int
    peak_live_bytes: int
    compile_seconds: float

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        if not self.graphs:
            return "\n\n".join(["Nothing has been compiled.", *format_uncompiled(self.uncompiled)])
        summary = [
            ("device", f"{self.device} ({MODES.get(str(self.mode), self.mode)})"),
            ("graphs, regions", f"{self.graphs}, {self.regions}"),
            ("programs", f"{self.builds} built, {self.cache_hits} from the cache"),
            ("ops", ", ".join(f"{count} {place}" for place, count in self.ops.items())),
            ("tasks", f"{self.tasks}, launching {len(self.kernels)} distinct kernels"),
            ("launches", self._launches()),
            ("workspace", f"{self.workspace_bytes:,} bytes"),
            ("compile time", f"{self.compile_seconds:.2f} s, after PyTorch's tracing"),
        ]
        if self.taken_over:
            summary.insert(4, ("taken over", f"{self.taken_over} call(s) of a region, by the CPU"))
        again = self.guarded + self.careful
        whys = {"sensitive": self.sensitive, "lowered again": again, "rescaled": self.rescaled}
        for label, reasons in (whys | {"in place": self.in_place}).items():
            more = f" (and {len(reasons) - 1} more)" if reasons[1:] else ""
            summary += [(label, why + more) for why in reasons[:1]]
        parts = [tabulate(summary, tablefmt="plain", maxcolwidths=[None, tables.WIDTH - 20])]
        if self.modules:
            families = tables.module_families(row["module"] for row in self.modules)
            parts.append(self._totals("op", lambda row: tables.short_op(row["op"])))
            parts.append(self._totals("module", lambda row: families[row["module"]]))
        notes = format_fallbacks(self.fallbacks) + format_uncompiled(self.uncompiled)
        return "\n\n".join(parts + notes)

    def _launches(self) -> str:
        """By the kernels' names, without the hashes that tell their variants apart."""
        counts: Counter[str] = Counter()
        for kernel in self.kernels:
            counts[re.sub(r"_[0-9a-f]{6,}$", "", kernel["name"])] += kernel["launches"]
        listed = ", ".join(f"{count} {name}" for name, count in counts.most_common(SHOWN))
        return (listed or "none") + (", ..." if len(counts) > SHOWN else "")

    def _totals(self, title: str, key: Callable[[dict[str, Any]], str]) -> str:
        """What has ops on the CPU comes first."""
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for row in self.modules:
            totals[key(row)][row["place"]] += row["count"]
        places = [place for place in PLACES if any(counts[place] for counts in totals.values())]
        order = sorted(totals, key=lambda name: (-totals[name]["cpu"], -totals[name].total()))
        rows = [(tables.shortened(name), *(totals[name][at] for at in places)) for name in order]
        return tables.table(rows, (title, *places), SHOWN)


def _merged(kernels: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for kernel in kernels:
        groups[kernel["name"], kernel["kind"]].append(kernel)
    return [
        {
            "name": name,
            "kind": kind,
            "launches": sum(kernel["launches"] for kernel in group),
            "modules": list(dict.fromkeys(module for k in group for module in k["modules"])),
        }
        for (name, kind), group in groups.items()
    ]


def report() -> Report:
    """All that was compiled since the last `torch.compiler.reset()`."""
    graphs = list(records)
    programs = [program for graph in graphs for program in graph.programs]
    kernels = _merged(
        [kernel for program in programs for kernel in program.kernels]
        + [
            k | {"kind": "cpu"}
            for graph in graphs
            for p in graph.helper_programs
            for k in p.kernels
        ]
    )
    placed = sum((graph.placed for graph in graphs), Counter())
    remarks = dict.fromkeys(remark for program in programs for remark in program.remarks)

    def remarked(field: str) -> list[str]:
        return [text for kind, text in remarks if kind == field]

    return Report(
        device=", ".join(dict.fromkeys(graph.device for graph in graphs)) or None,
        mode=", ".join(dict.fromkeys(graph.mode for graph in graphs)) or None,
        graphs=len(graphs),
        regions=sum(graph.regions for graph in graphs),
        builds=sum(program.origin == "built" for program in programs),
        cache_hits=sum(program.origin == "cache" for program in programs),
        ops={place: sum(graph.ops[place] for graph in graphs) for place in PLACES},
        modules=[
            {"module": module, "op": op, "place": place, "count": count}
            for (module, op, place), count in placed.items()
        ],
        fallbacks=[fallback for graph in graphs for fallback in graph.fallbacks],
        uncompiled=uncompiled(),
        taken_over=sum(graph.taken_over for graph in graphs),
        careful=remarked("careful"),
        guarded=remarked("guarded"),
        rescaled=remarked("rescaled"),
        sensitive=remarked("sensitive"),
        in_place=list(dict.fromkeys(why for graph in graphs for why in graph.in_place)),
        kernels=kernels,
        tasks=sum(kernel["launches"] for kernel in kernels),
        # Programs take turns in one arena, so the largest decides.
        workspace_bytes=max((program.workspace_bytes for program in programs), default=0),
        peak_live_bytes=max((program.peak_live_bytes for program in programs), default=0),
        compile_seconds=sum(graph.compile_seconds for graph in graphs),
    )
