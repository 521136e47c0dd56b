"""The ops of `integer_layers` in ONNX's QDQ form: an operator between DequantizeLinear and
QuantizeLinear, which the provider turns into one op on integers."""

import functools
from typing import Any

import numpy as np

from npu_codegen.formats.onnx import element_type
from npu_codegen.ir.graph import Node
from npu_codegen.targets.hexagon import operators, windows
from npu_codegen.targets.hexagon.builder import Builder, Value
from npu_codegen.targets.hexagon.integer_layers import Grid, Layer, grid_of

# A bias is an int32, in steps of the input's scale times the weight's.
MAX_BIAS_STEPS = 2.0**30
# Of that product over the output's scale. Below about 2**-23, a 16-bit output is garbage.
LEAST_MULTIPLIER = 2.0**-21
# A channel of zeros has no scale to speak of, and products of scales must not underflow.
LEAST_SCALE = 2.0**-64


def to_integers(onnx: Builder, node: Node, x: Value) -> Value:
    return _quantize(onnx, x, grid_of(node))


def to_floats(onnx: Builder, node: Node, x: Value) -> Value:
    return _dequantize(onnx, x, grid_of(node.inputs[0]), output_dtype=element_type("float16"))


def integer_layer(onnx: Builder, node: Node, x: Value) -> Value:
    layer: Layer = node.attrs["layer"]
    grid, x = layer.input, _dequantize(onnx, x, layer.input)
    if layer.output.bits != grid.bits:
        # The NPU wants one width for both, and is coarse with the low byte of 16 bits.
        grid = Grid(grid.scale / 256, grid.zero_point * 256, 16)
        x = _rounded(onnx, x, grid)
    weight, scale = _without_tiny_scales(layer, grid)
    bias_scale = scale * np.float32(grid.scale)
    bias = np.rint(layer.bias / bias_scale).astype(np.int32)
    shift = _per_output(onnx, bias, bias_scale)
    if layer.op == "convolution":
        axes, weight = windows.undilated(windows.axes_of(node), weight)
        parameters = [_per_output(onnx, weight, scale), shift]
        rounded = functools.partial(_rounded, onnx, grid=grid)
        y = windows.convolve(onnx, axes, node.attrs["groups"], x, parameters, rounded)
    else:
        y = onnx.add("Gemm", [x, _per_output(onnx, weight, scale), shift], node.shape, transB=1)
    return _quantize(onnx, y, layer.output)


def _without_tiny_scales(layer: Layer, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The weight and its scales. Trained networks have channels whose weights are all but zero,
    and rounding those more coarsely hardly moves a result."""
    least = np.abs(layer.bias) / MAX_BIAS_STEPS
    if grid.bits == 16:
        least = np.maximum(least, LEAST_MULTIPLIER * layer.output.scale)
    scale = np.maximum(layer.scale, np.maximum(least / grid.scale, LEAST_SCALE), dtype=np.float32)
    weight, coarser = layer.weight.copy(), scale != layer.scale
    ratios = (layer.scale / scale)[coarser].reshape(-1, *[1] * (weight.ndim - 1))
    weight[coarser] = np.rint(weight[coarser] * ratios)
    return weight, scale


def _rounded(onnx: Builder, x: Value, grid: Grid) -> Value:
    return _dequantize(onnx, _quantize(onnx, x, grid), grid)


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
