"""The `quantized_decomposed` ops that PT2E's `convert_pt2e` writes, as ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_backend._base.quantized_ops import DEQUANTIZE, QUANTIZE
from torch_npu_backend._base.torch_private import OpOverload

# Others, such as float8 and uint16, stay as they are.
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)

Grid = Callable[..., list[int]]  # the scales' shape, from the tensor and the op's other arguments


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    ops = torch.ops.quantized_decomposed
    if not hasattr(ops, "quantize_per_tensor"):  # they are defined when PT2E is imported
        return {}
    grids: dict[tuple[str, str], Grid] = {
        ("per_tensor", "default"): lambda x, given: [],
        ("per_tensor", "tensor"): lambda x, given: [],
        ("per_channel", "default"): _per_channel,
        ("per_token", "default"): lambda x, given: [*x.shape[:-1], 1],
        ("per_channel_group", "default"): lambda x, given: [x.shape[0], -1],
    }
    table = {ops.choose_qparams.tensor: _choose_parameters}
    for (kind, overload), grid in grids.items():
        for direction in ("quantize", "dequantize"):
            op = getattr(getattr(ops, f"{direction}_{kind}"), overload)
            table[op] = _as_ours(op, grid)
    return table


def _per_channel(x: Tensor, given: dict[str, Any]) -> list[int]:
    return [size if axis == given["axis"] % x.dim() else 1 for axis, size in enumerate(x.shape)]


def _as_ours(op: OpOverload, grid: Grid) -> Callable[..., Any]:
    def decompose(x: Tensor, scale: Any, zero_point: Any, *args: Any, **kwargs: Any) -> Any:
        names = (argument.name for argument in op._schema.arguments[3:])
        given = dict(zip(names, args, strict=False)) | kwargs
        if given["dtype"] not in INTEGERS:
            return NotImplemented
        if not isinstance(scale, Tensor):
            scale = torch.scalar_tensor(scale, dtype=torch.float32, device=x.device)
            zero_point = torch.scalar_tensor(zero_point, dtype=torch.int32, device=x.device)
        shape = grid(x, given)
        if zero_point is not None:
            zero_point = zero_point.reshape(shape)
        operands = (
            x,
            scale.float().reshape(shape),
            zero_point,
            given["quant_min"],
            given["quant_max"],
        )
        if op._opname.startswith("quantize"):
            return QUANTIZE(*operands, given["dtype"])
        dtype = given.get("out_dtype") or given.get("output_dtype") or torch.float32
        return DEQUANTIZE(*operands, False, dtype)

    return decompose


def _choose_parameters(
    x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Dynamic quantization's scale and zero point. PyTorch's version reads values as it goes."""
    least, most = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = ((most - least) / (high - low)).float().clamp(min=eps)
    zero_point = (low - (least / scale).round()).clamp(low, high)
    return scale.double().reshape(1), zero_point.long().reshape(1)
