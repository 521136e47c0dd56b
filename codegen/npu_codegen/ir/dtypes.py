"""Element types. The names are also the C++ types of `native/scalar.h`."""

import math
from enum import StrEnum

import numpy as np

Number = bool | int | float


class DType(StrEnum):
    bool = "b8"
    u8 = "u8"
    i8 = "i8"
    i16 = "i16"
    i32 = "i32"
    i64 = "i64"
    f16 = "f16"
    bf16 = "bf16"
    f32 = "f32"
    f64 = "f64"
    c64 = "c64"
    c128 = "c128"


FLOATS = frozenset({DType.f16, DType.bf16, DType.f32, DType.f64})
INTEGERS = frozenset({DType.u8, DType.i8, DType.i16, DType.i32, DType.i64})
# Stored, cast and selected. Arithmetic on them has the dtype float32, whatever its compute type.
HALVES = frozenset({DType.f16, DType.bf16})
# Only moved, and passed to library calls.
COMPLEX = frozenset({DType.c64, DType.c128})

_ITEM_BYTES = {dtype: int(dtype.lstrip("bcfiu")) // 8 for dtype in DType}


def item_bytes(dtype: DType) -> int:
    return _ITEM_BYTES[dtype]


def arithmetic_type(dtype: DType) -> DType:
    return DType.f32 if dtype in HALVES else dtype


def limits(dtype: DType) -> tuple[Number, Number]:
    """The lowest and highest values."""
    if dtype in FLOATS:
        return -math.inf, math.inf
    if dtype is DType.bool:
        return False, True
    span = 1 << 8 * item_bytes(dtype)
    return (0, span - 1) if dtype is DType.u8 else (-span // 2, span // 2 - 1)


def convert(value: Number, dtype: DType) -> Number:
    """`value` as `dtype` holds it: integers wrap around. Halves are rounded where they are used."""
    if dtype is DType.bool:
        return bool(value)
    if dtype is DType.f64 or dtype in COMPLEX:
        return float(value)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    low, high = map(int, limits(dtype))
    return (int(value) - low) % (high - low + 1) + low
