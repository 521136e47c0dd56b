"""Time per task, mapped back to modules and source lines."""

import contextlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from torch_npu_backend._base import tables, tracing
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._devices import open_device

# The time of these kinds of span is given apart from the tasks'.
OTHER_TIME = {"call": "call_us", "cpu": "fallback_us", "copy": "copy_us"}
EMULATOR_NOTE = "Times marked emulator are the emulator's on this CPU, and say nothing of an NPU's."


class Profile:
    def __init__(self) -> None:
        self._recording: tracing.Recording = []
        self._threads = torch.get_num_threads()

    def to_dict(self) -> dict[str, Any]:
        """`tasks` has an entry for each launch, fallback and boundary copy, in order of start."""
        spans = [(thread, span) for thread, make in self._recording for span in make()]
        spans.sort(key=lambda pair: pair[1].start)
        totals = dict.fromkeys(("task_us", *OTHER_TIME.values()), 0.0)
        for _, span in spans:
            totals[OTHER_TIME.get(span.kind, "task_us")] += span.duration / 1e3
        tasks = [
            _entry(span, thread, spans[0][1].start) for thread, span in spans if span.kind != "call"
        ]
        return {"calls": sum(span.kind == "call" for _, span in spans), **totals, "tasks": tasks}

    def table(self, rows: int = 25) -> str:
        """The `rows` most costly tasks. A kernel's launches for one line of like layers add up."""
        data = self.to_dict()
        if not data["tasks"]:
            return "No compiled code ran."
        groups: dict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
        families = tables.module_families(task["module"] for task in data["tasks"])
        for task in data["tasks"]:
            family = families[task["module"]]
            groups[task["name"], family, task["source"], task["kind"], task["mode"]].append(task)
        total = data["task_us"] + data["fallback_us"] + data["copy_us"]
        lines = sorted(
            (_row(group, total) for group in groups.values()), key=lambda row: -row["us"]
        )
        text = [
            tabulate(lines[:rows], "keys", floatfmt=".1f", disable_numparse=[8] if rows else True),
            "",
            "{calls} call(s) took {call_us:,.0f} us: tasks {task_us:,.0f}, fallbacks "
            "{fallback_us:,.0f}, boundary copies {copy_us:,.0f}.".format(**data),
        ]
        has_flops = any(task["flops"] for task in data["tasks"])  # only the CPU's tasks count them
        if has_flops and (limits := open_device(DEFAULT, Options()).peak_rates(self._threads)):
            computing, reading = limits["flops_per_s"] / 1e9, limits["bytes_per_s"] / 1e9
            text.append(
                f"This CPU's limits on {self._threads} thread(s): {computing:.0f} GFLOP/s, and "
                f"{reading:.0f} GB/s from memory (caches are faster)."
            )
        if any(task["mode"] == "emulator" for task in data["tasks"]):
            text.append(EMULATOR_NOTE)
        return "\n".join(text)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """For Perfetto or chrome://tracing, with a lane for each stream of each calling thread."""
        tasks = self.to_dict()["tasks"]
        lanes = {
            lane: n for n, lane in enumerate(sorted({(t["thread"], t["stream"]) for t in tasks}))
        }
        events = [
            {
                "ph": "M",
                "name": "thread_name",
                "pid": 0,
                "tid": n,
                "args": {"name": f"stream {stream}"},
            }
            for (_, stream), n in lanes.items()
        ]
        for task in tasks:
            label = " (emulator)" if task["mode"] == "emulator" else ""
            timing = {"ts": task["start_us"], "dur": task["duration_us"]}
            place = {"pid": 0, "tid": lanes[task["thread"], task["stream"]]}
            events.append(
                {"ph": "X", "name": task["name"] + label, "cat": task["kind"], "args": task}
                | timing
                | place
            )
        Path(path).expanduser().write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Profile the compiled code that any thread runs inside the block."""
    made = Profile()
    tracing.recordings.append(made._recording)
    try:
        yield made
    finally:
        tracing.recordings[:] = [r for r in tracing.recordings if r is not made._recording]


def _entry(span: tracing.Span, thread: int, beginning: int) -> dict[str, Any]:
    # A fused task is known by its first op, which is the matmul or convolution if it has one.
    first = span.origins[0] if span.origins else {}
    module = first.get("module", "")
    if span.mode != "cpu":  # a task on an NPU may be a whole region
        paths = [origin["module"].split(".") for origin in span.origins]
        shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        module = ".".join(parts[0] for parts in shared)
    return {
        "name": span.name,
        "kind": span.kind,
        "mode": span.mode,
        "ops": [origin["op"] for origin in span.origins],
        "module": module,
        "source": first.get("source", ""),
        "thread": thread,
        "stream": span.stream,
        "start_us": (span.start - beginning) / 1e3,
        "duration_us": span.duration / 1e3,
        "flops": span.flops,
        "bytes": span.bytes_moved,
    }


def _row(group: list[dict[str, Any]], total: float) -> dict[str, Any]:
    first = group[0]
    time, flops, moved = (
        sum(task[key] for task in group) for key in ("duration_us", "flops", "bytes")
    )
    names = list(dict.fromkeys(op.removeprefix("aten.").partition(".")[0] for op in first["ops"]))
    modules = [task["module"] for task in group]
    return {
        "task": first["name"],
        "kind": first["kind"] + (" (emulator)" if first["mode"] == "emulator" else ""),
        "count": len(group),
        "us": time,
        "%": 100 * time / total if total else None,
        "GFLOP/s": flops / time / 1e3 if flops and time else None,
        "GB/s": moved / time / 1e3 if moved and time else None,
        "ops": ", ".join(names[:4]) + (", ..." if names[4:] else ""),
        "module": first["module"] and tables.module_families(modules)[first["module"]],
        "source": first["source"],
    }
