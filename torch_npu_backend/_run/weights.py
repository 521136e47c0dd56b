"""The weights and state of a loaded package."""

from collections.abc import Collection, Mapping

import torch

from torch_npu_backend._base.errors import PackageError
from torch_npu_backend._base.memory import span
from torch_npu_backend._base.watcher import mark_as_ours
from torch_npu_backend._run.plan import Weight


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
