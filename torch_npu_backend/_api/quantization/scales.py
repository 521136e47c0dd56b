"""Chooses scales and rounds weights, with torchao, which is imported when it is first needed."""

import torch
from torch import Tensor

from torch_npu_backend._api.quantization.layers import Range, Weight

TINY = torch.finfo(torch.float32).tiny
# Values this far down are masks. They saturate, and don't stretch a range.
MASKED = -1e8
# 16 bits can spare one for inputs that go beyond those of calibration.
HEADROOM = 2


def per_channel(weight: Tensor, bits: int) -> Weight:
    from torchao.quantization import (
        MappingType,
        choose_qparams_affine_with_min_max,
        quantize_affine,
    )

    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    weight, block = weight.float().contiguous(), (1, *weight.shape[1:])
    least, most = weight.flatten(1).aminmax(dim=1)
    mapping = MappingType.SYMMETRIC_NO_CLIPPING_ERR
    scale, zero_point = choose_qparams_affine_with_min_max(
        least, most, mapping, block, torch.int8, low, high, zero_point_dtype=torch.int8
    )
    scale = scale.view(-1, *[1] * (weight.dim() - 1))
    integers = quantize_affine(weight, block, scale, zero_point, torch.int8, low, high)
    return Weight(integers, scale, relative_error(integers * scale, weight), bits)


def mean_error(weight: Tensor, rounded: Weight, input_mean: Tensor) -> Tensor:
    """What rounding adds to each output on average, which the bias can take back. Inputs after a
    ReLU are never negative, so this is most of the error, and a deep network adds it up."""
    error = (rounded.integers * rounded.scale - weight).reshape(*weight.shape[:2], -1).sum(2)
    groups = input_mean.view(-1, weight.shape[1], 1)
    return (error.view(len(groups), -1, weight.shape[1]) @ groups).flatten()


def relative_error(rounded: Tensor, weight: Tensor) -> float:
    return float(rounded.sub_(weight).norm() / weight.norm().clamp(min=TINY))


class Observer:
    """Finds the range of one activation."""

    def __init__(self, bits: int) -> None:
        from torchao.quantization.pt2e.observer import MinMaxObserver

        self._headroom = 1 if bits == 8 else HEADROOM
        self._observer = MinMaxObserver(dtype=torch.uint8 if bits == 8 else torch.int16)
        self.has_seen_values = False

    def add(self, x: Tensor) -> None:
        x = x.float()
        if x.numel() and x.min() < MASKED:
            x = x[x >= MASKED]
        if x.numel():
            self._observer(x * self._headroom)
            self.has_seen_values = True

    def range(self) -> Range:
        scale, zero_point = self._observer.calculate_qparams()
        return Range(scale.float().reshape(()), zero_point.to(self._observer.dtype).reshape(()))
