"""Binding a call's tensors to a program: sizes, fresh outputs, and inputs in the traced layout."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from torch_npu_backend._devices.contract import Executable
from torch_npu_backend._errors import DeviceError
from torch_npu_backend._frontend.nodes import origin_of, value_of
from torch_npu_backend._frontend.symbols import Sizes
from torch_npu_backend._runtime import pages

# As torch.empty_strided, without the dispatcher.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(node: fx.Node, symbols: Mapping[sympy.Symbol, int]) -> "Layout":
        tensor, sizes = value_of(node), Sizes(symbols)
        return Layout(sizes.type(tensor).shape, sizes.strides(tensor), tensor.dtype)

    @staticmethod
    def like(tensor: torch.Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def allocate(self) -> torch.Tensor:
        tensor = _empty_strided(self.shape, self.strides, self.dtype)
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


@dataclass(frozen=True)
class Launch:
    """All that a call needs which depends on its sizes alone."""

    executable: Executable | None  # None if there is nothing to compute
    sizes: Sequence[int]
    outputs: Sequence[Layout]
    # Dynamo guards the graph's inputs, but what PyTorch computes may differ from its trace.
    unguarded: Sequence[tuple[int, fx.Node, Layout]]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self.unguarded:
            inputs = list(inputs)
            for position, node, layout in self.unguarded:
                inputs[position] = _conformed(inputs[position], node, layout)
        outputs = list(map(Layout.allocate, self.outputs))
        if self.executable:
            self.executable(inputs, outputs, self.sizes)
        return outputs


def _conformed(tensor: torch.Tensor, node: fx.Node, layout: Layout) -> torch.Tensor:
    if tensor.shape != layout.shape or tensor.dtype != layout.dtype or not tensor.is_cpu:
        origin = origin_of(node)
        raise DeviceError(
            f"{origin.op} at {origin.source} gave {tensor.dtype}{list(tensor.shape)} on "
            f"{tensor.device}, but was traced as {layout.dtype}{list(layout.shape)} on cpu; "
            "its fake implementation is wrong"
        )
    return layout.conform(tensor)
