"""Runs the model on the user's examples, to find the range of each layer's input and output."""

import contextlib
import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_npu_backend._api.quantization.flow import RELU, watch
from torch_npu_backend._api.quantization.layers import (
    CONVOLUTIONS,
    Activations,
    Range,
)
from torch_npu_backend._api.quantization.scales import MASKED, Observer
from torch_npu_backend._api.state import keeping_state
from torch_npu_backend._base.errors import OptionError
from torch_npu_backend._base.torch_private import pytree


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module) -> Any:
        """On copies, in case the model writes to its inputs."""
        args, kwargs = copy.deepcopy((self.args, self.kwargs), _copies((self.args, self.kwargs)))
        return model(*args, **kwargs)


def _copies(values: Any) -> dict[int, Any]:
    """`deepcopy` refuses a tensor that has a gradient's history."""
    return {id(x): x.detach().clone() for x in pytree.tree_leaves(values) if isinstance(x, Tensor)}


def input_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("input")


def read_examples(calibration: Iterable[Any] | None) -> list[Example]:
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(
        calibration, Iterable | None
    ):
        raise OptionError(
            "calibration must be a list of examples, such as [(x,)], "
            f"not one {type(calibration).__name__}"
        )
    examples = []
    for index, given in enumerate(() if calibration is None else calibration):
        if isinstance(given, Mapping):
            example = Example((), dict(given))
        else:
            example = Example(tuple(given) if isinstance(given, tuple | list) else (given,), {})
        leaves = pytree.tree_leaves((example.args, example.kwargs))
        if any(isinstance(x, Tensor) and x.isnan().any() for x in leaves):
            raise OptionError(f"calibration example {index} holds NaN")
        examples.append(example)
    return examples


def calibrate(
    model: nn.Module, names: Mapping[nn.Module, str], examples: Sequence[Example], bits: int
) -> dict[nn.Module, Activations]:
    """For those layers among `names` that the examples reach."""
    layers = [layer for layer in names if not isinstance(layer, nn.MultiheadAttention)]
    with keeping_state(model):
        flow = watch((example.run(model) for example in examples), layers)
    observers = {layer: {"input": Observer(bits), "output": Observer(bits)} for layer in layers}
    # All that a ReLU keeps is worth more steps, and what only layers read is rounded by them.
    rectified = {layer for layer in layers if flow.readers[layer, False] == {RELU}}
    for layer in layers:
        readers = flow.readers[layer, layer in rectified]
        if readers and readers <= observers.keys():
            del observers[layer]["output"]

    means: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def observe(side: str, layer: nn.Module, x: Any) -> None:
        if side not in observers[layer] or not isinstance(x, Tensor):
            return
        if x.numel() and not x.max() < torch.inf:
            raise OptionError(
                f"calibration example {index} gives NaN or infinity "
                f"at the {side} of {names[layer]!r}"
            )
        observers[layer][side].add(x.relu() if side == "output" and layer in rectified else x)

    def before(layer: nn.Module, args: Any, kwargs: Any) -> None:
        observe("input", layer, x := input_of(args, kwargs))
        if isinstance(x, Tensor) and x.numel():
            axis = -1 - len(layer.kernel_size) if isinstance(layer, CONVOLUTIONS) else -1
            channels = x.float().movedim(axis, 0).reshape(x.shape[axis], -1)
            means[layer].append(channels.where(channels >= MASKED, 0).mean(1))

    def after(layer: nn.Module, args: Any, result: Any) -> None:
        observe("output", layer, result)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(after, prepend=True))
        for index, example in enumerate(examples):  # noqa: B007 (`observe` reads it)
            example.run(model)

    # Layers with one input get the same tensors, so a compiled graph rounds that input once.
    shared: dict[tuple[float, float], Range] = {}

    def choose(observer: Observer) -> Range:
        chosen = observer.range()
        return shared.setdefault((chosen.scale.item(), chosen.zero_point.item()), chosen)

    return {
        layer: Activations(
            {side: choose(seen) for side, seen in sides.items() if seen.has_seen_values},
            torch.stack(means[layer]).mean(0),
            layer in rectified,
        )
        for layer, sides in observers.items()
        if sides["input"].has_seen_values
    }
