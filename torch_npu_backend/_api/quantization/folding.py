"""Folds a batch norm into the layer before it, so that the two are rounded as one."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from torch_npu_backend._api.quantization.flow import watch

NORMS: dict[type, type] = {
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}


# For the name of a convolution, that of the batch norm which alone reads it.
Folds = dict[str, str]


def find_folds(model: nn.Module, layers: Collection[nn.Module], runs: Iterator[Any]) -> Folds:
    # Exact types: a subclass may standardise its weight, or add an activation.
    norms = [m for m in model.modules() if type(m) in NORMS.values() and m.running_mean is not None]
    convolutions = [layer for layer in layers if type(layer) in NORMS]
    if not (norms and convolutions):
        return {}
    flow, folds = watch(runs, [*convolutions, *norms]), {}
    names = {module: name for name, module in model.named_modules()}
    for layer in convolutions:
        readers = flow.readers[layer, False]
        norm = next(iter(readers)) if len(readers) == 1 else None
        if not isinstance(norm, nn.Module) or type(norm) is not NORMS[type(layer)]:
            continue
        if flow.sources[norm] == {(layer, False)} and not flow.borrowed & {layer, norm}:
            folds[names[layer]] = names[norm]
    return folds


def fold(model: nn.Module, folds: Folds) -> None:
    for layer_name, norm_name in folds.items():
        layer: Any = model.get_submodule(layer_name)
        norm: Any = model.get_submodule(norm_name)
        statistics = norm.running_mean, norm.running_var, norm.eps
        fused = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics, norm.weight, norm.bias)
        layer.weight, layer.bias = fused
        _remove(model, norm)


def accept_folded_states(model: nn.Module, folds: Folds) -> None:
    """For a model that keeps its batch norms. The first release saved "w4" with them folded."""
    if folds:
        model.register_load_state_dict_pre_hook(functools.partial(_fold_as_saved, folds))


def _fold_as_saved(folds: Folds, model: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    for layer_name, norm_name in folds.items():
        bias = state.get(f"{prefix}{layer_name}.bias")
        has_norm = any(key.startswith(f"{prefix}{norm_name}.") for key in state)
        if bias is not None and f"{prefix}{layer_name}.weight_integers" in state and not has_norm:
            layer: Any = model.get_submodule(layer_name)
            with torch.inference_mode(False):
                zeros = layer.weight_scale.new_zeros(len(layer.weight_scale))
                layer.bias = nn.Parameter(zeros.to(layer.weight_dtype), requires_grad=False)
            _remove(model, model.get_submodule(norm_name))


def _remove(model: nn.Module, norm: nn.Module) -> None:
    for parent in list(model.modules()):
        parent._modules.update({n: nn.Identity() for n, m in parent._modules.items() if m is norm})
