"""Inputs that stay on the card between calls, so that only what has changed is sent."""

import ctypes
import os
import weakref

import numpy as np
import torch

from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.memory import addresses_of
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._devices.ascend.cann import Session, call_on_card
from torch_npu_backend._devices.mirrors import Mirror, mark_current

HUGE_PAGES_FIRST, HOST_TO_DEVICE = 0, 1
# Each copy has a fixed cost, so changes that are nearer than this, or more than that, go together.
NEAR_BYTES, MOST_COPIES = 8, 64


class CardMemory:
    def __init__(self, session: Session, nbytes: int) -> None:
        address = ctypes.c_void_p()
        size = ctypes.c_size_t(nbytes)
        self._session = session
        try:
            call_on_card(session, "aclrtMalloc", ctypes.byref(address), size, HUGE_PAGES_FIRST)
        finally:  # giving the thread its context back can fail too
            if address:
                weakref.finalize(self, _free, session, address)
        self.address = address.value or 0

    def upload(self, source: range, offset: int = 0) -> int:
        """`source` has addresses of the CPU's. Returns how many."""
        to, count = ctypes.c_void_p(self.address + offset), ctypes.c_size_t(len(source))
        start = ctypes.c_void_p(source.start)
        call_on_card(self._session, "aclrtMemcpy", to, count, start, count, HOST_TO_DEVICE)
        return len(source)


def bring_up_to_date(mirror: Mirror, state: torch.Tensor, session: Session) -> int:
    """Returns the bytes sent."""
    if mirror.is_current:
        return 0
    source = addresses_of(state)
    mirror.copy = mirror.copy or CardMemory(session, len(source))
    sent = mirror.copy.upload(source)
    mark_current(mirror, state)
    return sent


class Patched:
    """An argument that is a new tensor in each call, but is mostly like the last, as a mask is."""

    def __init__(self, session: Session, like: torch.Tensor) -> None:
        self.memory = CardMemory(session, len(addresses_of(like)))
        self._on_card: np.ndarray | None = None

    def bring_up_to_date(self, tensor: torch.Tensor) -> int:
        """Returns the bytes sent."""
        source = addresses_of(tensor)
        new = np.frombuffer(ctypes.string_at(source.start, len(source)), np.uint8)
        old, self._on_card = self._on_card, None  # it is unknown if a copy fails
        runs = [range(len(new))] if old is None else _runs(np.flatnonzero(new != old))
        sent = sum(self.memory.upload(source[run.start : run.stop], run.start) for run in runs)
        self._on_card = new
        return sent


def _runs(positions: np.ndarray) -> list[range]:
    """A few ranges that cover the sorted `positions`."""
    if not len(positions):
        return []
    gaps = np.flatnonzero(np.diff(positions) > NEAR_BYTES)
    parts = np.split(positions, gaps + 1) if len(gaps) < MOST_COPIES else [positions]
    return [range(int(part[0]), int(part[-1]) + 1) for part in parts]


def _free(session: Session, address: ctypes.c_void_p) -> None:
    if session.process == os.getpid():
        try:
            call_on_card(session, "aclrtFree", address)
        except DeviceError as error:  # there is no caller to raise to
            warn_once("ascend free", f"ascend can't free a tensor's copy: {error}")
