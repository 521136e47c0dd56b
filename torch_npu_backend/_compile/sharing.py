"""A program that equal regions share knows only the first one's ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base import tracing
from torch_npu_backend._devices.contract import Declined, Executable


@dataclass(frozen=True)
class Renamed:
    """Makes a profile, and a call that is declined, name another region's ops."""

    program: Executable
    origins: Mapping[str, dict[str, str]]  # by the name of the op that each stands in for

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        token = tracing.stand_ins.set(self.origins)
        try:
            self.program(inputs, outputs, sizes)
        except Declined as declined:
            declined.origin = declined.origin and Origin(**self.origins[declined.origin.name])
            raise
        finally:
            tracing.stand_ins.reset(token)

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self.program.workspace_bytes(sizes)
