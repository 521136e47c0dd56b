"""What a model would cost on an NPU, by the vendor's own model of its chip."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from tabulate import tabulate

from torch_npu_backend._api.one_call import call_once, in_eager, written_inputs
from torch_npu_backend._api.state import keeping_state
from torch_npu_backend._base import tables
from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.options import read_options
from torch_npu_backend._base.report import Fallback, format_fallbacks
from torch_npu_backend._base.uncompiled import Uncompiled, format_uncompiled
from torch_npu_backend._compile.pipeline import divide_to_estimate
from torch_npu_backend._devices import choose_device
from torch_npu_backend._devices.contract import COST, SHORTCUTS
from torch_npu_backend._frontend.capture import AtenGraph

SHOWN = 8


@dataclass
class Row:
    """One op of one module. What we add ourselves, such as the range watch, has no module."""

    module: str
    op: str
    source: str  # of the first such op
    microseconds: float = 0.0
    ddr_bytes: int = 0
    kernels: dict[str, float] = field(default_factory=dict)  # the vendor's, with their microseconds


@dataclass(frozen=True)
class ProgramCost:
    microseconds: float
    ddr_bytes: int
    uncosted: int
    bytes: int  # its size, weights included


@dataclass(frozen=True)
class Estimate:
    """`print` it for tables, or take `to_dict()`."""

    device: str
    chip: str
    microseconds: float
    ddr_bytes: int
    uncosted: int
    programs: list[ProgramCost]  # one for each launch
    rows: list[Row]  # the most costly first
    fallbacks: list[Fallback]
    uncompiled: list[Uncompiled]
    shortcuts: list[str]  # the NPU's own ops that it counts on, and that a trial may rule out

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        sizes = [program.bytes for program in self.programs]
        summary = [
            ("time", f"{self.microseconds:,.0f} us"),
            ("DDR traffic", f"{self.ddr_bytes:,} bytes"),
            ("uncosted", f"{self.uncosted} op(s) that the vendor has no cost for count as free"),
            ("programs", f"{len(sizes)}, of {sum(sizes):,} bytes"),
            ("on the CPU", f"{len(self.fallbacks)} op(s)" + ", not counted" * bool(self.fallbacks)),
        ]
        if self.shortcuts:
            own = " and ".join(self.shortcuts)
            summary.append(("assumes", f"that a trial allows the NPU's own {own}"))
        title = (
            f"The vendor's estimate for {self.device} on the {self.chip}. It is no measurement, "
            "and no other chip's latency."
        )
        parts = [tables.paragraph(title), tabulate(summary, tablefmt="plain")]
        if self.rows:
            families = tables.module_families(row.module for row in self.rows)
            parts.append(self._totals("op", lambda row: tables.short_op(row.op)))
            parts.append(self._totals("module", lambda row: families[row.module]))
        return "\n\n".join(
            parts + format_fallbacks(self.fallbacks, 3) + format_uncompiled(self.uncompiled, 2)
        )

    def _totals(self, title: str, key: Callable[[Row], str]) -> str:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(key(row) if row.source else f"({row.op})", []).append(row)
        lines = []
        for name, rows in groups.items():
            time, moved = sum(r.microseconds for r in rows), sum(r.ddr_bytes for r in rows)
            lines.append((tables.shortened(name), time, time / (self.microseconds or 1), moved))
        lines.sort(key=lambda line: -line[1])
        headers = (title, "us", "share", "DDR bytes")
        return tables.table(lines, headers, SHOWN, floatfmt=("", ",.1f", ".1%"))


def estimate(
    model: Callable[..., Any],
    *args: Any,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Estimate:
    """Build `model(*args, **kwargs)` for inference, and ask the vendor's compiler for its cost.

    Nothing runs on the device. The model and its arguments are left as they were.
    """
    model, chosen = in_eager(model), read_options(options)
    device = choose_device(chosen, to_export=True)
    name = device.info().name
    if (found := device.for_estimates()) is None:
        raise UnsupportedError(
            f"the {name} device has no cost model. Name one that has in options, or measure a "
            "real run with npu.profile()"
        )
    chip, estimator = found
    manifests: list[dict[str, Any]] = []
    fallbacks: list[Fallback] = []

    def run_graph(graph: AtenGraph, arguments: list[Any]) -> Any:
        division = divide_to_estimate(graph, arguments, estimator)
        built = (part.built.program for part in division.parts.values() if part.built)
        manifests.extend(program.artifact.manifest for program in built if program)
        fallbacks.extend(division.fallbacks)
        for position in written_inputs(graph.module):
            keep(arguments[position])
        return graph.module(*arguments)  # Python may need the values to reach the next graph

    with keeping_state(model, args, kwargs) as keep, torch.random.fork_rng(devices=[]):
        left = call_once(model, args, kwargs or {}, chosen, run_graph)
    programs = [_program(manifest[COST]) for manifest in manifests]
    return Estimate(
        name,
        chip,
        sum(program.microseconds for program in programs),
        sum(program.ddr_bytes for program in programs),
        sum(program.uncosted for program in programs),
        programs,
        _rows(manifests),
        fallbacks,
        left,
        sorted({name for manifest in manifests for name in manifest.get(SHORTCUTS, ())}),
    )


def _program(cost: Mapping[str, Any]) -> ProgramCost:
    moved = sum(node["ddr_bytes"] for node in cost["nodes"])
    return ProgramCost(cost["microseconds"], moved, cost["uncosted"], cost["program_bytes"])


def _rows(manifests: Sequence[Mapping[str, Any]]) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for manifest in manifests:
        for node in manifest[COST]["nodes"]:
            ours = {"module": "", "op": node["name"], "source": ""}
            origin = manifest["origins"][node["origins"][0]] if node["origins"] else ours
            key = origin["module"], origin["op"]
            row = rows.setdefault(key, Row(*key, origin["source"]))
            row.microseconds += sum(node["kernels"].values())
            row.ddr_bytes += node["ddr_bytes"]
            row.kernels = dict((Counter(row.kernels) + Counter(node["kernels"])).most_common())
    return sorted(rows.values(), key=lambda row: -row.microseconds)
