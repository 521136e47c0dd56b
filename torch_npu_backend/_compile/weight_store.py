"""Gathers the weights, state and constants that a package saves, each once."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch

from torch_npu_backend._base.artifact import Data
from torch_npu_backend._base.memory import const_data_ptr, span
from torch_npu_backend._run.plan import Weight
from torch_npu_backend._run.weight_file import bytes_of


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
        state = {name: bytes_of(self.tensors[name]) for name in self.state}
        return {name: len(data) for name, data in state.items() if not data.any()}

    def _save_constant(self, name: str, tensor: torch.Tensor) -> str:
        if (digest := hashlib.sha256(bytes_of(tensor).data).digest()) not in self._constants:
            self._constants[digest] = self._save(name, tensor)
        return self._constants[digest]

    def _save(self, name: str, tensor: torch.Tensor) -> str:
        while name in self.tensors or name == "__metadata__":
            name += "_"
        self.tensors[name] = tensor
        self._names[const_data_ptr(tensor), tensor.nbytes] = name
        return name
