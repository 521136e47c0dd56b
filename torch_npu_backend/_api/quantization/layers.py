"""Quantized layers. Each keeps its class's own code, which finds `weight` expanded as it reads."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from torch_npu_backend._base.quantized_ops import DEQUANTIZE, QUANTIZE

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

# For a scale or zero point that loading has replaced: its replacements, by value.
_successors = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class Weight:
    """Symmetric integers, with the layer's outputs along the first axis."""

    integers: Tensor
    scale: Tensor
    error: float  # of the rounding: its norm over the weight's
    bits: int = 8  # of integers that are one to a byte. Those that are two to a byte are uint8.
    group_size: int | None = None  # if a state may hold this weight in either form


@dataclass(frozen=True)
class Range:
    """The integers that stand for an activation."""

    scale: Tensor
    zero_point: Tensor  # of the integers' dtype


@dataclass(frozen=True)
class Activations:
    """What calibration found out about a layer."""

    ranges: dict[str, Range]  # of its "input" and, unless other layers round that, its "output"
    input_mean: Tensor  # for each channel
    rectified: bool  # whether only a ReLU reads the output


def weight_name(module: nn.Module) -> str | None:
    """The parameter that `module` multiplies its input by, if it is a layer that we quantize."""
    if isinstance(module, nn.MultiheadAttention):
        return "in_proj_weight"
    is_layer = isinstance(module, (nn.Linear, *CONVOLUTIONS)) or is_transposed(module)
    return "weight" if is_layer else None


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer whose weight is [inputs, outputs]."""
    kinds = type(module).__mro__
    return any(k.__name__ == "Conv1D" and k.__module__.startswith("transformers.") for k in kinds)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A float weight as a layer reads it. Those of tied layers are equal."""

    parameter: Tensor
    transposed: bool = False

    @property
    def values(self) -> Tensor:
        """With the layer's outputs along the first axis."""
        return self.parameter.t() if self.transposed else self.parameter

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Matrix):
            return NotImplemented
        return self.parameter is other.parameter and self.transposed == other.transposed

    def __hash__(self) -> int:
        return id(self.parameter)


def matrix_of(layer: nn.Module) -> Matrix:
    return Matrix(getattr(layer, weight_name(layer) or "weight"), is_transposed(layer))


