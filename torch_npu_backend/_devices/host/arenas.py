"""Scratch memory: one arena per concurrent call, shared by all programs and kept between calls."""

import contextlib
import ctypes
import mmap
from dataclasses import dataclass

from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.pages import HUGE_PAGE


@dataclass(frozen=True)
class Arena:
    memory: mmap.mmap
    address: int
    nbytes: int


_idle: list[Arena] = []  # pop and append are atomic, so this needs no lock, even across a fork


def take(nbytes: int) -> Arena:
    try:
        arena = _idle.pop()
    except IndexError:
        return new(nbytes)
    return arena if arena.nbytes >= nbytes else new(nbytes)


def new(nbytes: int) -> Arena:
    nbytes += -nbytes % HUGE_PAGE
    try:
        memory = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise DeviceError(f"can't allocate {nbytes:,} bytes: {error}") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return Arena(memory, address + -address % HUGE_PAGE, nbytes)


give_back = _idle.append
release = _idle.clear
