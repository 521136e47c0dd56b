"""The machine's measured limits: multiply-adds and memory reads per second."""

import ctypes
import functools
import time
from collections.abc import Callable

import torch

from torch_npu_backend._base.cache import Cache
from torch_npu_backend._devices.host.build import build_library
from torch_npu_backend._devices.host.driver import Call
from torch_npu_backend._devices.host.generate import sources_of
from torch_npu_backend._devices.host.loading import address_of, torch_library
from torch_npu_backend._devices.toolchain import (
    VECTOR_EXTENSIONS,
    Compiler,
    find_compiler,
    open_library,
)

STEPS = 2_000_000
MEBIBYTES = 512  # well beyond the last-level cache
# Threads that have just woken may share a core, until the system moves one.
SECONDS = 0.3


def measure_limits(threads: int) -> dict[str, float] | None:
    """The best of many runs, as `flops_per_s` and `bytes_per_s`; None without a C++ compiler."""
    compiler = find_compiler(needs=VECTOR_EXTENSIONS)
    if compiler is None:
        return None
    library = _library(compiler)
    library.npu_multiply_add.restype = library.npu_read.restype = ctypes.c_int64
    call = Call(address_of(torch_library(), "torch_parallel_for"), threads)
    data = torch.ones(MEBIBYTES << 18, dtype=torch.float32, device="cpu")
    start = ctypes.c_void_p(data.data_ptr())
    return {
        "flops_per_s": _best_rate(lambda: library.npu_multiply_add(call, ctypes.c_int64(STEPS))),
        "bytes_per_s": _best_rate(lambda: library.npu_read(call, start, ctypes.c_int64(MEBIBYTES))),
    }


known_limits = functools.cache(measure_limits)


@functools.cache
def _library(compiler: Compiler) -> ctypes.CDLL:
    sources = sources_of([], "limits.cpp")
    return open_library(build_library(compiler, compiler.identity(), sources, Cache(None, 0)))


def _best_rate(work: Callable[[], int]) -> float:
    best, end = 0.0, time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        best = max(best, work() / (time.perf_counter() - start))
    return best
