"""Python's side of `native/driver.h`, through which a deployed model runs its programs too."""

import ctypes
from ctypes import CFUNCTYPE, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_void_p
from enum import IntEnum

import torch

BAD_INDEX, BAD_VALUE, DEVICE_ERROR = 4, 5, 7  # of NpuStatus
ARGUMENT, WEIGHT, STATE = range(3)  # NpuRole
CPU_MEMORY = 1


class Code(IntEnum):
    """As in native/npu.h."""

    INT, UINT, FLOAT, BFLOAT, COMPLEX, BOOL = 0, 1, 2, 4, 5, 6


TYPE_CODES = {
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), Code.INT),
    **dict.fromkeys((torch.uint8, torch.uint16, torch.uint32, torch.uint64), Code.UINT),
    **dict.fromkeys((torch.float16, torch.float32, torch.float64), Code.FLOAT),
    **dict.fromkeys((torch.complex64, torch.complex128), Code.COMPLEX),
    torch.bfloat16: Code.BFLOAT,
    torch.bool: Code.BOOL,
}


class Problem(ctypes.Structure):
    _fields_ = (("task", c_int64), ("detail", c_int64), ("message", ctypes.c_char * 1024))


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device", c_int32 * 2), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", ctypes.POINTER(c_int64)), ("strides", ctypes.POINTER(c_int64))),
        ("byte_offset", c_int64),
    )

    @classmethod
    def like(cls, x: torch.Tensor) -> "Tensor":
        """With no data yet."""
        shape, strides = ((c_int64 * x.dim())(*sizes) for sizes in (x.shape, x.stride()))
        dtype = TYPE_CODES[x.dtype], 8 * x.itemsize, 1
        return cls(None, (CPU_MEMORY, 0), x.dim(), *dtype, shape, strides)


class Launch(ctypes.Structure):
    _fields_ = (
        *(("tensors", c_char_p), ("roles", c_char_p), ("inputs", c_int64), ("outputs", c_int64)),
        *(("sizes", c_char_p), ("workspace", c_void_p), ("parallel_for", c_void_p)),
        *(
            ("threads", c_int64),
            ("probe", c_void_p),
            ("is_trial", ctypes.c_bool),
            ("on_cpu", ctypes.c_bool),
        ),
    )


Setup = c_void_p * 10  # its first two are the programs and the blobs


class Functions(ctypes.Structure):
    """An NpuDriver."""

    _fields_ = (
        ("open", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("workspace_bytes", CFUNCTYPE(c_int64, c_void_p, c_int64, c_char_p, c_int64)),
        ("run", CFUNCTYPE(c_int, c_void_p, c_int64, c_void_p, c_void_p)),
        ("written", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
        ("close", CFUNCTYPE(None, c_void_p)),
    )


def functions_of(library: ctypes.CDLL) -> Functions:
    library.npu_driver.restype = ctypes.POINTER(Functions)
    return library.npu_driver().contents
