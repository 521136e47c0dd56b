"""Loading native code."""

import ctypes
import functools
import sys
import tempfile
from pathlib import Path

import torch

from torch_npu_backend.errors import DeviceError


@functools.cache
def torch_library() -> ctypes.CDLL:
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))


def address_of(library: ctypes.CDLL, symbol: str) -> int:
    try:
        return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
    except AttributeError:
        raise DeviceError(f'the library has no function {symbol}; is it extern "C"?') from None


def open_library(code: bytes) -> ctypes.CDLL:
    """Loads a private copy, so what runs is what was checksummed, whatever befalls the cache."""
    try:
        with tempfile.NamedTemporaryFile(prefix="npu-", suffix=".so") as file:
            file.write(code)
            file.flush()
            return ctypes.CDLL(file.name)
    except OSError as error:
        raise DeviceError(
            f"can't load native code: {error}. If the code is for this machine, set TMPDIR to a "
            "folder with free space, on a file system that allows execution"
        ) from error
