"""Where the time of a call goes, while a profile is being taken."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Span:
    # A task's place ("aicore", "aicpu", "custom"), a fallback ("cpu"), a boundary "copy", or a
    # whole "call" of a graph.
    kind: str
    name: str
    start: int  # nanoseconds, by time.perf_counter_ns
    duration: int
    origins: Sequence[dict[str, str]] = ()
    stream: int = 0
    flops: int = 0
    bytes_moved: int = 0
    mode: str = "cpu"  # what ran it: "cpu", "emulator" or "hardware"


# The thread, and its spans. They are made when the profile is read, to keep that out of the calls.
Recording = list[tuple[int, Callable[[], Sequence[Span]]]]

recordings: list[Recording] = []  # one for each open profile
rehearsing: ContextVar[bool] = ContextVar("rehearsing", default=False)
# While a shared program runs: the origins to record, by the names of its own.
stand_ins: ContextVar[Mapping[str, dict[str, str]] | None] = ContextVar("stand_ins", default=None)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Runs that aren't the user's calls leave no trace in a profile, or in the float status."""
    token = rehearsing.set(True)
    try:
        yield
    finally:
        rehearsing.reset(token)


def record(spans: Callable[[], Sequence[Span]]) -> None:
    others = stand_ins.get()

    def renamed() -> Sequence[Span]:
        if others is None:
            return spans()
        return [replace(s, origins=[others[o["name"]] for o in s.origins]) for s in spans()]

    for recording in () if rehearsing.get() else recordings:
        recording.append((threading.get_ident(), renamed))


@contextlib.contextmanager
def span(
    kind: str,
    name: str,
    origins: Sequence[dict[str, str]] = (),
    bytes_moved: int | Callable[[], int] = 0,
    mode: str = "cpu",
) -> Iterator[None]:
    """`bytes_moved` is a function if it is known only at the end."""
    start = time.perf_counter_ns()
    yield
    if recordings:
        duration = time.perf_counter_ns() - start
        moved = bytes_moved() if callable(bytes_moved) else bytes_moved
        made = Span(kind, name, start, duration, origins, 0, 0, moved, mode)
        record(lambda: [made])
