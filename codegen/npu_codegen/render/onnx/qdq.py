"""The ops of `integer_layers` in ONNX's QDQ form: an operator between DequantizeLinear and
QuantizeLinear, which the provider turns into one op on integers."""

from dataclasses import replace
from typing import Any

import numpy as np

from npu_codegen.ir.graph import Node
from npu_codegen.render.onnx import operators, proto
from npu_codegen.render.onnx.builder import Builder, Value
from npu_codegen.render.onnx.integer_layers import Grid, Layer, grid_of


def to_integers(onnx: Builder, node: Node, x: Value) -> Value:
    return _quantize(onnx, x, grid_of(node))


def to_floats(onnx: Builder, node: Node, x: Value) -> Value:
    return _dequantize(onnx, x, grid_of(node.inputs[0]), output_dtype=proto.element_type("float16"))


def integer_layer(onnx: Builder, node: Node, x: Value) -> Value:
    layer: Layer = node.attrs["layer"]
    x = _dequantize(onnx, x, layer.input)
    if layer.output.bits != layer.input.bits:  # the NPU wants one width for both
        wide = replace(layer.input, bits=layer.output.bits)
        x = _dequantize(onnx, _quantize(onnx, x, wide), wide)
    bias = np.rint(layer.bias / layer.bias_scale).astype(np.int32)
    operands = [
        x,
        _per_output(onnx, layer.weight, layer.scale),
        _per_output(onnx, bias, layer.bias_scale),
    ]
    if layer.op == "convolution":
        y = operators.convolution(onnx, node, *operands)
    else:
        y = onnx.add("Gemm", operands, node.shape, transB=1)
    return _quantize(onnx, y, layer.output)


def _quantize(onnx: Builder, x: Value, grid: Grid) -> Value:
    return onnx.add("QuantizeLinear", [x, *_parameters(onnx, grid)], x.shape)


def _dequantize(onnx: Builder, x: Value, grid: Grid, **attrs: Any) -> Value:
    return onnx.add("DequantizeLinear", [x, *_parameters(onnx, grid)], x.shape, **attrs)


def _parameters(onnx: Builder, grid: Grid) -> list[Value]:
    zero_point = np.array(grid.zero_point, f"uint{grid.bits}")
    return [onnx.exact(np.array(grid.scale, np.float32)), onnx.exact(zero_point)]


def _per_output(onnx: Builder, integers: np.ndarray, scale: np.ndarray) -> Value:
    operands = integers, scale, np.zeros(len(scale), integers.dtype)
    return onnx.add("DequantizeLinear", list(map(onnx.exact, operands)), integers.shape, axis=0)


OPERATORS: dict[str, operators.Operator] = {
    "to_integers": to_integers,
    "to_floats": to_floats,
    "integer_layer": integer_layer,
}
