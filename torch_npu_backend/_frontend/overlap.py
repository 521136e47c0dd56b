"""A guard that PyTorch lacks: a written input that overlaps another in a new way on a later call.

Tracing turns in-place ops into pure ones, on the belief that a write shows through no other input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.memory import addresses_of, may_overlap
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.watcher import picker

NEW_OVERLAP = "PyTorch runs the calls that change how a written input overlaps another"


def guard_overlap(
    traced: Callable[..., Any],
    original: Callable[..., Any],
    examples: Sequence[Any],
    written: Sequence[int],
    merged: bool,
) -> Callable[..., Any]:
    """`traced`, except for calls whose overlaps it doesn't know of: those run `original`."""
    plain = (torch.Tensor, torch.nn.Parameter)
    positions = [
        i for i, x in enumerate(examples) if type(x) in plain and x.layout == torch.strided
    ]
    targets = set(written).intersection(positions)
    pick_targets = picker(sorted(targets))
    pick_others = picker([position for position in positions if position not in targets])

    def sharing(arguments: Sequence[Any]) -> set[tuple[Any, ...]]:
        """How each written input lies against the others in its memory."""
        address = torch_private.storage_address
        own = set(map(address, pick_targets(arguments)))
        if len(own) == len(targets) and own.isdisjoint(map(address, pick_others(arguments))):
            return set()
        groups: dict[int, list[int]] = {}
        for position in positions:
            groups.setdefault(address(arguments[position]), []).append(position)
        describe = _place_in_base if merged else _overlap
        return {
            (target, other, relation)
            for group in groups.values()
            for target in targets.intersection(group)
            for other in group
            if other != target and (relation := describe(arguments[target], arguments[other]))
        }

    known = sharing(examples)

    def run(*arguments: Any) -> Any:
        found = sharing(arguments)
        if found == known if merged else found <= known:
            return traced(*arguments)
        warn_once("overlap", NEW_OVERLAP)
        return original(*arguments)

    return run


def _overlap(a: torch.Tensor, b: torch.Tensor) -> tuple[Any, ...] | None:
    if not may_overlap(a, b):
        return None
    return addresses_of(b).start - addresses_of(a).start, a.stride(), b.stride()


def _place_in_base(a: torch.Tensor, _: torch.Tensor) -> tuple[Any, ...]:
    """A graph with merged inputs takes their base, and finds them where they were when traced."""
    base = a if a._base is None else a._base
    layouts = ((x.storage_offset(), x.shape, x.stride()) for x in (a, base))
    return a.untyped_storage().nbytes(), *layouts
