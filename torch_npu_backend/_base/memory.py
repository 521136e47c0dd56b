"""Where a tensor lies in memory."""

import torch

# For reading. `data_ptr` tells the watcher of frozen weights that a tensor may be written to.
const_data_ptr = torch.Tensor.const_data_ptr  # type: ignore[attr-defined]


def addresses_of(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    nbytes = (last + 1) * tensor.element_size() if tensor.numel() else 0
    start = const_data_ptr(tensor)
    return range(start, start + nbytes)
