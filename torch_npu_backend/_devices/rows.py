"""The caller's half of an update by rows: `passes/updates.py` says what to write, and where."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_npu_backend._devices.driver import TYPE_CODES

Tensors = Sequence[torch.Tensor]
NUMBERS, RETURNED, INPUT, UPDATED_INPUT = range(4)  # the kinds of operand, as in native/rows.h


@dataclass(frozen=True)
class Rows:
    """New values for a part of one of a call's inputs."""

    view: Mapping[str, Any]
    index: tuple[Any, ...]
    values: torch.Tensor

    @property
    def position(self) -> int:
        return self.view["input"]

    def read_from(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` is that input, or has its strides."""
        return _view(tensor, self.view)[self.index]

    def write_to(self, tensor: torch.Tensor, values: torch.Tensor | None = None) -> None:
        values = self.values if values is None else values
        _view(tensor, self.view)[self.index] = values.to(tensor.dtype)


class RowWriter:
    def __init__(self, manifest: Mapping[str, Any]) -> None:
        described = manifest["rows"]
        self._writes, self._outputs = described["writes"], described["outputs"]
        self._updated = set(manifest["updates"])
        targets = {write["target"]["input"] for write in self._writes}
        # The positions of the other inputs that are updated. The device returns all of each.
        self.whole = [at for at in manifest["updates"] if at not in targets]

    def allocate(self) -> list[torch.Tensor]:
        """The outputs that a program has for this, after its Graph's own."""
        return [
            torch.empty(output["shape"], dtype=getattr(torch, output["dtype"]), device="cpu")
            for output in self._outputs
        ]

    def rows(self, inputs: Tensors, returned: Tensors) -> list[Rows]:
        """In the order in which to write them. No input may have been written yet."""

        def operand(source: Mapping[str, Any]) -> torch.Tensor:
            if "numbers" in source:
                return torch.tensor(source["numbers"], dtype=torch.int64, device="cpu")
            if "output" in source:
                return returned[source["output"]]
            position = source["view"]["input"]
            view = _view(inputs[position], source["view"])
            return view.clone() if position in self._updated else view

        found = []
        for write in self._writes:
            indices = (operand(index).expand(write["grid"]) for index in write["indices"])
            index = (*[slice(None)] * write["axis"], *indices, ...)
            found.append(Rows(write["target"], index, operand(write["values"])))
        return found


def rows_table(manifest: Mapping[str, Any]) -> list[int]:
    """A program's updates by rows, as the int64s that `RowWriter` of native/rows.h reads."""

    def sizes(items: Sequence[int]) -> list[int]:
        return [len(items), *items]

    def view(found: Mapping[str, Any]) -> list[int]:
        return [found["input"], *sizes(found["shape"]), *sizes(found["strides"]), found["offset"]]

    def operand(source: Mapping[str, Any]) -> list[int]:
        if "numbers" in source:
            numbers = np.array(source["numbers"], np.int64)
            return [NUMBERS, *sizes(numbers.shape), *numbers.reshape(-1).tolist()]
        if "output" in source:
            return [RETURNED, source["output"]]
        is_updated = source["view"]["input"] in manifest["updates"]
        return [UPDATED_INPUT if is_updated else INPUT, *view(source["view"])]

    described = manifest["rows"]
    table = [len(described["outputs"])]
    for output in described["outputs"]:
        dtype = getattr(torch, output["dtype"])
        table += [TYPE_CODES[dtype].value, 8 * dtype.itemsize, *sizes(output["shape"])]
    table.append(len(described["writes"]))
    for write in described["writes"]:
        table += [*view(write["target"]), write["axis"], *sizes(write["grid"])]
        table.append(len(write["indices"]))
        table += [n for source in (*write["indices"], write["values"]) for n in operand(source)]
    return table


def _view(tensor: torch.Tensor, view: Mapping[str, Any]) -> torch.Tensor:
    offset = tensor.storage_offset() + view["offset"]
    return tensor.detach().as_strided(view["shape"], view["strides"], offset)
