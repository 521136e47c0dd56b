"""Huge pages for large results. Fresh memory otherwise costs a fault for every 4 KiB."""

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch

HUGE_PAGE = 2 << 20


def is_large(nbytes: int) -> bool:
    """Whether a tensor of this size is sure to span a huge page, on a system that has them."""
    return nbytes >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """It is only advice, so a refusal is of no interest."""
    start = tensor.data_ptr() + -tensor.data_ptr() % HUGE_PAGE
    pages = (tensor.data_ptr() + tensor.untyped_storage().nbytes() - start) // HUGE_PAGE
    _madvise()(start, max(pages, 0) * HUGE_PAGE, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
