"""The vendor's time for each op of a program, while a profile is being taken on hardware."""

import csv
import re
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torch_npu_backend._base import tracing
from torch_npu_backend._devices.contract import Declined
from torch_npu_backend._devices.hexagon import vendor
from torch_npu_backend._devices.hexagon.estimate import BOUNDARY
from torch_npu_backend._devices.hexagon.node_names import NodeNames
from torch_npu_backend._devices.hexagon.session import Session

TOTAL = "Accelerator (execute) time"
_SUFFIX = re.compile(r"[: ]OpId_\d+.*| \(\w+\)$")


def read_times(profile: str) -> list[tuple[str, float]]:
    """Each node's name and microseconds, from the provider's CSV of one run.

    It counts a node in cycles, and nodes overlap, so they share out the time of the whole.
    """
    nodes, total = [], 0
    for row in csv.DictReader(profile.splitlines()):
        name = row["Event Identifier"]
        if row["Message"] == "NODE" and row["Time"].isdigit():
            nodes.append((_SUFFIX.sub("", name), int(row["Time"])))
        elif name == TOTAL and row["Unit of Measurement"] == "US":
            total = int(row["Time"])
    cycles = sum(count for _, count in nodes)
    return [(name, total * count / cycles) for name, count in nodes if count and total]


class OpTimer:
    """Counting slows a program, and is chosen when it is loaded. So a second copy does it."""

    def __init__(self, session: Session, manifest: Mapping[str, Any]) -> None:
        self._session, self._manifest = session, manifest
        self._copy: tuple[Session, tempfile.TemporaryDirectory[str]] | None = None
        self._lock = threading.Lock()

    def run(self, names: Sequence[str], feeds: Mapping[str, np.ndarray]) -> list[np.ndarray] | None:
        """Runs the program and records its ops. None if no profile is open, or that fails."""
        if not tracing.recordings or tracing.rehearsing.get():
            self._copy = None
            return None
        with self._lock:
            try:
                session, folder = self._copy = self._copy or self._load()
                for file in Path(folder.name).iterdir():  # the provider would append to them
                    file.unlink()
                start = time.perf_counter_ns()
                arrays = session.run(names, feeds)
            except (Declined, OSError):
                return None
            whole, profile = time.perf_counter_ns() - start, Path(folder.name, vendor.PROFILE)
            text = profile.read_text(errors="replace") if profile.exists() else ""
        origins = self._manifest["origins"]
        region = tracing.Span("aicore", "qnn_graph", start, whole, origins, mode="hardware")
        manifest = self._manifest  # a profile must not keep the program loaded
        tracing.record(lambda: _spans(read_times(text), manifest, start) or [region])
        return arrays

    def _load(self) -> tuple[Session, tempfile.TemporaryDirectory[str]]:
        folder = tempfile.TemporaryDirectory(prefix="npu-", ignore_cleanup_errors=True)
        path = str(Path(folder.name, vendor.PROFILE))
        settings = {"profiling_level": "detailed", "profiling_file_path": path}
        return self._session.copy_with(settings), folder


def _spans(
    times: Sequence[tuple[str, float]], manifest: Mapping[str, Any], start: int
) -> list[tracing.Span]:
    """They are laid end to end, since the vendor doesn't say when each began."""
    names, spans = NodeNames(manifest["nodes"]), []
    for name, microseconds in times:
        label, numbers = names.explain(BOUNDARY if name in ("Input", "Output") else name)
        origins, duration = [manifest["origins"][n] for n in numbers], round(microseconds * 1e3)
        kernel = re.sub(r"_\d+$", "", label)
        spans.append(tracing.Span("aicore", kernel, start, duration, origins, mode="hardware"))
        start += duration
    return spans
