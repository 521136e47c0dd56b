"""The double's device: memory that the host can't address, and streams that run only when awaited.

Order is tracked with vector clocks, so two accesses that nothing orders are an error whichever of
them happens to run first.
"""

import bisect
import ctypes
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from ascend_double.instructions import Violation
from ascend_double.interpreter import POISON

FIRST_ADDRESS = 0x5A5A << 48  # no CPU maps it


@dataclass(frozen=True)
class Span:
    start: int
    end: int

    def overlaps(self, other):
        return self.start < other.end and other.start < self.end


@dataclass(eq=False)
class Stream:
    saturates: bool
    watched: bool = False
    clock: Counter = field(default_factory=Counter)  # of each stream, what this one has waited for
    queue: deque = field(default_factory=deque)
    finished: int = 0


class Machine:
    def __init__(self):
        self.allocations = {}
        self._starts, self._next = [], FIRST_ADDRESS
        self._seen_by_host = Counter()
        self._pending = []  # each access's stream, tick, span, and whether it writes

    def allocate(self, size):
        if size == 0:
            raise Violation("aclrtMalloc refuses 0 bytes")
        address, self._next = self._next, self._next + (size // 4096 + 2) * 4096
        self.allocations[address] = np.full(size, POISON, np.uint8)
        self._starts.append(address)
        return address

    def free(self, address):
        if address not in self.allocations:
            raise Violation("a free of what is not allocated")
        self.touch_from_host(Span(address, address + self.allocations[address].size), writes=True)
        del self.allocations[address]
        self._starts.remove(address)

    def bytes_of(self, span):
        position = bisect.bisect(self._starts, span.start)
        base = self._starts[position - 1] if position else None
        if base is None or span.end - base > self.allocations[base].size:
            raise Violation(f"{span.end - span.start} bytes at {span.start:#x} are out of range")
        return self.allocations[base][span.start - base : span.end - base]

    def touch_from_host(self, span, writes):
        self._require_order(self._seen_by_host, span, writes, "a missing synchronisation")
        return self.bytes_of(span)

    def enqueue(self, stream, work, reads=(), writes=()):
        stream.clock |= self._seen_by_host
        for position, span in enumerate(writes):
            if any(span.overlaps(other) for other in (*reads, *writes[:position])):
                raise Violation("a task writes over its own operand")
        accesses = [(span, False) for span in reads] + [(span, True) for span in writes]
        for span, is_write in accesses:
            self.bytes_of(span)
            self._require_order(stream.clock, span, is_write, "a missing event")
        stream.clock[stream] += 1
        self._pending += [(stream, stream.clock[stream], *access) for access in accesses]
        stream.queue.append(work)

    def wait(self, stream, recorded):
        self.enqueue(stream, lambda: self._run_to(recorded))
        stream.clock |= recorded

    def synchronize(self, stream):
        self._seen_by_host |= stream.clock
        self._pending = [p for p in self._pending if p[1] > self._seen_by_host[p[0]]]
        self._run_to({stream: stream.clock[stream]})

    def _run_to(self, clock):
        """A failure is raised once all has run, as the device reports one."""
        failures = []
        for stream, tick in clock.items():
            while stream.finished < tick:
                stream.finished += 1
                try:
                    stream.queue.popleft()()
                except Exception as failure:
                    failures.append(failure)
        if failures:
            raise failures[0]

    def _require_order(self, clock, span, writes, cause):
        for stream, tick, other, other_writes in self._pending:
            if tick > clock[stream] and (writes or other_writes) and span.overlaps(other):
                raise Violation(f"{cause}: two accesses to {span.start:#x} are not ordered")


def read_words(address, count):
    return list((ctypes.c_int64 * count).from_address(address))


def store(address, value, type=ctypes.c_int64):
    type.from_address(address).value = value
