"""Runs the model on the user's examples, to find how each layer's inputs vary together."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_npu_backend._api.quantization.calibration import Example
from torch_npu_backend._api.quantization.scales import MASKED
from torch_npu_backend._api.state import keeping_state
from torch_npu_backend._base.errors import OptionError

# Memory grows with the square of this. Wider inputs are cut into spans that count as unrelated.
WIDEST_SPAN = 4096


class Moments:
    """For each span of a weight's columns, the sum of xᵀx over the rows x that it multiplied."""

    def __init__(self, weight: Tensor, group_size: int) -> None:
        self.span = max(1, WIDEST_SPAN // group_size) * group_size
        self.columns, self.rows = weight.shape[1], 0
        widths = (part.shape[1] for part in weight.split(self.span, 1))
        self.sums = [weight.new_zeros(n, n, dtype=torch.float32) for n in widths]

    def add(self, x: Any) -> None:
        is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
        if not is_dense or x.shape[-1:] != (self.columns,):
            return
        x = x.float().reshape(-1, self.columns)
        x = x.masked_fill(x < MASKED, 0)
        self.rows += int(x.any(1).sum())
        for total, part in zip(self.sums, x.split(self.span, 1), strict=True):
            total.addmm_(part.t(), part)

    def is_finite(self) -> bool:
        return all(total.trace().isfinite() for total in self.sums)


def moments_bytes(weight: Tensor) -> int:
    return 4 * weight.shape[1] * min(weight.shape[1], WIDEST_SPAN)


def gather(
    model: nn.Module,
    moments: Mapping[nn.Module, Moments],
    names: Mapping[nn.Module, str],
    examples: Sequence[Example],
    after_each: Callable[[], object],
) -> None:
    """Adds to each layer's `moments` what the examples give it."""

    def before(layer: nn.Module, args: Any, kwargs: Any) -> None:
        # Attention's one weight projects its query, its key and its value.
        count = 3 if isinstance(layer, nn.MultiheadAttention) else 1
        for x in (*args, *kwargs.values())[:count]:
            moments[layer].add(x)
        if not moments[layer].is_finite():
            raise OptionError(
                f"calibration example {index} gives NaN, infinity or values too large to square "
                f"at the input of {names[layer]!r}"
            )

    with keeping_state(model), contextlib.ExitStack() as stack:
        for layer in moments:
            stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
        for index, example in enumerate(examples):  # noqa: B007 (`before` reads it)
            example.run(model)
            after_each()
