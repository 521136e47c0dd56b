"""All that holds values made from frozen weights, so that it can be told to let go of them."""

import weakref
from typing import Protocol


class Holder(Protocol):
    def forget(self) -> None: ...


holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()


def refresh_weights() -> None:
    """Re-read frozen weights at the next call, after a write that can't be detected."""
    for holder in list(holders):
        holder.forget()
