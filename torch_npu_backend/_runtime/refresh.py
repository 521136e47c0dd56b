"""Learning of writes to frozen weights that PyTorch doesn't count."""

import ctypes
import weakref
from typing import Any, Protocol

import torch

from torch_npu_backend._frontend.overlap import addresses_of

# Some writes count no version: a batch norm's to its statistics, a fused optimizer's, and those
# through `.data`. Most change all of a weight, so each call compares its first few bytes.
GLANCE_BYTES = 64


class Holder(Protocol):
    """Holds values made from frozen weights."""

    def forget(self) -> None: ...


holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()


def refresh_weights() -> None:
    """Re-read frozen weights at the next call, after a write that can't be detected."""
    for holder in list(holders):
        holder.forget()


def glance(weight: torch.Tensor) -> Any:
    """A view of a weight's first bytes, which is valid while the weight stays where it is."""
    addresses = addresses_of(weight)[:GLANCE_BYTES]
    return (ctypes.c_char * len(addresses)).from_address(addresses.start)
