"""Running the steps of a build side by side.

`ThreadPoolExecutor` takes no work once the main thread has ended, and a server's other threads may
go on to meet new sizes long after that.
"""

# PyTorch imports these when it first traces a graph, which fails if the main thread has ended.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

Result = TypeVar("Result")


def side_by_side(
    jobs: Iterable[Callable[[], Result]],
    threads: int | None = None,
    after_each: Callable[[], object] = lambda: None,
) -> list[Result]:
    """The jobs' results, in order. The caller's thread is one of the `threads`, and takes the first
    job. After an error or Ctrl-C no more jobs start, and those that run are waited for."""
    waiting = deque(enumerate(jobs))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def take() -> tuple[int, Callable[[], Result]] | None:
        try:
            return waiting.popleft()
        except IndexError:
            return None

    def work(taken: tuple[int, Callable[[], Result]] | None) -> None:
        while taken:
            position, job = taken
            try:
                results[position] = job()
                after_each()
            except BaseException as error:
                waiting.clear()
                errors[position] = error
            taken = take()

    count = min(len(waiting), threads or len(waiting))
    first, helpers = take(), []
    try:
        for _ in range(count - 1):
            if (taken := take()) is None:
                break
            helper = threading.Thread(target=work, args=(taken,), name="npu-build")
            try:
                helper.start()
            except RuntimeError:  # Python 3.12 may refuse a thread once the main one has ended
                waiting.appendleft(taken)
                break
            helpers.append(helper)
        work(first)
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        # Ctrl-C also ends the compilers that other jobs run, and their errors must not hide it.
        raise errors[min(errors, key=lambda at: (isinstance(errors[at], Exception), at))]
    return [results[position] for position in sorted(results)]
