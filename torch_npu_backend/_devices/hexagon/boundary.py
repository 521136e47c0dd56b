"""The casts and checks of a call's tensors on their way to the NPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from npu_codegen.ir.half import LARGEST_WHOLE, SMALLEST_NORMAL
from npu_codegen.targets.hexagon import checks
from npu_codegen.targets.hexagon.checks import Limits, clamp_mask
from torch_npu_backend._devices.contract import Declined, Fault


@dataclass(frozen=True)
class Input:
    name: str
    dtype: torch.dtype
    shape: list[int]
    limits: Limits

    @staticmethod
    def read(port: dict[str, Any]) -> "Input":
        return Input(
            port["name"], getattr(torch, port["dtype"]), port["shape"], Limits(**port["limits"])
        )

    def clamped(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor, levels = tensor.detach(), self.limits.mask_levels
        if not levels:
            return tensor
        return torch.from_numpy(clamp_mask(tensor.float().numpy(), levels, self.limits.sole_ranges))

    def narrowed(self, tensor: torch.Tensor) -> np.ndarray:
        narrowed = tensor.to(self.dtype, memory_format=torch.contiguous_format)
        return narrowed.contiguous().view(self.shape).numpy()

    def check_indices(self, tensor: torch.Tensor) -> None:
        if (size := self.limits.indexes) is not None:
            least, most = extremes(tensor)
            if least < 0 or most >= size:
                raise Fault("an index is out of range", IndexError)

    def admit(self, tensor: torch.Tensor, largest: float) -> None:
        """Raises `Declined` if narrowing would change the meaning of `tensor`."""
        limits = self.limits
        if not tensor.is_floating_point():
            if largest > limits.largest:
                raise Declined(checks.LARGE_INTEGER)
            return
        if not largest <= limits.largest:
            raise Declined(checks.LARGE_INPUT)
        if limits.is_whole and (largest > LARGEST_WHOLE or tensor.frac().any()):
            raise Declined(checks.NOT_WHOLE)
        if tensor.dtype is torch.float16:
            return
        if limits.is_compared_with_zero and tensor.half().count_nonzero() < tensor.count_nonzero():
            raise Declined(checks.ROUNDS_TO_ZERO)
        if limits.run < tensor.numel():
            runs = tensor.reshape(-1, limits.run).abs().amax(1)
            largest = runs.masked_fill(runs == 0, 1).min().item()
        if 0 < largest < SMALLEST_NORMAL:
            raise Declined(checks.SMALL_INPUT)


def extremes(tensor: torch.Tensor) -> list[float]:
    """The least and the greatest. Both are NaN if there is one."""
    return [end.item() for end in torch.aminmax(tensor)]
