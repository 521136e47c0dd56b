"""Weights as safetensors. The library for that format can neither map one that lies inside
another file nor stream one into it, and the format is a JSON header and then the bytes."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torch_npu_backend._base.artifact import Data
from torch_npu_backend._base.errors import PackageError
from torch_npu_backend._base.memory import const_data_ptr, span
from torch_npu_backend._base.watcher import mark_as_ours
from torch_npu_backend._run.plan import Weight

ALIGNMENT = 64  # of the data in a file, so that mapped weights start on a cache line
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
DTYPES = {
    **{torch.bool: "BOOL", torch.uint8: "U8", torch.int8: "I8", torch.int16: "I16"},
    **{torch.int32: "I32", torch.int64: "I64", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.float32: "F32", torch.float64: "F64", torch.complex64: "C64"},
}


@dataclass
class Store:
    """The tensors to save. Those that cover the same memory are saved once."""

    written: Collection[torch.UntypedStorage]  # by any of the model's methods
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    state: list[str] = field(default_factory=list)  # the names of those that are written to
    _names: dict[tuple[int, int], str] = field(default_factory=dict)  # by address and size
    _constants: dict[bytes, str] = field(default_factory=dict)  # by digest

    def is_state(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self.written

    def add(self, name: str, tensor: torch.Tensor, is_constant: bool = False) -> Weight:
        """State is saved with all of its storage, so that a write shows through each view of it.
        Equal constants are saved once, since each bucket computes its own."""
        tensor, is_state = tensor.detach(), self.is_state(tensor)
        start, length = tensor.storage_offset(), span(tensor)
        if is_state:
            start, length = 0, tensor.untyped_storage().nbytes() // tensor.itemsize
        flat = tensor.as_strided((length,), (1,), start)
        is_whole = tensor.is_contiguous() and tensor.numel() == length
        saved = flat.view(tensor.shape) if is_whole else flat
        if (key := (const_data_ptr(flat), flat.nbytes)) in self._names:
            name = self._names[key]
        elif is_constant and not is_state:
            name = self._save_constant(name, saved)
        else:
            name = self._save(name, saved)
            self.state += [name] if is_state else []
        offset = int(tensor.storage_offset() - start)
        return Weight(name, tensor.dtype, [*tensor.shape], [*tensor.stride()], offset)

    def add_bytes(self, data: Data) -> str:
        """A program's constant. Returns the name of the tensor that has these bytes."""
        if (digest := hashlib.sha256(data).digest()) not in self._constants:
            copy = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
            self._constants[digest] = self._save(f"constant_{len(self._constants)}", copy)
        return self._constants[digest]

    def zeros(self) -> dict[str, int]:
        """The state that is all zeros, as a new KV cache is, with its size in bytes."""
        state = {name: _bytes_of(self.tensors[name]) for name in self.state}
        return {name: len(data) for name, data in state.items() if not data.any()}

    def _save_constant(self, name: str, tensor: torch.Tensor) -> str:
        if (digest := hashlib.sha256(_bytes_of(tensor).data).digest()) not in self._constants:
            self._constants[digest] = self._save(name, tensor)
        return self._constants[digest]

    def _save(self, name: str, tensor: torch.Tensor) -> str:
        while name in self.tensors or name == "__metadata__":
            name += "_"
        self.tensors[name] = tensor
        self._names[const_data_ptr(tensor), tensor.nbytes] = name
        return name


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    if not tensor.numel():
        return np.empty(0, np.uint8)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


class Weights:
    """The one store of a loaded model. Its state is a copy, and the rest stays mapped."""

    def __init__(self, parts: Mapping[str, torch.Tensor], state: Collection[str]) -> None:
        """`parts` has the bytes of each stored tensor."""
        self._exported = parts
        # One storage for all views of each, so that the watcher sees a write through any of them.
        with torch.inference_mode(False):
            self._state = {name: parts[name].clone() for name in state}
        self._flat: dict[tuple[str, torch.dtype], torch.Tensor] = {}

    def view(self, weight: Weight) -> torch.Tensor:
        name, dtype = weight.tensor, weight.dtype
        if name not in self._exported:
            raise PackageError(f"the weight {name!r} is missing")
        with torch.inference_mode(False):  # or state could be written to only in that mode
            layout = torch.empty_strided(weight.shape, weight.strides, dtype=dtype, device="meta")
            if not layout.numel():
                return torch.empty_like(layout, device="cpu")
            held = len(self._exported[name])
            if (weight.offset + span(layout)) * dtype.itemsize > held:
                raise PackageError(
                    f"the weight {name!r} declares the size {weight.shape}, but has {held:,} bytes"
                )
            if (name, dtype) not in self._flat:
                self._flat[name, dtype] = self._typed(name, dtype)
            return self._flat[name, dtype].as_strided(weight.shape, weight.strides, weight.offset)

    def _typed(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """All plans get this one storage, so they share what a device prepares from it."""
        if name in self._state:
            state = self._state[name]
            return state[: len(state) // dtype.itemsize * dtype.itemsize].view(dtype)
        data = self._exported[name].numpy()
        if data.ctypes.data % dtype.itemsize:  # another zip tool has repacked the file
            data = data.copy()
        flat = torch.frombuffer(data, dtype=dtype, count=len(data) // dtype.itemsize)
        mark_as_ours(flat)
        return flat

    def reset_state(self) -> None:
        for name, data in self._state.items():
            data.copy_(self._exported[name])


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
        yield _bytes_of(tensor).data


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
