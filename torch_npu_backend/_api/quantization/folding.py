"""Folds a batch norm into the layer before it, so that the two are rounded as one."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from torch_npu_backend._api.quantization.flow import watch

NORMS: dict[type, type] = {
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}


def fold_batch_norms(model: nn.Module, layers: Collection[nn.Module], runs: Iterator[Any]) -> None:
    # Exact types: a subclass may standardise its weight, or add an activation.
    norms = [m for m in model.modules() if type(m) in NORMS.values() and m.running_mean is not None]
    convolutions = [layer for layer in layers if type(layer) in NORMS]
    if not (norms and convolutions):
        return
    flow, folded = watch(runs, [*convolutions, *norms]), set()
    for layer in convolutions:
        readers = flow.readers[layer, False]
        norm = next(iter(readers)) if len(readers) == 1 else None
        if not isinstance(norm, nn.Module) or type(norm) is not NORMS[type(layer)]:
            continue
        if flow.sources[norm] == {(layer, False)} and not flow.borrowed & {layer, norm}:
            _fold(layer, norm)
            folded.add(norm)
    for parent in list(model.modules()):
        parent._modules.update(
            {n: nn.Identity() for n, m in parent._modules.items() if m in folded}
        )


def _fold(layer: Any, norm: Any) -> None:
    statistics = norm.running_mean, norm.running_var, norm.eps
    fused = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics, norm.weight, norm.bias)
    layer.weight, layer.bias = fused
