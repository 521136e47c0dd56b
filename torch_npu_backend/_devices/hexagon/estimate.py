"""Asks Qualcomm's compiler what an ONNX model will cost. Nothing runs, and the answer repeats."""

import csv
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._devices.contract import Cost, NodeCost
from torch_npu_backend._devices.hexagon import child, vendor
from torch_npu_backend._devices.hexagon.provider import Provider
from torch_npu_backend._devices.hexagon.scratch import scratch_folder

# The compiler has a model of time only for car chips. For this one it picks the same kernels, and
# moves the same bytes, as for the phones' and laptops'.
CHIP, CHIP_NUMBER = "SA8255", "52"
TIME = "Simulated (Accelerator exec time us)"
UNCOSTED = "Missing Ops (Number of Ops with no Costs associated)"
BOUNDARY = "inputs and outputs"  # in place of a node's name

_GRAPH = re.compile(rb"QNNExecutionProvider_\w+")
_NAME = re.compile(r"(0x[0-9a-f]+): '(.*)',$")
_TRAFFIC = re.compile(r'\{"opid" : (0x[0-9a-f]+) , "dram_read": (\d+) , "dram_write": (\d+)')
_EVENT = re.compile(
    rb'\{"name":"([^"]*)","ph":"X",.*?"ts":(\d+),"dur":(\d+),"args":\{"id":"(0x[0-9a-f]+)"'
)


class _Event(NamedTuple):
    node: str
    kernel: str
    start: int  # in cycles
    end: int
    computes: bool  # and doesn't just move bytes, or start other work


def estimate_model(model: Path, provider: Provider, whole: bool = True) -> Cost:
    """The cost of each node that the NPU takes, on `CHIP` whichever chip `provider` is for.

    Unless the model must be `whole`, ONNX Runtime is left as its users have it: it rewrites the
    model, and gives the CPU what the NPU refuses, which then counts for nothing.
    """
    provider = replace(provider, settings=provider.settings | {"soc_model": CHIP_NUMBER})
    with scratch_folder() as folder:
        child.estimate_model(model, folder, provider, whole)
        return _read(folder)


def _read(folder: Path) -> Cost:
    names, traffic = {}, Counter[str]()
    for schematic in folder.glob("*_schematic.bin"):  # one for each partition
        known, moved = _read_schematic(schematic)
        names[schematic.name.removesuffix("_schematic.bin")] = known
        traffic.update(moved)
    profile = folder / vendor.PROFILE
    # A program that only fetches an embedding's rows has no kernels, and so no schematic.
    totals = _totals(profile, len(names) or 1) if profile.exists() else {}
    if TIME not in totals:
        raise UnsupportedError(f"Qualcomm's compiler gave no estimate for {CHIP} on this machine")
    cycles: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for events in _timelines(profile.with_name(f"{profile.stem}_qnn.log"), names):
        for event, share in _shares(events):
            cycles[event.node][event.kernel] += share
    scale = totals[TIME] / (sum(sum(kernels.values()) for kernels in cycles.values()) or 1)
    nodes = [
        NodeCost(name, {kernel: n * scale for kernel, n in cycles[name].items()}, traffic[name])
        for name in dict.fromkeys([*cycles, *traffic])
    ]
    size = sum(path.stat().st_size for path in folder.glob("context*"))
    return Cost(totals[TIME], totals[UNCOSTED], size, nodes)


def _totals(profile: Path, partitions: int) -> Counter[str]:
    """With each partition the provider writes all earlier ones again, so only the end counts."""
    blocks: list[Counter[str]] = []
    for row in csv.DictReader(profile.read_text(errors="replace").splitlines()):
        if row["Message"] == "FINALIZE":
            blocks.append(Counter())
        elif row["Event Identifier"] in (TIME, UNCOSTED):
            blocks[-1][row["Event Identifier"]] += int(row["Time"])
    totals = Counter[str]()
    for block in blocks[-partitions:]:
        totals.update(block)  # a sum would drop a time of zero
    return totals


def _node_of(kernel_id: str | bytes, names: dict[int, str]) -> str:
    """The low half of a kernel's id is that of the op which it was made from."""
    return names.get(int(kernel_id, 16) & 0xFFFFFFFF, BOUNDARY)


def _read_schematic(path: Path) -> tuple[dict[int, str], Counter[str]]:
    """The name of each op by its id, and the DDR bytes by name."""
    names, kernels = {}, []
    with path.open(errors="replace") as lines:
        for line in lines:
            if found := _TRAFFIC.match(line):
                kernels.append((found[1], int(found[2]) + int(found[3])))
            elif line.startswith("qnn_name_translations"):
                entries = itertools.takewhile(lambda entry: entry[0] != "}", lines)
                names = {int(m[1], 16): m[2] for m in map(_NAME.match, entries) if m}
    traffic = Counter[str]()
    for kernel_id, moved in kernels:
        traffic[_node_of(kernel_id, names)] += moved
    return names, traffic


def _timelines(log: Path, names: dict[str, dict[int, str]]) -> Iterable[list[_Event]]:
    """The log is binary. It holds Chrome traces, an event a line, each before its graph's name."""
    timelines, pending = {}, []
    with log.open("rb") as lines:
        for line in lines:
            if found := _EVENT.match(line):
                pending.append(found.groups())
            elif pending and (owner := _GRAPH.search(line)):
                known = names[owner[0].decode()]
                timelines[owner[0]], pending = [_event(known, *each) for each in pending], []
    return timelines.values()


def _event(names: dict[int, str], label: bytes, start: bytes, length: bytes, id_: bytes) -> _Event:
    """A label is "q::Softmax", or for a transfer "default_dma (q::*InputSlice)"."""
    kernel, first = label.decode().rpartition("::")[2].strip("*)"), int(start)
    return _Event(_node_of(id_, names), kernel, first, first + int(length), b"(" not in label)


def _shares(events: list[_Event]) -> Iterator[tuple[_Event, float]]:
    """The NPU's units work side by side. Each cycle is shared among the kernels that compute in
    it, and goes to a transfer only if there are none: one that is hidden behind work is free."""
    edges = sorted(
        (cycle, at)
        for at, event in enumerate(events)
        if event.end > event.start
        for cycle in (event.start, event.end)
    )
    active: set[int] = set()
    for (cycle, at), (following, _) in itertools.pairwise(edges):
        active ^= {at}
        paying = [n for n in active if events[n].computes] or active
        yield from ((events[n], (following - cycle) / len(paying)) for n in paying)
