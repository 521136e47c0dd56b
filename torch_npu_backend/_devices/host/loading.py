"""Finding functions in native code."""

import ctypes
import functools
import sys
from pathlib import Path

import torch

from torch_npu_backend._base.errors import DeviceError


@functools.cache
def torch_library() -> ctypes.CDLL:
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))


def address_of(library: ctypes.CDLL, symbol: str) -> int:
    try:
        return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
    except AttributeError:
        raise DeviceError(f'the library has no function {symbol}; is it extern "C"?') from None
