"""Python's side of `native/driver.h`, through which a deployed model runs its programs too."""

from enum import IntEnum

import torch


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
