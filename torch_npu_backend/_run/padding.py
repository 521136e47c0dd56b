"""Runs a program that was built for a bucket of sizes: pads its inputs, and cuts its outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_npu_backend._devices.contract import Declined, Executable
from torch_npu_backend._run.typed_json import from_json

# The sizes of each axis's parts. An axis that was merged from others has padding after each.
Axes = list[list[int]]


@dataclass(frozen=True)
class Room:
    """The values that a size may have. Padded, it is `most`."""

    least: int
    most: int


@dataclass(frozen=True)
class Length:
    """An input that the program has after the Graph's own: a size, or `dividend` over it."""

    size: int
    dtype: torch.dtype
    dividend: int | None


@dataclass(frozen=True)
class Padding:
    """A size is named by its position among the sizes of a call."""

    rooms: list[Room]  # of the first sizes. The others are only numbers
    lengths: list[Length]
    inputs: list[Axes | None]  # None if the program takes the tensor as it is
    outputs: list[Axes | None]


def with_padding(program: Executable, manifest: dict[str, Any]) -> Executable:
    if "padding" not in manifest:
        return program
    return PaddedProgram(program, from_json(Padding, manifest["padding"]), manifest["updates"])


@dataclass(frozen=True)
class PaddedProgram:
    program: Executable
    padding: Padding
    updates: Sequence[int]  # the inputs that it writes to

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self.program.workspace_bytes(())

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        padding = self.padding
        for room, size in zip(padding.rooms, sizes, strict=False):
            if not room.least <= size <= room.most:
                raise Declined("a tensor is empty, or too large for its bucket")
        given = [
            x if axes is None else _padded(x.detach(), self._shape(axes))
            for x, axes in zip(inputs, padding.inputs, strict=True)
        ]
        made = [
            x if axes is None else torch.empty(self._shape(axes), dtype=x.dtype, device="cpu")
            for x, axes in zip(outputs, padding.outputs, strict=True)
        ]
        lengths = (_number(length, sizes[length.size]) for length in padding.lengths)
        self.program([*given, *lengths], made, ())
        written = ((inputs[at], given[at], padding.inputs[at]) for at in self.updates)
        for true, padded, axes in (*zip(outputs, made, padding.outputs, strict=True), *written):
            if axes is not None:
                parts = [at for axis in axes for at in axis]
                split = padded.view([padding.rooms[at].most for at in parts])
                real = split[tuple(slice(sizes[at]) for at in parts)]
                true.detach().copy_(real.reshape(true.shape))

    def _shape(self, axes: Axes) -> list[int]:
        return [math.prod(self.padding.rooms[at].most for at in parts) for parts in axes]


def _padded(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The last elements are repeated. Zeros could take a device out of its range, as divisors."""
    padded = torch.empty(shape, dtype=x.dtype, device="cpu")
    if not x.numel():
        return padded.zero_()
    padded[tuple(map(slice, x.shape))] = x
    for axis, (size, room) in enumerate(zip(x.shape, shape, strict=True)):
        if size < room:
            padded.narrow(axis, size, room - size).copy_(padded.narrow(axis, size - 1, 1).clone())
    return padded


def _number(length: Length, size: int) -> torch.Tensor:
    value = size if length.dividend is None else length.dividend / size
    return torch.tensor(value, dtype=length.dtype, device="cpu")
