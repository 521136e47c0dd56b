"""How much a region magnifies rounding on some inputs. If by much, they can prove nothing.

A deep model does so on inputs that it was never meant for, such as shuffled positions.
Some do on ordinary ones: Whisper at a few moments of real speech.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base.torch_private import pytree

StandIns = Mapping[fx.Node, Callable[..., Any]]

NUDGE = 0.02  # of the tolerance. That is about one step of the type that it allows for
CHAOTIC = 0.5  # of the tolerance. A result that moves further leaves the device too little of it


def nudging(ops: Collection[fx.Node], tolerance: float) -> StandIns:
    """The same ops, with their results moved as rounding would move them."""
    generator, reach = torch.Generator().manual_seed(0), NUDGE * tolerance

    def nudged(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        return x * torch.empty_like(x).uniform_(1 - reach, 1 + reach, generator=generator)

    def stand_in(op: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: pytree.tree_map_only(
            torch.Tensor, nudged, op(*args, **kwargs)
        )

    return {node: stand_in(node.target) for node in ops}
