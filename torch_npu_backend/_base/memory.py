"""Where a tensor lies in memory."""

import torch

from npu_codegen.ir.sizes import extent

# For reading. `data_ptr` tells the watcher of frozen weights that a tensor may be written to.
const_data_ptr = torch.Tensor.const_data_ptr  # type: ignore[attr-defined]


def span(tensor: torch.Tensor) -> int:
    """The number of elements from a tensor's first in memory to its last."""
    return tensor.numel() and extent(tensor.shape, tensor.stride())


def addresses_of(tensor: torch.Tensor) -> range:
    start = const_data_ptr(tensor)
    return range(start, start + span(tensor) * tensor.itemsize)


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Their ranges may cross though their elements never meet, as with the columns of a matrix."""
    first, second = addresses_of(a), addresses_of(b)
    return max(first.start, second.start) < min(first.stop, second.stop)