class QuantizedLayer(nn.Module):
    """The first base of a quantized layer's class. The second is its float class."""

    weight_integers: Tensor
    weight_scale: Tensor
    weight_bits: int
    weight_group_size: int | None
    weight_dtype: torch.dtype
    weight_transposed: bool
    weight_error: float | None  # None after loading a state that has lost its metadata
    rounded: tuple[str, ...]  # which of "input" and "output" become integers
    rectified: bool

    @property
    def weight_format(self) -> tuple[int, int, bool, torch.dtype]:
        """It follows the integers, which a load into a tied layer may have changed."""
        packed = self.weight_integers.dtype == torch.uint8
        half = 8 if packed else 2 ** (self.weight_bits - 1)
        return -half, half - 1, packed, self.weight_dtype

    def expanded_weight(self) -> Tensor:
        weight = DEQUANTIZE(self.weight_integers, self.weight_scale, None, *self.weight_format)
        return weight.t() if self.weight_transposed else weight

    def round(self, side: str, x: Tensor) -> Tensor:
        if side not in self.rounded:
            return x
        scale, zero_point = getattr(self, f"{side}_scale"), getattr(self, f"{side}_zero_point")
        bounds = torch.iinfo(zero_point.dtype)
        integers = QUANTIZE(x, scale, zero_point, bounds.min, bounds.max, zero_point.dtype)
        return DEQUANTIZE(integers, scale, zero_point, bounds.min, bounds.max, False, x.dtype)

    def extra_repr(self) -> str:
        low, high = self.weight_format[:2]
        sides = (f"{side}={getattr(self, f'{side}_zero_point').dtype}" for side in self.rounded)
        return ", ".join(filter(None, [super().extra_repr(), f"weight={low}..{high}", *sides]))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """`model.half()` changes what the weight expands to. Scales stay in float32."""
        scales = {n: b for n, b in self._buffers.items() if b is not None and n.endswith("_scale")}
        self.weight_dtype = fn(self.weight_scale.new_empty(0, dtype=self.weight_dtype)).dtype
        super()._apply(fn, recurse)
        self._buffers.update({n: b.to(self.weight_integers.device) for n, b in scales.items()})
        return self

    def _range_names(self) -> list[str]:
        return [f"{side}_{part}" for side in self.rounded for part in ("scale", "zero_point")]

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        """Layers with equal ranges share them, and safetensors refuses shared tensors."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        if hasattr(state, "_metadata"):
            state._metadata.setdefault(prefix[:-1], {})["weight_error"] = self.weight_error
        for name in () if keep_vars else self._range_names():
            state[prefix + name] = state[prefix + name].clone()

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if misfit := self._misfit(state, prefix):
            errors = rest[-1]
            errors.append(f"{misfit}: quantize with the scheme and reduce_range that were saved")
            return
        self._take_form(state.get(f"{prefix}weight_integers"), state.get(f"{prefix}weight_scale"))
        # Layers that share a range here may not in `state`, so none is overwritten. Those that
        # still agree go on sharing.
        for name in self._range_names():
            if _has_values(given := state.get(prefix + name)) and given.numel() == 1:
                old = getattr(self, name)
                with torch.inference_mode(False):
                    new = _successors.setdefault(old, {}).setdefault(given.item(), old.clone())
                setattr(self, name, new)
        for name in ("weight_integers", "weight_scale"):
            given, own = state.get(prefix + name), getattr(self, name)
            if _has_values(given) and not (_has_values(own) and own.equal(given.to(own))):
                self.weight_error = rest[0].get("weight_error")
        super()._load_from_state_dict(state, prefix, *rest)

    def _take_form(self, integers: Any, scale: Any) -> None:
        """In "w4", the state decides whether a layer that was chosen for 8 bits has 4 or 8."""
        size, own = self.weight_group_size, self.weight_integers
        if not (size and isinstance(integers, Tensor) and isinstance(scale, Tensor)):
            return
        rows, columns = len(own), own.shape[1] * (2 if own.dtype == torch.uint8 else 1)
        forms = {
            torch.uint8: ((rows, columns // 2), (rows, columns // size)),
            torch.int8: ((rows, columns), (rows, 1)),
        }
        if integers.dtype != own.dtype and forms.get(integers.dtype) == (
            integers.shape,
            scale.shape,
        ):
            # In place, for the sake of tied layers: safetensors stores only one of them.
            with torch.inference_mode(False):
                own.data = own.new_zeros(integers.shape, dtype=integers.dtype)
                self.weight_scale.data = self.weight_scale.new_zeros(scale.shape)

    def _misfit(self, state: Any, prefix: str) -> str | None:
        """Other schemes have the same keys and shapes, and kernels trust this layer's format."""
        for side in self.rounded:
            name = f"{side}_zero_point"
            given, own = state.get(prefix + name), getattr(self, name)
            if isinstance(given, Tensor) and given.dtype != own.dtype:
                return f"{prefix}{name} is {given.dtype}, but the layer rounds to {own.dtype}"
        low, high = -(2 ** (self.weight_bits - 1)), 2 ** (self.weight_bits - 1) - 1
        given = state.get(f"{prefix}weight_integers")
        unpacked = _has_values(given) and given.dtype != torch.uint8
        if unpacked and (given.clamp(low, high) != given).any():
            return f"{prefix}weight_integers goes beyond the layer's {low}..{high}"
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The class is made at run time, so pickle can't find it by name."""
        return _blank, vars(type(self))["recipe"], self.__dict__


class RoundingLayer(QuantizedLayer):
    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.round("output", super().forward(self.round("input", input), *args, **kwargs))


def _has_values(given: Any) -> bool:
    return isinstance(given, Tensor) and not given.is_meta


def install(layer: nn.Module, name: str, weight: Weight, found: Activations | None) -> None:
    """Replace the parameter `name` of `layer`. Layers given the same tensors share them."""
    dtype, transposed = getattr(layer, name).dtype, is_transposed(layer)
    ranges = found.ranges if found else {}
    delattr(layer, name)
    base: type = type(layer)
    layer.__class__ = _quantized_class(base, name, bool(ranges))
    assert isinstance(layer, QuantizedLayer)
    layer.register_buffer("weight_integers", weight.integers)
    layer.register_buffer("weight_scale", weight.scale)
    layer.weight_bits, layer.weight_group_size = weight.bits, weight.group_size
    layer.weight_dtype = dtype
    layer.weight_transposed, layer.weight_error = transposed, weight.error
    layer.rounded, layer.rectified = tuple(ranges), bool(found and found.rectified)
    for side, chosen in ranges.items():
        layer.register_buffer(f"{side}_scale", chosen.scale)
        layer.register_buffer(f"{side}_zero_point", chosen.zero_point)


@functools.cache
def _quantized_class(base: type, name: str, rounds: bool) -> type[QuantizedLayer]:
    members = {name: property(QuantizedLayer.expanded_weight), "recipe": (base, name, rounds)}
    bases = (RoundingLayer if rounds else QuantizedLayer, base)
    return type(f"Quantized{base.__name__}", bases, members | {"__module__": __name__})


def _blank(base: type, name: str, rounds: bool) -> QuantizedLayer:
    return object.__new__(_quantized_class(base, name, rounds))
