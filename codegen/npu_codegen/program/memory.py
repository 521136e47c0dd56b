"""The memory plan: temporaries share one arena wherever their lifetimes don't overlap."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from npu_codegen.ir.dtypes import item_bytes
from npu_codegen.ir.loops import Buffer
from npu_codegen.ir.sizes import Size, canonical, is_static, nominal

ALIGNMENT = 64

# The tasks during which a buffer holds a value, first write to last read.
Lifetimes = dict[Buffer, range]


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Buffer, Size]
    nbytes: Size
    peak_live_bytes: Size  # no plan could use less
    lifetimes: Lifetimes

    def rows(self) -> list[list[Size]]:
        """Each temporary's offset, bytes, first task and end."""
        return [
            [self.offsets[buffer], buffer.nbytes, lifetime.start, lifetime.stop]
            for buffer, lifetime in self.lifetimes.items()
        ]


def plan_memory(lifetimes: Lifetimes) -> MemoryPlan:
    if is_static(buffer.numel for buffer in lifetimes):
        orders: list[Callable[[Buffer], int]] = [
            lambda buffer: -buffer.nbytes,
            lambda buffer: -buffer.nbytes * len(lifetimes[buffer]),
            lambda buffer: lifetimes[buffer].start,
        ]
        # No greedy order wins on every graph, and each is cheap.
        plans = [_first_fit(sorted(lifetimes, key=order), lifetimes) for order in orders]
        offsets, nbytes = min(plans, key=lambda plan: plan[1])
    else:
        offsets, nbytes = _share_equal_sizes(lifetimes)
    return MemoryPlan(offsets, nbytes, _peak(lifetimes), lifetimes)


def _first_fit(buffers: list[Buffer], lifetimes: Lifetimes) -> tuple[dict[Buffer, Size], Size]:
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by task
    offsets: dict[Buffer, Size] = {}
    for buffer in buffers:
        offset, size = 0, _aligned(buffer.nbytes)
        for start, end in sorted({span for task in lifetimes[buffer] for span in taken[task]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for task in lifetimes[buffer]:
            taken[task].append((offset, offset + size))
    return offsets, max((offsets[b] + b.nbytes for b in buffers), default=0)


def _share_equal_sizes(lifetimes: Lifetimes) -> tuple[dict[Buffer, Size], Size]:
    """Symbolic sizes can't be compared, so a slot is reused by buffers of its own size alone."""
    slots: dict[tuple[int, Size], list[list[Buffer]]] = defaultdict(list)
    for buffer in sorted(lifetimes, key=lambda buffer: lifetimes[buffer].start):
        alike = slots[item_bytes(buffer.dtype), buffer.nbytes]
        start = lifetimes[buffer].start
        free = next((slot for slot in alike if lifetimes[slot[-1]].stop <= start), None)
        if free is None:
            alike.append([buffer])
        else:
            free.append(buffer)
    offsets: dict[Buffer, Size] = {}
    end: Size = 0
    # Wide elements first, so that each slot is aligned for its own without any padding.
    for (_, nbytes), alike in sorted(slots.items(), key=lambda item: -item[0][0]):
        for slot in alike:
            offsets.update(dict.fromkeys(slot, end))
            end = canonical(end + nbytes)
    return offsets, end


def _peak(lifetimes: Lifetimes) -> Size:
    changes: dict[int, Size] = defaultdict(int)
    for buffer, lifetime in lifetimes.items():
        changes[lifetime.start] += buffer.nbytes
        changes[lifetime.stop] -= buffer.nbytes
    live = itertools.accumulate(changes[task] for task in sorted(changes))
    return max(map(canonical, live), key=nominal, default=0)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
