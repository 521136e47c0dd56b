"""Runs a CPU program at a size of 1, though it was built on the assumption of 2 or more.

Packages of format 1 ask for that. It is mostly right, but a slice such as x[:2] keeps its
two rows. So each tensor is put between margins, and sizes at which those matter are refused.
"""

import ctypes
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from torch_npu_backend._base.memory import span
from torch_npu_backend._devices.contract import Executable, Fault
from torch_npu_backend._devices.host import arenas

# Bytes that read as zero, as NaN or -1, and as numbers far above and far below zero.
FILLS = (0x00, 0xFF, 0x7B, 0xFB)
BEYOND = (
    "the package can't take this call: at a dynamic size of 1, its program reaches beyond a "
    "tensor. Export the model again"
)


@dataclass(frozen=True)
class CopyWithMargins:
    tensor: torch.Tensor
    margins: tuple[torch.Tensor, torch.Tensor]

    @staticmethod
    def of(tensor: torch.Tensor, fill: int) -> "CopyWithMargins":
        # It would fit with each axis of size 1 doubled.
        length, margin = span(tensor), span(tensor) << tensor.shape.count(1)
        nbytes = (length + 2 * margin) * tensor.itemsize
        memory = torch.full((nbytes,), fill, dtype=torch.uint8, device="cpu")
        values = memory.view(tensor.dtype)
        values[margin : margin + length] = tensor.as_strided((length,), (1,))
        edge = margin * tensor.itemsize
        copy = values.as_strided(tensor.shape, tensor.stride(), margin)
        return CopyWithMargins(copy, (memory[:edge], memory[nbytes - edge :]))


@dataclass
class WithMargins:
    executable: Executable
    varying: Collection[int]  # the positions of the inputs that are not weights
    updated: Collection[int]
    _checked: set[tuple[int, ...]] = field(default_factory=set)

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self.executable.workspace_bytes(sizes)

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        if tuple(sizes) not in self._checked:
            self._check(inputs, outputs, sizes)
        results = self._run(inputs, outputs, sizes, fill=0)
        self._checked.add(tuple(sizes))
        targets = [*outputs, *(inputs[position] for position in self.updated)]
        for target, result in zip(targets, results, strict=True):
            _memory(target).copy_(_memory(result.tensor))

    def _run(
        self,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        sizes: Sequence[int],
        fill: int,
    ) -> list[CopyWithMargins]:
        """The outputs and then the updated inputs. The given tensors stay as they are."""
        copies = {at: CopyWithMargins.of(inputs[at], fill) for at in {*self.varying, *self.updated}}
        results = [CopyWithMargins.of(output, fill) for output in outputs]
        given = [copies[at].tensor if at in copies else x for at, x in enumerate(inputs)]
        self.executable(given, [result.tensor for result in results], sizes)
        return results + [copies[position] for position in self.updated]

    def _check(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        """Addresses depend on sizes alone, so one call stands for all that have its sizes."""
        outcomes: set[tuple[bytes, ...] | None] = set()
        for fill in FILLS:
            _fill_workspace(fill)
            try:
                with torch.random.fork_rng(devices=[]):
                    results = self._run(inputs, outputs, sizes, fill)
            except Fault:
                outcomes.add(None)
                continue
            if any((margin != fill).any() for result in results for margin in result.margins):
                raise ValueError(BEYOND)
            memories = (_memory(result.tensor).view(torch.uint8) for result in results)
            outcomes.add(tuple(memory.numpy().tobytes() for memory in memories))
        if len(outcomes) > 1:
            raise ValueError(BEYOND)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((span(tensor),), (1,))


def _fill_workspace(fill: int) -> None:
    """The values between a program's kernels lie in the arena that its next call will take."""
    arena = arenas.take(0)
    ctypes.memset(arena.address, fill, arena.nbytes)
    arenas.give_back(arena)
