"""Letting go of all that was made from frozen weights."""

import weakref
from typing import Protocol

from torch_npu_backend._base.watcher import forget_contents


class Holder(Protocol):
    """Holds values made from frozen weights."""

    def forget(self) -> None: ...


holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()


def refresh_weights() -> None:
    """Re-read frozen weights at the next call, after a write through an address that was kept."""
    forget_contents()
    for holder in list(holders):
        holder.forget()
