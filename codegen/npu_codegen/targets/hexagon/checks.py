"""Checks of a call's values. A loaded program needs these, so they import none of the compiler.

The caller measures the extremes of its inputs and results. The program measures those of other
tensors, and returns them as one more output. A check names measurements by their position in the
list of all: two for each input, two for each result, and then the program's own.

A deployed model applies the same records in `native/boundary.cpp`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

ABSORBS = -1e30  # a mask from here down, such as finfo.min, rounds away what is added to it

# Why a call is declined.
LARGE_INTEGER = "an integer input is too large for the NPU to keep it exact"
LARGE_INPUT = "an input is NaN or beyond float16's range"
NOT_WHOLE = "a mask is multiplied by an input that doesn't hold whole numbers"
ROUNDS_TO_ZERO = "an input that is compared with zero is too small for float16"
SMALL_INPUT = "an input is too small for float16"
LARGE_RESULT = "a result is NaN or beyond float16's range"


@dataclass(frozen=True)
class Limits:
    """The values that an input may have. The caller checks them before it narrows the input."""

    largest: float  # in magnitude
    mask_levels: Sequence[float] | None  # for `clamp_mask`, if it is a mask
    is_whole: bool
    run: int  # no run of this many elements may be too small for float16, unless it is zeros
    is_compared_with_zero: bool = False  # so no element may round to zero
    sole_ranges: Sequence[Sequence[float]] = ()  # for `clamp_mask`
    # If it indexes an axis, that axis's size. The program would read wherever a bad index points.
    indexes: int | None = None


@dataclass(frozen=True)
class RangeCheck:
    reason: str
    origins: list[Any]  # of the op to name, if it has one
    least: int
    most: int
    low: float
    high: float
    floor: float
    zero_with: Sequence[int] | None
    rescalable: bool = False  # whether a program with more headroom might pass
    shortcut: str = ""  # without which a program might pass

    def passes(self, measured: Sequence[float]) -> bool:
        least, most = measured[self.least], measured[self.most]
        if not self.low <= least <= most <= self.high:  # which NaN fails too
            return False
        if least or most or self.zero_with is None:
            return not 0 < max(most, -least) < self.floor
        return any(not (measured[2 * at] or measured[2 * at + 1]) for at in self.zero_with)


def clamp_mask(
    values: np.ndarray, levels: Sequence[float], sole_ranges: Sequence[Sequence[float]]
) -> np.ndarray:
    """A mask that has just one finite number, between a range's two ends, takes its level."""
    masked, absorbing, hidden = map(np.float32, levels)
    numbers = values[(values < masked) & (values > -np.inf)]
    level = masked
    if numbers.size and (number := numbers.min()) == numbers.max():
        level = np.float32(
            next((to for low, high, to in sole_ranges if low < number < high), masked)
        )
    finite = np.where(values <= ABSORBS, absorbing, np.where(values < masked, level, values))
    return np.where(values == -np.inf, hidden, finite)
