"""When weights that were frozen by default, and not by request, are better read in place."""

from collections import Counter
from collections.abc import Sequence

import torch

from torch_npu_backend._base.free_memory import free_bytes
from torch_npu_backend._base.watcher import Stamp, exposed
from torch_npu_backend._devices.contract import ReadInPlace

# All packed copies together, of the memory that they and what is still free come to.
MEMORY_SHARE = 1 / 4
# Packing takes as long as a few calls, so a copy that serves fewer than these has not paid.
CALLS_THAT_PAY = 20
MAX_CHANGES = 3


class Choice:
    """Of one program. Each check raises `ReadInPlace`, with positions among its inputs."""

    def __init__(self, positions: list[int]) -> None:
        self._positions = positions
        self._changes: Counter[int] = Counter()
        self._wasted: Sequence[Stamp] = ()

    def check_holders(self, inputs: Sequence[torch.Tensor]) -> None:
        if found := exposed(inputs, self._positions):
            raise ReadInPlace(
                found, "another process, library or tensor shares their memory, and may write to it"
            )

    def retire(self, stamps: Sequence[Stamp], calls: int) -> None:
        """What was prepared from these weights is out of date."""
        self._wasted = stamps if calls < CALLS_THAT_PAY else ()
        if not self._wasted:
            self._changes.clear()

    def check_changes(self, stamps: Sequence[Stamp]) -> None:
        wasted, self._wasted = self._wasted, ()
        triples = zip(self._positions, wasted, stamps, strict=False)
        self._changes.update(position for position, old, new in triples if old != new)
        if found := [at for at, count in self._changes.items() if count >= MAX_CHANGES]:
            raise ReadInPlace(found, "they keep changing")

    def check_room(self, needed: int, held: int) -> None:
        if held + needed > MEMORY_SHARE * (held + (free := free_bytes())):
            reason = f"packing them takes {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
            raise ReadInPlace(self._positions, reason)
