"""Times a program with each of the kernels' tilings, and remembers the best for each kernel."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.notices import progress

TILINGS = 6  # as in native/runtime.h
TUNABLE = ("matmul", "convolution", "packed_product")
BUDGET_SECONDS, MAX_ROUNDS, MIN_ROUNDS = 15, 15, 3
# A smaller gain than this is more likely noise. Tilings differ only in the order of their sums.
MIN_GAIN, MAX_ERROR = 0.03, 1e-4

# Runs the program with a tiling for each task, changing nothing of the caller's. Gives each task's
# duration, and the results.
Trial = Callable[[bytes], tuple[list[int], list[torch.Tensor]]]


@dataclass(frozen=True)
class Tuner:
    cache: Cache
    identity: str  # of the CPU and the compiler

    def tilings(self, kernels: Sequence[str], sizes: Sequence[int], trial: Trial) -> bytes:
        """`kernels` names each task's kernel."""
        keys = {
            name: cache_key(self.identity, "tiling", name, repr((*sizes, torch.get_num_threads())))
            for name in kernels
            if name.startswith(TUNABLE)
        }
        cached = {name: self.cache.get(key) for name, key in keys.items()}
        best = {name: entry.manifest["tiling"] for name, entry in cached.items() if entry}
        if unknown := [name for name in keys if name not in best]:
            for name, tiling in _race(kernels, unknown, trial).items():
                best[name] = tiling
                self.cache.put(keys[name], Artifact({"tiling": tiling}, {}))
        return bytes(best.get(name, 0) for name in kernels)


def _race(kernels: Sequence[str], unknown: Sequence[str], trial: Trial) -> dict[str, int]:
    """In the whole program, so that each kernel finds the caches as it will in a real call."""
    deadline = time.perf_counter() + BUDGET_SECONDS
    _, expected = trial(bytes(len(kernels)))
    times: dict[int, dict[str, list[int]]] = {t: defaultdict(list) for t in range(TILINGS)}
    rounds = 0
    with progress("tuning kernels", MAX_ROUNDS) as bar:
        while rounds < MAX_ROUNDS and time.perf_counter() < deadline:
            for tiling in list(times):
                if time.perf_counter() > deadline:
                    break
                durations, results = trial(bytes([tiling]) * len(kernels))
                if tiling and not all(map(_agree, results, expected)):
                    del times[tiling]
                    continue
                for name, duration in zip(kernels, durations, strict=True):
                    times[tiling][name].append(duration)
            rounds += 1
            bar.update()

    def winner(name: str) -> int:
        enough = MIN_ROUNDS * kernels.count(name)
        medians = {
            t: statistics.median(by[name]) for t, by in times.items() if len(by[name]) >= enough
        }
        best = min(medians, key=medians.__getitem__, default=0)
        return best if best and medians[best] < (1 - MIN_GAIN) * medians[0] else 0

    return {name: winner(name) for name in unknown}


def _agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    allowed = max(MAX_ERROR, torch.finfo(expected.dtype).eps) * largest
    return torch.allclose(actual, expected, rtol=0, atol=allowed, equal_nan=True)
