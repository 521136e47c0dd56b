"""Spreads independent kernels over streams, with the fewest events that keep every dependency.

A stream runs its kernels in order. What is known to have finished when a kernel starts is tracked
as a vector clock: for each stream, the last such kernel on it.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.kernels import CONTROL_TASKS, Kernel
from npu_codegen.ir.loops import Buffer
from npu_codegen.program.cost import cycles

# The cost of waiting for another core, and of fetching its results from its cache.
EVENT_CYCLES = 4000


@dataclass(frozen=True)
class Streams:
    """An entry per kernel."""

    stream: list[int]
    waits: list[list[int]]  # the kernels of other streams whose events it waits for
    settled: list[int]  # the first kernel from which on all start after this one has finished


def assign_streams(kernels: Sequence[Kernel], count: int) -> Streams:
    """A program with control flow keeps to one stream, since its order is not fixed."""
    total = len(kernels)
    if count == 1 or any(kernel.op in CONTROL_TASKS for kernel in kernels):
        return Streams([0] * total, [[] for _ in kernels], list(range(1, total + 1)))
    needs = dependencies(kernels)
    stream = _balance(needs, [cycles(kernel) for kernel in kernels], count)

    members: list[list[int]] = [[] for _ in range(count)]
    clocks: list[list[int]] = []  # once the kernel has finished
    waits = []
    for index, own in enumerate(stream):
        clock = list(clocks[members[own][-1]]) if members[own] else [-1] * count
        events = []
        # The latest first: waiting for it may imply the earlier ones.
        for need in sorted(needs[index], reverse=True):
            if clock[stream[need]] < need:
                events.append(need)
                clock = list(map(max, clock, clocks[need]))
        clock[own] = index
        clocks.append(clock)
        members[own].append(index)
        waits.append(events)

    def settled(index: int) -> int:
        last_unaware = [index]
        for others in members:
            unaware = bisect.bisect_left(others, index, key=lambda k: clocks[k][stream[index]])
            last_unaware += others[unaware - 1 : unaware] if unaware else []
        return max(last_unaware) + 1

    return Streams(stream, waits, [settled(index) for index in range(total)])


def dependencies(kernels: Sequence[Kernel]) -> list[set[int]]:
    generator = Buffer(DType.u8)  # every random draw writes to it
    writer: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = defaultdict(list)
    needs = []
    for index, kernel in enumerate(kernels):
        writes = kernel.writes() + ([generator] if kernel.attrs.get("random") else [])
        before = {writer[buffer] for buffer in (*kernel.reads(), *writes) if buffer in writer}
        for buffer in writes:
            before.update(readers.pop(buffer, ()))
            writer[buffer] = index
        for buffer in kernel.reads():
            readers[buffer].append(index)
        needs.append(before)
    return needs


def _balance(needs: list[set[int]], costs: list[int], count: int) -> list[int]:
    """Each kernel goes where it could start first."""
    stream: list[int] = []
    finish: list[int] = []
    free = [0] * count
    for before, cost in zip(needs, costs, strict=True):
        starts = [
            max([free[own], *(finish[k] + EVENT_CYCLES * (stream[k] != own) for k in before)])
            for own in range(count)
        ]
        chosen = starts.index(min(starts))
        stream.append(chosen)
        free[chosen] = starts[chosen] + cost
        finish.append(free[chosen])
    return stream
