"""What each layer of a model from `npu.quantize` loses, for `npu.compare`."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from torch_npu_backend._api.quantization.calibration import Example, input_of
from torch_npu_backend._api.quantization.layers import QuantizedLayer, RoundingLayer
from torch_npu_backend._api.state import keeping_state

SHOWN = 10


@dataclass(frozen=True)
class LayerLoss:
    """A layer's own loss, without what earlier ones pass on. Each is a norm of error over value."""

    layer: str
    loss: float  # the two below together
    weights: float  # from rounding the weight
    activations: float  # in the layer's result, from rounding and clipping its input and output


def layer_losses(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[LayerLoss]:
    """The largest first. If activations are quantized, this runs the model once."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    names = {module: name for name, module in modules if isinstance(module, QuantizedLayer)}
    errors, values = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)

    def measure(layer: Any, args: Any, kwargs: Any, result: torch.Tensor) -> None:
        rest = {name: value for name, value in kwargs.items() if name != "input"}
        exact = super(RoundingLayer, layer).forward(input_of(args, kwargs), *args[1:], **rest)
        # Where a ReLU follows, what lies below zero is dropped on purpose.
        exact = exact.relu() if layer.rectified else exact
        result = result.relu() if layer.rectified else result
        errors[layer] += float((result - exact).double().square().sum())
        values[layer] += float(exact.double().square().sum())

    if rounding := [layer for layer in names if isinstance(layer, RoundingLayer)]:
        with contextlib.ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=[]):
            stack.enter_context(keeping_state(model))
            for layer in rounding:
                hook = layer.register_forward_hook(measure, prepend=True, with_kwargs=True)
                stack.enter_context(hook)
            Example(tuple(args), dict(kwargs)).run(model)
    losses = []
    for module, name in names.items():
        activations = math.sqrt(errors[module] / values[module]) if values[module] else 0.0
        weights = _weight_error(module)
        losses.append(LayerLoss(name, math.hypot(weights, activations), weights, activations))
    return sorted(losses, key=lambda loss: -loss.loss)


def _weight_error(layer: QuantizedLayer) -> float:
    if layer.weight_error is not None:
        return layer.weight_error
    # A state has no floats to compare with. An error spread evenly over a step has this variance.
    variance = float(layer.weight_scale.double().square().mean()) / 12
    power = float(layer.expanded_weight().double().square().mean())
    return math.sqrt(variance / power) if power else 0.0


def format_losses(losses: Sequence[LayerLoss]) -> str:
    rows = [(loss.layer, loss.loss, loss.weights, loss.activations) for loss in losses[:SHOWN]]
    headings = ("layer", "loss", "from weights", "from activations")
    return (
        f"Of {len(losses)} quantized layers, these lose the most:\n\n"
        f"{tabulate(rows, headings, floatfmt='.2%', disable_numparse=[0])}\n\n"
        f"To keep the first in floats, quantize with exempt=[{losses[0].layer!r}]."
    )
