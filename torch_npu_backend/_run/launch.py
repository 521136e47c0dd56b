"""Launching a program: its sizes, fresh outputs, and inputs in the traced layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.layout import Layout
from torch_npu_backend._devices.contract import Executable
from torch_npu_backend._run.expressions import Expr, evaluate
from torch_npu_backend._run.plan import InputCheck, Launch

MAX_BINDINGS = 1024  # that are remembered for one launch


@dataclass(frozen=True)
class Binding:
    """All that a launch needs which depends on the call's sizes alone."""

    executable: Executable | None  # None if there is nothing to compute
    sizes: Sequence[int]
    outputs: Sequence[Layout]
    checks: Sequence[tuple[InputCheck, Layout]]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self.checks:
            inputs = list(inputs)
            for check, layout in self.checks:
                inputs[check.position] = _conformed(inputs[check.position], check.maker, layout)
        outputs = list(map(Layout.allocate, self.outputs))
        if self.executable:
            self.executable(inputs, outputs, self.sizes)
        return outputs


def bind(
    launch: Launch, values: Sequence[int], executable: Executable | None, sizes: list[Expr]
) -> Binding:
    """`values` are those of the launch's symbols, and `sizes` are what `executable` takes."""
    symbols = dict(zip(launch.symbols, values, strict=True))
    return Binding(
        executable,
        list(map(int, evaluate(sizes, symbols))),
        [spec.layout(symbols) for spec in launch.outputs.values()],
        [(check, check.spec.layout(symbols)) for check in launch.checks],
    )


def _conformed(tensor: torch.Tensor, maker: str, layout: Layout) -> torch.Tensor:
    if tensor.shape != layout.shape or tensor.dtype != layout.dtype or not tensor.is_cpu:
        raise DeviceError(
            f"{maker} gave {tensor.dtype}{list(tensor.shape)} on {tensor.device}, but was traced "
            f"as {layout.dtype}{list(layout.shape)} on cpu; its fake implementation is wrong"
        )
    return layout.conform(tensor)
