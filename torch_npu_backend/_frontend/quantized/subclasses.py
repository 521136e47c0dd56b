"""The weights that torchao's `quantize_` makes, traced as our two ops.

Left alone, their linear layers are traced as arithmetic on integers, which differs from one CPU to
the next. Only tracing is changed, and what is traced computes the same.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu_backend._base.quantized_ops import DEQUANTIZE, QUANTIZE

aten = torch.ops.aten


@contextlib.contextmanager
def torchao_tracing() -> Iterator[None]:
    ao = sys.modules.get("torchao.quantization")
    with contextlib.ExitStack() as stack:
        for name in ("Int8Tensor", "IntxUnpackedToInt8Tensor"):
            if (kind := getattr(ao, name, None)) is None:
                continue
            stack.enter_context(mock.patch.object(kind, "dequantize", _or_theirs(kind.dequantize)))
            tables = (
                (kind._TORCH_FN_TABLE, functional.linear),
                (kind._ATEN_OP_TABLE, aten.linear.default),
            )
            for table, op in tables:
                stack.enter_context(mock.patch.dict(table[kind], {op: _linear(table[kind][op])}))
        yield


def _is_affine(weight: Any) -> bool:
    return weight.zero_point is None or not weight.zero_point.is_floating_point()


def _or_theirs(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def dequantize(weight: Any, output_dtype: torch.dtype | None = None) -> Tensor:
        if not _is_affine(weight):
            return theirs(weight, *([output_dtype] if output_dtype else []))
        return _dequantized(weight, weight.zero_point, output_dtype or weight.dtype)

    return dequantize


def _dequantized(weight: Any, zero_point: Tensor | None, dtype: torch.dtype) -> Tensor:
    bits = int(str(getattr(weight, "target_dtype", torch.int8)).removeprefix("torch.int"))
    bounds = _bounds(bits - bool(getattr(weight, "reduce_range", False)))
    grid = [size // block for size, block in zip(weight.shape, weight.block_size, strict=True)]
    zero_point = None if zero_point is None else zero_point.reshape(grid)
    return DEQUANTIZE(weight.qdata, weight.scale.reshape(grid), zero_point, *bounds, False, dtype)


def _bounds(bits: int) -> tuple[int, int]:
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def _linear(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def linear(op: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        x, weight = given["input"], given["weight"]
        if not hasattr(weight, "qdata") or hasattr(x, "qdata") or not _is_affine(weight):
            return theirs(op, types, args, kwargs)
        zero_point = weight.zero_point
        if hasattr(weight, "act_quant_kwargs"):
            x = _int8_input(x, weight)
            # Int8Tensor's own product takes a weight without groups to be symmetric.
            zero_point = zero_point if weight.block_size[-1] < weight.shape[-1] else None
        elif weight.activation_quantization is not None:
            ao = sys.modules["torchao.quantization"]
            x = _rounded(x, ao.MappingType.ASYMMETRIC, [*[1] * (x.dim() - 1), x.shape[-1]], 8)
        return functional.linear(x, _dequantized(weight, zero_point, x.dtype), given.get("bias"))

    return linear


def _int8_input(x: Tensor, weight: Any) -> Tensor:
    from torchao.quantization.utils import get_block_size

    x = x if weight.act_pre_scale is None else x * weight.act_pre_scale
    if (settings := weight.act_quant_kwargs) is None:
        return x
    bits = 8 - bool(settings.reduce_range)
    if weight.act_quant_scale is not None:
        return _requantized(x, weight.act_quant_scale, weight.act_quant_zero_point, bits)
    block = list(get_block_size(x.shape, settings.granularity))
    precise = {"scale_dtype": torch.float32, "eps": torch.finfo(torch.float32).eps}
    return _rounded(x, settings.mapping_type, block, bits, **precise)


def _rounded(x: Tensor, mapping: Any, block: list[int], bits: int, **settings: Any) -> Tensor:
    """`x` after dynamic quantization."""
    from torchao.quantization import MappingType, choose_qparams_affine

    scale, zero_point = choose_qparams_affine(
        x,
        mapping,
        block,
        torch.int8,
        *_bounds(bits),
        zero_point_dtype=torch.int8,
        keepdim=True,
        **settings,
    )
    return _requantized(x, scale, zero_point if mapping is MappingType.ASYMMETRIC else None, bits)


def _requantized(x: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int) -> Tensor:
    operands = scale, zero_point, *_bounds(bits)
    return DEQUANTIZE(QUANTIZE(x, *operands, torch.int8), *operands, False, x.dtype)
