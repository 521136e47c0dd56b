"""Seeded random inputs for a trial. A package keeps their recipes: a range for each input."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from torch_npu_backend._base.layout import Layout

ATTEMPTS, TAMED_FROM = 4, 2  # the later attempts are unlike the example
MASKS_BELOW = -4096
MASKED_SHARE = 0.25
MOST_SHUFFLED = 1 << 20
LONGEST_PATTERN = 4096


@dataclass(frozen=True)
class Noise:
    """Uniform values from `low` to `high`, or else a `pattern` that repeats."""

    low: float
    high: float
    whole: bool
    masked: bool = False  # with -inf in places, though never first in a row
    pattern: list[float] = field(default_factory=list)

    def tensor(self, layout: Layout, seed: int) -> torch.Tensor:
        # NumPy promises that this generator's numbers never change.
        random, count = np.random.RandomState(seed), math.prod(layout.shape)
        low, choices = int(self.low), int(self.high) - int(self.low) + 1
        values: np.ndarray
        if self.pattern:
            values = np.resize(self.pattern, count)
        elif not self.whole:
            values = random.uniform(self.low, self.high, count)
        elif count <= choices <= MOST_SHUFFLED:  # a write to repeated indices has no one answer
            values = low + random.permutation(choices)[:count]
        else:
            values = random.randint(low, min(low + choices, 2**63), count, np.int64)
        tensor = torch.from_numpy(values).view(layout.shape).to(layout.dtype)
        if self.masked and tensor.dim():
            hidden = torch.from_numpy(random.uniform(size=count) < MASKED_SHARE)
            tensor[..., 1:].masked_fill_(hidden.view(layout.shape)[..., 1:], -math.inf)
        return layout.conform(tensor)


def proves_little(tensor: torch.Tensor) -> bool:
    """Whether it is all one value, or repeats along an axis, so that a mix-up would not show."""
    if tensor.numel() <= 1:
        return tensor.numel() == 1 and tensor.item() in (0, 1)
    axes = (at for at, size in enumerate(tensor.shape) if size > 1 and tensor.stride(at))
    return any(bool((tensor == tensor.narrow(axis, 0, 1)).all()) for axis in axes)


def is_told_by_range(tensor: torch.Tensor) -> bool:
    """Whether its extremes, which a recipe keeps, say all about it: it is one value, or a count."""
    if tensor.is_complex() or not tensor.numel():
        return False
    steps = (
        tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1).double() - tensor.min().item()
    )
    return not steps.any() or bool((steps == torch.arange(steps.shape[1], device="cpu")).all())


def first_rows_of(table: torch.Tensor) -> Noise | None:
    """A table, such as rotary sines, has a structure without which a model may be chaotic."""
    if not table.is_floating_point() or proves_little(table) or not table.dim():
        return None
    width = table.shape[-1]
    rows = table.flatten()[: LONGEST_PATTERN // width * width] if width else table.flatten()
    if not len(rows) or not (rows.abs() < -MASKS_BELOW).all():
        return None
    pattern = [float(f"{value:.4g}") for value in rows.tolist()]
    return Noise(min(pattern), max(pattern), whole=False, pattern=pattern)


def noise_like(example: torch.Tensor, attempt: int) -> Noise:
    """First like the example. Later attempts are tamer, for models that refuse the earlier ones."""
    if not example.is_floating_point():
        return _integers_like(example, attempt)
    masked = bool((example < MASKS_BELOW).any()) and not (example > -MASKS_BELOW).any()
    ordinary = example[example.isfinite() & ((example >= MASKS_BELOW) | (not masked))].double()
    if attempt >= TAMED_FROM or not len(ordinary):
        return Noise(-1 if attempt == TAMED_FROM else 0.5, 1, whole=False)
    low, high = (end.item() for end in ordinary.aminmax())
    if attempt == 1 and low >= 0 and high <= 1 and not ordinary.frac().any():
        return Noise(0, 1, whole=True)
    if low == high:
        return Noise(-(abs(high) or 1), abs(high) or 1, whole=False, masked=masked)
    mean, reach = ordinary.mean().item(), math.sqrt(3) * ordinary.std().item()
    return Noise(max(low, mean - reach), min(high, mean + reach), whole=False, masked=masked)


def _integers_like(example: torch.Tensor, attempt: int) -> Noise:
    low, high = map(int, example.aminmax()) if example.numel() else (0, 0)
    is_count = example.dim() and 1 < example.shape[-1] == high - low + 1 <= LONGEST_PATTERN
    if attempt == 1 and is_count and is_told_by_range(example):  # positions keep their order
        return Noise(low, high, whole=True, pattern=list(range(low, high + 1)))
    widened = (min(low, 0), max(high, 1)) if low == high else (low, high)
    low, high = [widened, (low, high), (low, high), (0, 1)][attempt]
    return Noise(low, high, whole=True)
