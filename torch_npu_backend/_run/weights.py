"""Weights as safetensors. The library for that format can neither map one that lies inside
another file nor stream one into it, and the format is a JSON header and then the bytes."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_npu_backend._base.errors import PackageError
from torch_npu_backend._base.watcher import mark_as_ours
from torch_npu_backend._run.expressions import Json, torch_constant

ALIGNMENT = 64  # of the data in a file, so that mapped weights start on a cache line
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
DTYPES = {
    **{torch.bool: "BOOL", torch.uint8: "U8", torch.int8: "I8", torch.int16: "I16"},
    **{torch.int32: "I32", torch.int64: "I64", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.float32: "F32", torch.float64: "F64", torch.complex64: "C64"},
}


def span(tensor: torch.Tensor) -> int:
    """The number of elements from a tensor's first in memory to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in steps)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass
class Store:
    """The tensors to save. Those that cover the same memory are saved once."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    _names: dict[tuple[int, int, torch.dtype], str] = field(default_factory=dict)

    def add(self, name: str, tensor: torch.Tensor) -> Json:
        """Returns how to view what is saved as `tensor`."""
        tensor = tensor.detach()
        key = (tensor.data_ptr(), span(tensor), tensor.dtype)
        if key not in self._names:
            while name in self.tensors or name == "__metadata__":
                name += "_"
            self._names[key] = name
            flat = tensor.as_strided((span(tensor),), (1,))
            self.tensors[name] = flat.view(tensor.shape) if tensor.is_contiguous() else flat
        layout = {"shape": list(tensor.shape), "strides": list(tensor.stride())}
        return {"tensor": self._names[key], "dtype": dtype_name(tensor.dtype), **layout}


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
        if tensor.numel():
            yield tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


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


def view(entry: Json, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    """The weight that `Store.add` described."""
    name, dtype = entry["tensor"], torch_constant("dtype", entry["dtype"])
    if name not in parts:
        raise PackageError(f"the weight {name!r} is missing")
    layout = torch.empty_strided(entry["shape"], entry["strides"], dtype=dtype, device="meta")
    data = parts[name]
    if span(layout) * dtype.itemsize != len(data):
        raise PackageError(
            f"the weight {name!r} declares the size {entry['shape']}, but has {len(data):,} bytes"
        )
    if not len(data):
        return torch.empty_like(layout, device="cpu")
    if data.data_ptr() % dtype.itemsize:
        # Another zip tool has repacked the file. All plans must see one copy of a buffer.
        data = parts[name] = data.clone()
    # A storage of its own, so that offsets within it mean what they did in the model.
    weight = torch.frombuffer(data.numpy(), dtype=dtype)
    mark_as_ours(weight)
    return weight.as_strided(layout.shape, layout.stride())
