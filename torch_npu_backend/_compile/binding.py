"""Binding a call's tensors to a program: sizes, fresh outputs, and inputs in the traced layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.float_status import note_overflow
from torch_npu_backend._base.layout import Layout
from torch_npu_backend._devices.contract import Executable
from torch_npu_backend._frontend.nodes import origin_of, value_of
from torch_npu_backend._frontend.overflow import NO_OVERFLOW
from torch_npu_backend._frontend.symbols import Sizes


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


def layout_of(node: fx.Node, symbols: Mapping[sympy.Symbol, int]) -> Layout:
    tensor, sizes = value_of(node), Sizes(symbols)
    return Layout(sizes.type(tensor).shape, sizes.strides(tensor), tensor.dtype)


def _conformed(tensor: torch.Tensor, node: fx.Node, layout: Layout) -> torch.Tensor:
    if tensor.shape != layout.shape or tensor.dtype != layout.dtype or not tensor.is_cpu:
        origin = origin_of(node)
        raise DeviceError(
            f"{origin.op} at {origin.source} gave {tensor.dtype}{list(tensor.shape)} on "
            f"{tensor.device}, but was traced as {layout.dtype}{list(layout.shape)} on cpu; "
            "its fake implementation is wrong"
        )
    return layout.conform(tensor)


@dataclass(frozen=True)
class Watched:
    """Runs a program whose last output is the position in `origins` of the first op to overflow."""

    program: Executable
    origins: Sequence[Origin]

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        first = torch.empty((), dtype=torch.int32, device="cpu")
        self.program(inputs, [*outputs, first], sizes)
        if first != NO_OVERFLOW:
            note_overflow(self.origins[int(first)])

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self.program.workspace_bytes(sizes)
