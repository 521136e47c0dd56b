"""Rounds a matrix to four bits, with a scale for each group of weights in a row.

With calibration this is GPTQ (Frantar et al., 2022): columns are rounded one at a time, and each
makes up for the errors before it, as far as its input moves with theirs. torchao's needs CUDA.
"""

import torch
from torch import Tensor

from torch_npu_backend._api.quantization.layers import Weight
from torch_npu_backend._api.quantization.moments import Moments
from torch_npu_backend._api.quantization.scales import TINY, relative_error
from torch_npu_backend._base.quantized_ops import pack

LOW, HIGH = -8, 7
# A group's largest weight is tried at this many steps beyond the last integer.
OVERSHOOTS = (0.0, -0.6, -0.3, 0.3, 0.6, 0.9)
ELEMENTS_AT_ONCE = 1 << 18  # so that the search stays in the CPU's caches
COLUMNS_AT_ONCE = 64  # the errors before such a block reach it in one matmul
# GPTQ's usual 0.01 fits the calibration more closely, and other inputs less well.
LEAST_DAMPING = 0.2


def in_groups(weight: Tensor, size: int, moments: Moments | None) -> Weight:
    """`size` is even, and divides the rows of `weight`."""
    weight = weight.float().contiguous()
    if moments and moments.rows:
        spans = zip(weight.split(moments.span, 1), moments.sums, strict=True)
        parts = [_compensated(part, size, _damped(sums, moments.rows)) for part, sums in spans]
        integers, scale = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    else:
        scale = _scales(weight, size, weight.new_ones(weight.shape[1]))
        integers = (weight / scale.repeat_interleave(size, 1)).round_().clamp_(LOW, HIGH)
    error = relative_error(integers * scale.repeat_interleave(size, 1), weight)
    return Weight(pack(integers, size, LOW), scale, error)


def _damped(sums: Tensor, rows: int) -> Tensor:
    """Trusts the data less, the fewer `rows` it has. Inputs that were always zero then count a
    little too, and the result is always far from singular."""
    if (mean := sums.diagonal().mean()) < TINY:
        return torch.eye(len(sums), dtype=sums.dtype, device=sums.device)
    hessian, damping = sums / mean, LEAST_DAMPING + len(sums) / rows
    hessian.diagonal().add_(damping * (hessian.diagonal() + 1) / 2)
    return hessian


def _compensated(weight: Tensor, size: int, hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Integers and scales whose error E has a small E @ hessian @ Eᵀ."""
    # The strongest inputs go first, while the most columns are left to make up for them. Scales
    # are chosen beforehand, so that groups stay adjacent weights.
    scale = _scales(weight, size, hessian.diagonal())
    backwards = hessian.diagonal().argsort(stable=True)
    order = backwards.flip(0)
    factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
    shares = (factor / factor.diagonal()).t().contiguous()  # [j, i]: of i's error, what j takes on

    columns, steps = weight.t()[order].contiguous(), scale.t()[order // size].contiguous()
    integers, errors = columns.clone(), columns.clone()
    for first in range(0, len(columns), COLUMNS_AT_ONCE):
        block = slice(first, first + COLUMNS_AT_ONCE)
        integers[block].addmm_(shares[block, :first], errors[:first])
        for at in range(len(columns))[block]:
            wanted = integers[at].addmv_(errors[first:at].t(), shares[at, first:at])
            rounded = wanted.div_(steps[at]).round_().clamp_(LOW, HIGH)
            errors[at].addcmul_(rounded, steps[at], value=-1)
    return integers[order.argsort()].t().contiguous(), scale


def _scales(weight: Tensor, size: int, importance: Tensor) -> Tensor:
    parts = weight.unflatten(1, (-1, size)).split(max(1, ELEMENTS_AT_ONCE // weight.shape[1]))
    return torch.cat([_best_scale(part, importance.reshape(-1, size)) for part in parts])


def _best_scale(groups: Tensor, importance: Tensor) -> Tensor:
    """The one with the least weighted squared error. Its sign puts a group's largest weight at
    `LOW`, the longer end of the range: with so few integers, none can be left unused."""
    least, most = groups.amin(-1), groups.amax(-1)
    peak = torch.where(most > -least, most, least)
    unit = groups / torch.where(peak == 0, 1, peak)[..., None]
    best, best_gain = torch.zeros_like(peak), torch.zeros_like(peak)
    for overshoot in OVERSHOOTS:
        integers = (unit * (LOW - overshoot)).round_().clamp_(LOW, HIGH)
        weighted = integers * importance
        overlap = (weighted * unit).sum(-1)
        fitted = overlap / (weighted * integers).sum(-1).clamp_(min=TINY)
        gain = fitted * overlap
        best, best_gain = torch.where(gain > best_gain, fitted, best), gain.maximum(best_gain)
    scale = best * peak
    return torch.where(scale.abs() < TINY, TINY, scale)
