"""How much a region magnifies rounding on some inputs. If by much, they can prove nothing.

A deep model does so on inputs that it was never meant for, such as shuffled positions.
Some do on ordinary ones: Whisper at a few moments of real speech.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base.torch_private import pytree
from torch_npu_backend._run.agreement import Tolerance

StandIns = Mapping[fx.Node, Callable[..., Any]]

NUDGE = 0.02  # of the tolerance. That is about one step of the type that it allows for
CHAOTIC = 0.5  # of the tolerance. A result that moves further leaves the device too little of it


def sway(
    run: Callable[[StandIns], Sequence[torch.Tensor]],
    heavy: Collection[fx.Node],
    tolerance: Tolerance,
) -> float:
    """How far eager's answer moves if the `heavy` ops' results are nudged. `run` computes it."""
    if len(heavy) < 2:
        return 0
    generator = torch.Generator().manual_seed(0)

    def nudged(x: torch.Tensor) -> torch.Tensor:
        reach = NUDGE * tolerance.share
        if not x.is_floating_point():
            return x
        return x * torch.empty_like(x).uniform_(1 - reach, 1 + reach, generator=generator)

    def stand_in(op: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: pytree.tree_map_only(
            torch.Tensor, nudged, op(*args, **kwargs)
        )

    try:
        pairs = zip(run({node: stand_in(node.target) for node in heavy}), run({}), strict=True)
    except (IndexError, RuntimeError):  # inputs that eager refuses prove nothing either
        return math.inf
    moved = (tolerance.error(got, want) for got, want in pairs if want.is_floating_point())
    return max(moved, default=0)
