"""Weights as safetensors. The library for that format can neither map one that lies inside
another file nor stream one into it, and the format is a JSON header and then the bytes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torch_npu_backend._base.errors import PackageError

ALIGNMENT = 64  # of the data in a file, so that mapped weights start on a cache line
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
DTYPES = {
    **{torch.bool: "BOOL", torch.uint8: "U8", torch.int8: "I8", torch.int16: "I16"},
    **{torch.int32: "I32", torch.int64: "I64", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.float32: "F32", torch.float64: "F64", torch.complex64: "C64"},
}


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    if not tensor.numel():
        return np.empty(0, np.uint8)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def serialize(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """A safetensors file, in pieces that are the tensors' own memory."""
    # The format allows no gaps, so the sizes that keep the next tensor aligned go first.
    ordered = sorted(
        tensors.items(), key=lambda item: (item[1].nbytes % ALIGNMENT > 0, -item[1].itemsize)
    )
    header: dict[str, Any] = {}
    end = 0
    for name, tensor in ordered:
        known = tensor.dtype in DTYPES  # others are kept as their bytes
        header[name] = {
            "dtype": DTYPES.get(tensor.dtype, "U8"),
            "shape": list(tensor.shape) if known else [tensor.nbytes],
            "data_offsets": [end, end := end + tensor.nbytes],
        }
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        yield bytes_of(tensor).data


def split(data: torch.Tensor) -> dict[str, torch.Tensor]:
    """The bytes of each tensor in the bytes of a safetensors file. Nothing is copied."""
    length = int.from_bytes(data[:8].numpy().tobytes(), "little")
    if length > min(MAX_HEADER_BYTES, len(data) - 8):
        raise PackageError(
            f"its weights declare a header of {length:,} bytes, which is past their end or the "
            f"limit of {MAX_HEADER_BYTES:,}"
        )
    header, body = json.loads(data[8 : 8 + length].numpy().tobytes()), data[8 + length :]
    header.pop("__metadata__", None)
    parts = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        if not 0 <= start <= end <= len(body):
            raise PackageError(f"the weight {name!r} declares a size past the end of its file")
        parts[name] = body[start:end]
    return parts
