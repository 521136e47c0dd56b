"""`npu.quantize`: check the request, copy the model, calibrate, and replace the weights."""

import copy
import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_npu_backend._api.quantization import scales
from torch_npu_backend._api.quantization.calibration import calibrate, read_examples
from torch_npu_backend._api.quantization.folding import accept_folded_states, find_folds, fold
from torch_npu_backend._api.quantization.four_bits import round_to_four_bits
from torch_npu_backend._api.quantization.layers import (
    Activations,
    Matrix,
    QuantizedLayer,
    Weight,
    install,
    matrix_of,
    weight_name,
)
from torch_npu_backend._api.quantization.selection import exempted, warn_of
from torch_npu_backend._api.state import keeping_state
from torch_npu_backend._base.errors import OptionError, UnsupportedError
from torch_npu_backend._base.options import one_of
from torch_npu_backend._frontend.modules import unwrapped

# The bits of weights, and of activations.
SCHEMES = {"w8": (8, None), "w4": (4, None), "w8a8": (8, 8), "w8a16": (8, 16)}


@torch.inference_mode(False)  # tensors made in that mode can't be written to outside it
def quantize(
    model: nn.Module,
    calibration: Iterable[Any] = (),
    *,
    scheme: str,
    exempt: Iterable[str] | str = (),
    group_size: int = 32,
    reduce_range: bool | None = None,
) -> nn.Module:
    """A copy of `model`, for inference, whose linear and convolution layers hold integers.

    `scheme` is "w8" or "w4" (weights only), or "w8a8" or "w8a16", which need `calibration`: tuples
    of arguments, or dicts of keyword arguments. In "w4" it is optional, and improves the rounding.
    `exempt` names modules to leave as they are, and may use `*`. `group_size` weights share a scale
    in "w4". `reduce_range` keeps 8-bit weights within -64..63, which makes "w8a8" faster on a CPU
    without VNNI.
    """
    scheme = _check_arguments(model, scheme, group_size, reduce_range)
    bits, activation_bits = SCHEMES[scheme]
    examples = read_examples(calibration)
    if activation_bits and not examples:
        raise OptionError(
            f"the scheme {scheme!r} needs calibration: a few typical inputs, such as [(x,), (y,)]"
        )
    model = _copy_for_inference(model)
    spared = exempted(model, exempt)
    layers = _layers(model, spared)
    found: dict[nn.Module, Activations] = {}
    with torch.no_grad():
        if examples:
            with keeping_state(model):
                folds = find_folds(model, layers, (each.run(model) for each in examples))
            if bits == 4:  # its calibration is optional, so it must not change the state's keys
                accept_folded_states(model, folds)
            else:
                fold(model, folds)
        if activation_bits:
            with keeping_state(model):
                found = calibrate(model, layers, examples, activation_bits)
            missed = [layers.pop(layer) for layer in list(layers) if layer not in found]
            if not layers:
                raise OptionError("there is nothing to quantize: calibration called no layer")
            warn_of("stay in floats, since calibration didn't call them as layers", missed)
        tables, wide_bits = _tied_tables(model, layers, spared), 7 if reduce_range else 8
        rounded: dict[Matrix, Weight] = {}
        if bits == 4:
            tied = set(map(matrix_of, tables))
            rounded = round_to_four_bits(model, layers, tied, examples, group_size, wide_bits)
        _replace_weights([*layers, *tables], rounded, found, wide_bits)
    return model


def _check_arguments(model: Any, scheme: Any, group_size: Any, reduce_range: Any) -> str:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    try:
        scheme = one_of("".join(str(scheme).split()), SCHEMES)
    except ValueError as error:
        raise OptionError(f"unknown scheme {scheme!r}: {error}") from None
    if type(group_size) is not int or group_size < 2 or group_size % 2:
        raise OptionError(f"group_size must be an even number, such as 32, not {group_size!r}")
    if not isinstance(reduce_range, bool | None):
        raise OptionError(f"reduce_range must be True or False, not {reduce_range!r}")
    if not importlib.util.find_spec("torchao"):
        raise UnsupportedError('npu.quantize needs torchao: pip install ".[quantize]"')
    return scheme


def _copy_for_inference(model: nn.Module) -> nn.Module:
    model = unwrapped(model)
    if any(hasattr(vars(m).get("forward"), "_torchdynamo_orig_callable") for m in model.modules()):
        # A copy's compiled `forward` would still call the float model.
        raise OptionError("the model's forward is compiled: quantize first, and then compile")
    # The older `weight_norm` and pruning keep a computed weight, which `deepcopy` refuses.
    held = (value for module in model.modules() for value in vars(module).values())
    computed = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and x.grad_fn}
    model = copy.deepcopy(model, computed).eval().requires_grad_(False)
    for module in model.modules():
        # PyTorch's fused encoder reads its layers' weights, and never calls them.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model


def _layers(model: nn.Module, spared: set[nn.Module]) -> dict[nn.Module, str]:
    """The layers to quantize, with their names."""
    layers, unusual = {}, []
    for name, module in model.named_modules():
        if module in spared or isinstance(module, QuantizedLayer):
            continue
        if attribute := weight_name(module):
            weight = module._parameters.get(attribute)
            if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.is_meta:
                unusual.append(name)
            elif not weight.isfinite().all():
                raise OptionError(f"the weight of {name!r} holds NaN or infinity")
            elif weight.numel():
                layers[module] = name or type(module).__name__
    if not layers:
        raise OptionError(
            "there is nothing to quantize: the model has no Linear or convolution layer "
            "that holds floats and is not exempt"
        )
    warn_of("stay as they are, since their weights are not plain float parameters", unusual)
    return layers


def _tied_tables(
    model: nn.Module, layers: Iterable[nn.Module], spared: set[nn.Module]
) -> list[nn.Embedding]:
    """They share their layers' integers, or they would keep all the floats alive."""
    matrices = set(map(matrix_of, layers))
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding) and m not in spared)
    plain = (table for table in tables if not table.max_norm and "weight" in table._parameters)
    return [table for table in plain if matrix_of(table) in matrices]


def _replace_weights(
    layers: Iterable[nn.Module],
    rounded: dict[Matrix, Weight],
    found: Mapping[nn.Module, Activations],
    bits: int,
) -> None:
    """Weights that are not `rounded` yet get `bits`, and a scale for each output."""
    for layer in layers:
        matrix, seen = matrix_of(layer), found.get(layer)
        chosen = rounded[matrix] = rounded.get(matrix) or scales.per_channel(matrix.values, bits)
        if seen and isinstance(bias := layer.bias, Tensor):
            shift = scales.mean_error(matrix.values, chosen, seen.input_mean)
            layer.bias = nn.Parameter((bias - shift).to(bias.dtype), requires_grad=False)
        install(layer, weight_name(layer) or "weight", chosen, seen)
