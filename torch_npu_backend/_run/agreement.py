"""How far a device's answer is from eager's, and how far rounding alone would take it."""

import math
from dataclasses import dataclass

import torch

# Shares of a result's largest value. Rounding stays well below these, even in a deep model.
FULL_TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2
# Eager's own bfloat16 is that coarse, and a sum in another order can round to the next integer.
COARSE_TOLERANCE = 0.2
NEGLIGIBLE = 1e-3  # a result that is all but zero is judged against this
MASK = -1e8  # a value below this sets no scale for the others
# Where rounding can tip a comparison, this share of the elements may be anything.
TIPPED = 0.01


@dataclass(frozen=True)
class Tolerance:
    share: float
    tips: bool  # whether a comparison or a rounding has a computed float as its operand

    def breach(self, got: torch.Tensor, want: torch.Tensor, scale: float | None = None) -> str:
        """How `got` is wrong, or "". `scale` is the largest value, if `want` is only a sample."""
        if (error := self.error(got, want, scale)) <= self.share:
            return ""
        if not want.is_floating_point():
            return "with other integers or booleans than eager's"
        return f"{error:.0%} off" if error < math.inf else "with a NaN or an infinity"

    def error(self, got: torch.Tensor, want: torch.Tensor, scale: float | None = None) -> float:
        """The mean is judged too, since one huge channel would hide a fault in all the others."""
        errors = differences(got, want).flatten()
        if spared := math.ceil(TIPPED * len(errors)) * (self.tips and len(errors) > 1):
            errors = errors.sort().values[:-spared]
        if not errors.any():
            return 0
        if not want.is_floating_point():
            return math.inf
        sizes = magnitudes(want)
        worst = errors.max().item() / max(scale or sizes.max().item(), NEGLIGIBLE)
        return max(worst, errors.mean().item() / max(sizes.mean().item(), NEGLIGIBLE))


def differences(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """Infinite where just one is NaN, and where integers differ."""
    same = (got == want) | (got.isnan() & want.isnan())
    if not (want.is_floating_point() or want.is_complex()):
        return torch.where(same, 0, math.inf)
    wide = torch.promote_types(want.dtype, torch.float32)
    apart = (got.to(wide) - want.to(wide)).abs().nan_to_num(math.inf, math.inf)
    return apart.masked_fill_(same, 0)


def magnitudes(want: torch.Tensor) -> torch.Tensor:
    sizes = want.abs().to(torch.promote_types(want.abs().dtype, torch.float32))
    return sizes.masked_fill(~want.isfinite() | (want.real < MASK), 0)


def largest_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """Over eager's largest value."""
    errors = differences(got, want)
    if not errors.any():
        return 0.0
    if not (want.is_floating_point() or want.is_complex()):
        return math.inf
    return errors.max().item() / max(magnitudes(want).max().item(), NEGLIGIBLE)
