"""The two PyTorch ops that all quantization arrives as. `ir/quantization.py` says what they mean.

torchao's own are split into arithmetic before a backend sees them, and have no packed form.
"""

import torch
from torch import Tensor

_library = torch.library.Library("torch_npu_backend", "DEF")
_library.define(
    "quantize(Tensor x, Tensor scale, Tensor? zero_point, int low, int high, ScalarType dtype)"
    " -> Tensor"
)
_library.define(
    "dequantize(Tensor q, Tensor scale, Tensor? zero_point, int low, int high, bool packed,"
    " ScalarType dtype) -> Tensor"
)
QUANTIZE = torch.ops.torch_npu_backend.quantize.default
DEQUANTIZE = torch.ops.torch_npu_backend.dequantize.default


def pack(q: Tensor, group: int, low: int) -> Tensor:
    """Four-bit integers, two to a byte."""
    first, second = (q - low).to(torch.uint8).unflatten(-1, (-1, 2, group // 2)).unbind(-2)
    return (first | second << 4).flatten(-2)


def _quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    blocks, scale, offset = _in_blocks(x, scale, zero_point)
    steps = (blocks * (1 / scale)).round_().add_(offset).clamp_(low, high)
    return torch.empty_like(x, dtype=dtype).copy_(steps.reshape(x.shape))


def _dequantize(
    q: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    low: int,
    high: int,
    packed: bool,
    dtype: torch.dtype,
) -> Tensor:
    result = _dequantized_like(q, scale, zero_point, low, high, packed, dtype)
    if packed:
        pairs = q.unflatten(-1, (scale.shape[-1] if scale.dim() else 1, -1))
        q = torch.cat([pairs & 15, pairs >> 4], -1).flatten(-2).to(torch.int8) + low
    blocks, scale, offset = _in_blocks(q, scale, zero_point)
    return result.copy_(blocks.sub_(offset).mul_(scale).reshape(q.shape))


def _in_blocks(
    x: Tensor, scale: Tensor, zero_point: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | int]:
    """The operands in float32, with each axis split in two so that they broadcast."""
    shape, spread = list(x.shape), []
    if scale.numel() != 1:
        axes = zip(x.shape, scale.shape, strict=True)
        shape = [n for size, count in axes for n in (count, size // max(count, 1))]
        spread = [n for count in scale.shape for n in (count, 1)]
    offset = 0 if zero_point is None else zero_point.float().reshape(spread)
    return x.float().reshape(shape), scale.float().reshape(spread), offset


def _quantized_like(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    return torch.empty_like(x, dtype=dtype)


def _dequantized_like(
    q: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    low: int,
    high: int,
    packed: bool,
    dtype: torch.dtype,
) -> Tensor:
    if packed:
        return q.new_empty((*q.shape[:-1], 2 * q.shape[-1]), dtype=dtype)
    return torch.empty_like(q, dtype=dtype)


_library.impl("quantize", _quantize, "CompositeExplicitAutograd")
_library.impl("quantize", _quantized_like, "Meta")
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
_library.impl("dequantize", _dequantized_like, "Meta")
