"""A flag on a storage that PyTorch clears whenever it hands out a pointer that may be written to.

PyTorch calls a storage's "materializer" at that moment, and then removes it. The flag is a
materializer that does nothing. Python has no way to set one, so it is written into the C++ object,
whose layout is first checked on a storage of our own.

PyTorch's own materializer, which `_lazy_clone` sets, won't do. With it `resize_` ruins the tensor,
two threads may free the same context, and a mapped file can't be flagged.
"""

import ctypes
import functools
import os
import weakref
from typing import Any

import torch

from torch_npu_backend._base import torch_private


class Fields(ctypes.Structure):
    """Those of `StorageImpl` in c10/core/StorageImpl.h, from `data_ptr_` to `materialize_fn_`."""

    OFFSET = 16  # past the virtual table and the reference counts
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("deleter", ctypes.c_size_t),
        ("context", ctypes.c_size_t),
        ("device", ctypes.c_int64),
        ("nbytes", ctypes.c_int64),
        ("is_symbolic", ctypes.c_bool),
        ("resizable", ctypes.c_bool),
        ("received_cuda", ctypes.c_bool),
        ("has_checks", ctypes.c_bool),
        ("materializer", ctypes.c_size_t),
    )


# Any function will do that has no effect and needs no GIL.
_DO_NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value


def fields_of(storage: torch.UntypedStorage) -> Fields:
    """A live view, valid while the storage or a `StorageWeakRef` to it exists."""
    return Fields.from_address(storage._cdata + Fields.OFFSET)


def set_flag(storage: torch.UntypedStorage) -> bytes:
    """Returns the bytes that the storage's fields have until it is written to, moved or freed."""
    fields = fields_of(storage)
    expected = Fields.from_buffer_copy(fields)
    for target in (expected, fields):
        target.materializer, target.has_checks = _DO_NOTHING, True
    return bytes(expected)


@functools.cache
def has_known_layout() -> bool:
    tensor = torch.empty(24, dtype=torch.uint8, device="cpu")
    fields = fields_of(tensor.untyped_storage())
    plain = (fields.data, fields.context, fields.nbytes, fields.resizable)
    if plain != (tensor.data_ptr(), tensor.data_ptr(), 24, True):
        return False
    torch_private.lazy_clone(tensor)
    was_set = fields.has_checks and fields.materializer != 0
    tensor.data_ptr()
    return was_set and not fields.has_checks and not fields.materializer


def is_private(storage: torch.UntypedStorage) -> bool:
    """Whether the memory is this storage's alone, and not NumPy's or another process's too."""
    fields = fields_of(storage)
    if fields.context == fields.data:  # from PyTorch's allocator
        return True
    # safetensors and torch.load(mmap=True) map a file, and give each tensor a slice of that.
    of_slice, of_mapping = _deleters()
    if fields.deleter == of_slice:
        storage = torch_private.storage_from_weak_pointer(fields.context)
    # A shared mapping keeps its file's name or descriptor. Windows has no descriptors.
    return (
        fields_of(storage).deleter == of_mapping
        and storage.filename is None
        and (os.name == "nt" or storage._get_shared_fd() < 0)  # type: ignore[attr-defined]
    )


@functools.cache
def _deleters() -> tuple[int, int]:
    mapping: Any = torch.UntypedStorage.from_file(torch.__file__, False, 1)
    part = mapping[:1]
    return fields_of(part).deleter, fields_of(mapping).deleter


def may_have_numpy_view(storage: torch.UntypedStorage, known_tensors: int) -> bool:
    """`numpy()` forbids resizing for good, and its array holds a tensor while it lives."""
    return not storage.resizable() and tensors_on(storage) > known_tensors


def tensors_on(storage: torch.UntypedStorage) -> int:
    return torch_private.storage_use_count(storage._cdata) - 1  # one is Python's storage object


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """A view that doesn't keep the memory alive, and whose readers never clear the flag."""
    storage = tensor.untyped_storage()
    lent = torch_private.storage_at(
        torch_private.storage_address(tensor), storage.device, storage.nbytes()
    )
    view, empty = (torch.empty(0, dtype=tensor.dtype, device=storage.device) for _ in range(2))
    view.set_(lent, tensor.storage_offset(), tensor.shape, tensor.stride())
    # Whoever still has the view when the memory is freed, such as a traceback, finds it empty.
    weakref.finalize(storage, _replace_data, view, empty).atexit = False
    return view


def _replace_data(view: torch.Tensor, data: torch.Tensor) -> None:
    with torch_private.no_dispatch_modes():  # the collector may run while a model is being traced
        view.data = data
