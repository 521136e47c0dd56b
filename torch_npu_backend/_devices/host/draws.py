"""Lets a program draw dropout's masks from PyTorch's generator, through `native/draws.cpp`.

That reads and writes the C++ object, so it is first tried on a generator of our own. If the layout
or the numbers differ, as where ATen draws with MKL, ATen's kernel draws the masks.
"""

import ctypes
import sys

import torch

SEED = 0x0123_4567_89AB_CDEF
# The object starts with a table of methods and counts of references, and then has its mutex. Its
# device, dispatch keys and Python object lie between that and the twister, which starts with the
# seed.
MUTEX_AT, BETWEEN_BYTES, SEARCHED_BYTES = 16, 24, 128
CPU_DEVICE = b"\x00\xff"


def bind_generator(library: ctypes.CDLL) -> None:
    """Each library is tried, since one in a package may come from another release or compiler."""
    if hasattr(library, "npu_bind_generator") and (twister_at := _tried(library)):
        library.npu_bind_generator.restype = None
        library.npu_bind_generator(*_addresses(torch.default_generator, twister_at))


def _addresses(generator: torch.Generator, twister_at: int) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(_start_of(generator) + at) for at in (MUTEX_AT, twister_at)]


def _start_of(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]


def _tried(library: ctypes.CDLL) -> int | None:
    """Where a generator has its twister, if drawing from that does just what ATen does."""
    ours, atens = (torch.Generator("cpu").manual_seed(SEED) for _ in range(2))
    head = ctypes.string_at(_start_of(ours), SEARCHED_BYTES)
    twister_at = head.find(SEED.to_bytes(8, sys.byteorder))
    device_at = twister_at - BETWEEN_BYTES
    if device_at <= MUTEX_AT or any(head[MUTEX_AT:device_at]):  # an unlocked mutex is all zeros
        return None
    if not head.startswith(CPU_DEVICE, device_at):
        return None
    count, probability = 1500, 0.7
    mask = ctypes.create_string_buffer(count)
    library.npu_draw_mask.restype = ctypes.c_bool
    arguments = ctypes.c_double(probability), ctypes.c_int64(count), mask
    library.npu_draw_mask(*_addresses(ours, twister_at), *arguments)
    expected = torch.empty(count, dtype=torch.bool, device="cpu")
    expected.bernoulli_(probability, generator=atens)
    agrees = list(mask.raw) == expected.tolist() and ours.get_state().equal(atens.get_state())
    return twister_at if agrees else None
