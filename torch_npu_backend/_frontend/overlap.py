"""A guard that PyTorch lacks: a written input that first overlaps another on a later call.

Tracing turns in-place ops into pure ones, on the belief that a write shows through no other input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_npu_backend._notices import warn_once

# As untyped_storage().data_ptr(), without making an object. A decoder has hundreds of inputs.
_storage_address = torch._C._data_address  # type: ignore[attr-defined]
# For reading. `data_ptr` tells the watcher of frozen weights that a tensor may be written to.
const_data_ptr = torch.Tensor.const_data_ptr  # type: ignore[attr-defined]


def guard_overlap(
    traced: Callable[..., Any],
    original: Callable[..., Any],
    examples: Sequence[Any],
    written: Sequence[int],
) -> Callable[..., Any]:
    """`traced`, except for calls whose overlaps it doesn't know of: those run `original`."""
    plain = (torch.Tensor, torch.nn.Parameter)
    positions = [
        i for i, x in enumerate(examples) if type(x) in plain and x.layout == torch.strided
    ]
    targets = set(written).intersection(positions)
    places = [place for place, position in enumerate(positions) if position in targets]

    def overlaps(arguments: Sequence[Any]) -> set[tuple[int, int]]:
        storages = list(map(_storage_address, map(arguments.__getitem__, positions)))
        own = set(map(storages.__getitem__, places))
        if sum(map(own.__contains__, storages)) == len(own):
            return set()
        sharing: dict[int, list[int]] = {}
        for position, storage in zip(positions, storages, strict=True):
            sharing.setdefault(storage, []).append(position)
        return {
            (target, other)
            for group in sharing.values()
            for target in targets.intersection(group)
            for other in group
            if other != target and _intersect(arguments[target], arguments[other])
        }

    known = overlaps(examples)

    def run(*arguments: Any) -> Any:
        if overlaps(arguments) <= known:
            return traced(*arguments)
        warn_once("overlap", "PyTorch runs the calls in which a written input overlaps another")
        return original(*arguments)

    return run


def _intersect(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = addresses_of(a), addresses_of(b)
    return max(first.start, second.start) < min(first.stop, second.stop)


def addresses_of(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    nbytes = (last + 1) * tensor.element_size() if tensor.numel() else 0
    start = const_data_ptr(tensor)
    return range(start, start + nbytes)
