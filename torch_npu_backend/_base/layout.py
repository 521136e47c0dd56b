"""A tensor's shape, strides and dtype, and fresh tensors that have them."""

import functools
import math
from dataclasses import dataclass

import torch

from torch_npu_backend._base import pages, torch_private


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def like(tensor: torch.Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def allocate(self) -> torch.Tensor:
        tensor = torch_private.empty_strided(self.shape, self.strides, self.dtype)
        if self._is_large:
            pages.prefer_huge_pages(tensor)
        return tensor

    @functools.cached_property
    def _is_large(self) -> bool:
        held = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return 0 not in self.shape and pages.is_large(math.prod(held) * self.dtype.itemsize)

    def conform(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, which has this shape and dtype, or a copy if it lacks these strides."""
        if tensor.stride() == self.strides and not (
            tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
        ):
            return tensor
        # Where the traced layout repeats one element along an axis, only one can be written.
        once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in self.strides)
        copy = self.allocate()
        copy[once].copy_(tensor[once])
        return copy
