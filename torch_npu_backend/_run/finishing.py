"""The programs that a package holds as sources. Each is built when it is first called."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._devices.contract import Device, Executable
from torch_npu_backend._run.replay import tried_here


class Finisher:
    def __init__(self, device: Device, unfinished: Mapping[int, Artifact]) -> None:
        self._device, self._unfinished = device, unfinished
        self._finished: dict[int, Executable] = {}
        self._lock = threading.Lock()

    def executable(self, number: int) -> Executable:
        """A build doesn't hold up the calls of programs that are finished."""
        if number not in self._finished:
            with self._lock:
                if number not in self._finished:
                    built = self._device.finish(self._unfinished, number).items()
                    self._finished |= {at: tried_here(self._device, each) for at, each in built}
        return self._finished[number]


@dataclass(frozen=True)
class Unfinished:
    finisher: Finisher
    number: int

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return 0  # nothing is loaded yet

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        self.finisher.executable(self.number)(inputs, outputs, sizes)
