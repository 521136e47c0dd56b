"""A device's copies of the state in the CPU's memory, which last from one call to the next.

The tensor is always the truth. A copy is used only while the watcher says that nothing else has
written to the tensor, and goes when the tensor does.
"""

import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_npu_backend._base.memory import may_overlap
from torch_npu_backend._base.watcher import stamp_of


@dataclass(eq=False)
class Mirror:
    copy: Any = None  # in the device's own form
    stamp: int | None = None  # the tensor's, when the two were last equal

    @property
    def is_current(self) -> bool:
        return self.stamp is not None


class Mirrors:
    """Those of one device. Its programs share them, and the last takes them with it."""

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, dict[Hashable, Mirror]] = (
            weakref.WeakKeyDictionary()
        )

    def of(self, tensor: torch.Tensor) -> Mirror:
        """Unless it is current, the caller fills it and then calls `mark_current`."""
        views, stamp = self._by_storage.setdefault(tensor.untyped_storage(), {}), stamp_of(tensor)
        key = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if (mirror := views.get(key)) is None:
            # Otherwise a slice that moves along its storage would leave a copy at each place.
            for other, old in list(views.items()):
                if old.copy is not None and (stamp is None or old.stamp != stamp):
                    views.pop(other, None)
            mirror = views[key] = Mirror()
        if mirror.stamp != stamp:
            mirror.stamp = None
        return mirror


_shared: weakref.WeakValueDictionary[Hashable, Mirrors] = weakref.WeakValueDictionary()


def mirrors_of(device: Hashable) -> Mirrors:
    return _shared.setdefault(device, Mirrors())


def mark_current(mirror: Mirror, tensor: torch.Tensor) -> None:
    mirror.stamp = stamp_of(tensor)


def mark_current_after_writes(
    mirrors: Mapping[int, Mirror], inputs: Sequence[torch.Tensor], written: Collection[int]
) -> None:
    """A call has written to some inputs, and the same to their `mirrors`. Both are by position."""
    writers: dict[Any, list[int]] = {}
    for position in written:
        writers.setdefault(inputs[position].untyped_storage(), []).append(position)
    for position, mirror in mirrors.items():
        tensor = inputs[position]
        nearby = writers.get(tensor.untyped_storage(), [])
        if nearby and not any(at != position and may_overlap(tensor, inputs[at]) for at in nearby):
            mark_current(mirror, tensor)
