"""Quantization. `_frontend/quantized` turns torchao's ops into these two."""

from npu_codegen.ir import quantization
from npu_codegen.ir.graph import Node
from torch_npu_backend._base.quantized_ops import DEQUANTIZE, QUANTIZE
from torch_npu_backend._frontend.ops.table import Call, lowers, rule_name, widened


@lowers(rule_name(QUANTIZE))
def quantize(
    call: Call, x: Node, scale: Node, zero_point: Node | None, low: int, high: int
) -> Node:
    return quantization.quantize(widened(x), scale, zero_point, low, high, call.dtype)


@lowers(rule_name(DEQUANTIZE))
def dequantize(
    call: Call, q: Node, scale: Node, zero_point: Node | None, low: int, high: int, packed: bool
) -> Node:
    return quantization.dequantize(q, scale, zero_point, low, high, packed)
