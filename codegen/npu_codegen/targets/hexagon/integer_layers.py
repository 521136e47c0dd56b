"""Finds the quantized layers of a Graph, which the NPU computes from integers to integers.

The rules add three ops to the IR: `to_integers` and `to_floats`, at the borders of what is in
float16, and `integer_layer`. Their attributes hold the scales and weights, which must not be
narrowed as other constants are. The weights of the other layers, whose inputs are floats, become
constants. A `quantize` or `dequantize` that is left over is refused.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from npu_codegen.analysis.constants import compact, is_constant, scalar_of, value_of
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import FLOATS, DType, item_bytes, limits
from npu_codegen.ir.graph import Graph, Node, TensorType, rebuild, rewrite
from npu_codegen.ir.integer_weights import weight_read_by
from npu_codegen.ir.quantization import QUANTIZATION, as_primitives
from npu_codegen.passes.legalize.integer_weights import find_integer_weights, lifted
from npu_codegen.passes.quantized import is_requantized
from npu_codegen.targets.hexagon.masks import MASKED

LAYERS = ("matmul", "convolution")


@dataclass(frozen=True)
class Grid:
    """The values that an activation's unsigned integers stand for."""

    scale: float
    zero_point: int
    bits: int

    @property
    def ends(self) -> tuple[float, float]:
        return -self.zero_point * self.scale, (2**self.bits - 1 - self.zero_point) * self.scale


@dataclass(frozen=True, eq=False)
class Layer:
    op: str
    weight: np.ndarray = field(repr=False)  # int8, with the outputs along the first axis
    scale: np.ndarray = field(repr=False)  # for each output, as the bias is
    bias: np.ndarray = field(repr=False)
    input: Grid
    chosen_output: Grid | None = None

    @functools.cached_property
    def output(self) -> Grid:
        """The NPU needs one. If the model has none, 16 bits span all that the layer could give."""
        if self.chosen_output:
            return self.chosen_output
        rows, (low, high) = self.weight.reshape(len(self.weight), -1), self.input.ends
        up, down = (part.sum(1) * self.scale for part in (rows.clip(min=0), rows.clip(max=0)))
        least = min(0.0, float((up * low + down * high + self.bias).min()))
        most = max(0.0, float((up * high + down * low + self.bias).max()))
        scale = (most - least) / (2**16 - 1) or 1.0
        return Grid(scale, round(-least / scale), 16)


def find_integer_layers(graph: Graph) -> Graph:
    def find(node: Node) -> Node:
        return next(filter(None, (rule(node) for rule in RULES)), node)

    if not any(node.op in QUANTIZATION for node in graph.nodes):
        return graph
    graph = rewrite(graph, find)
    graph = find_integer_weights(graph, spared=_weights_for_integers(graph))
    spared = _weights_for_integers(graph)
    return rebuild(graph, lambda old, node, _: node if old in spared else _in_floats(node))


def refusals(graph: Graph) -> dict[Node, str]:
    """A layer goes wherever its weight does, or it would run in floats."""
    reason = (
        "the NPU's quantized layers need frozen weights. If their inputs are quantized too, they "
        "need symmetric 8-bit weights, and one fixed scale for each input"
    )
    return {
        node: reason
        for node in graph.nodes
        if node.op in QUANTIZATION
        or (node.op in LAYERS and _untransposed(node.inputs[1]).op == "dequantize")
    }


def grid_of(integers: Node) -> Grid:
    return (
        integers.attrs["grid"] if integers.op == "to_integers" else integers.attrs["layer"].output
    )


def find_rounding(node: Node) -> Node | None:
    """dequantize(quantize(x)). If a layer gives `x`, that layer rounds to this grid itself."""
    if not is_requantized(node) or (grid := _grid(quantized := node.inputs[0])) is None:
        return None
    x, (low, high) = quantized.inputs[0], (quantized.attrs[end] for end in ("low", "high"))
    if (low, high) != limits(quantized.dtype):
        lowest = grid.ends[0] + (low - limits(quantized.dtype)[0]) * grid.scale
        x = ops.pointwise("maximum", x, lowest)
        x = ops.pointwise("minimum", x, lowest + (high - low) * grid.scale)
    source = _open_layer(x, through_relu=grid.zero_point == 0)
    if source and source.attrs["layer"].input.bits == grid.bits:
        return ops.reshape(_changed(source, chosen_output=grid), node.shape)
    return _rounded(x, grid)


def find_layer(node: Node) -> Node | None:
    if node.op not in LAYERS:
        return None
    x, weight = node.inputs[0], _untransposed(node.inputs[1])
    if x.op == "reshape" and x.inputs[0].op == "to_floats":  # integers are never reshaped
        x = _rounded(x, grid_of(x.inputs[0].inputs[0]))
    if x.op != "to_floats" or weight.op != "dequantize" or not all(map(is_constant, weight.inputs)):
        return None
    integers, scale, *zero_point = map(value_of, weight.inputs)
    if node.op == "matmul" and weight is node.inputs[1]:
        integers, scale = integers.T, scale.T
    per_output = scale.size == 1 or scale.shape[0] == scale.size == len(integers)
    symmetric = integers.dtype == np.int8 and not any(part.any() for part in zero_point)
    if not (per_output and symmetric and (scale > 0).all()) or (
        node.op == "matmul" and node.rank != 2
    ):
        return None
    scale = np.broadcast_to(scale.reshape(-1), len(integers))
    layer = Layer(node.op, integers, scale, np.zeros_like(scale), grid_of(x.inputs[0]))
    attrs = node.attrs | {"layer": layer}
    return _floats(Node("integer_layer", x.inputs, TensorType(DType.i32, node.shape), attrs))


def fold_bias(node: Node) -> Node | None:
    if node.op != "add" or not (source := _open_layer(node.inputs[0], through_relu=False)):
        return None
    layer, other = source.attrs["layer"], node.inputs[1]
    axis = 1 if layer.op == "convolution" else node.rank - 1
    aligned = node.shape == source.shape or (
        layer.op == "matmul" and node.shape[-1:] == source.shape[-1:]
    )
    if not aligned or not is_constant(other):
        return None
    values = compact(value_of(other))
    if values.size != values.shape[axis]:
        return None
    bias = layer.bias + values.reshape(-1)
    if not np.abs(bias).max() < -MASKED:
        return None  # it may be a mask, which must stay where `masks` can see it
    return ops.reshape(_changed(source, bias=bias), node.shape)


def expand_bias(node: Node) -> Node | None:
    return _expanded(node) if node.rank == 1 else None


RULES: list[Callable[[Node], Node | None]] = [find_rounding, find_layer, fold_bias, expand_bias]


def _weights_for_integers(graph: Graph) -> set[Node]:
    """The weights of the layers that have a quantized input, which must not run in floats."""
    found = set()
    for layer in (node for node in graph.nodes if node.op in LAYERS):
        x = layer.inputs[0]
        while x.op in ("reshape", "cast"):
            x = x.inputs[0]
        if x.op == "to_floats" or is_requantized(x):
            found.add(_untransposed(layer.inputs[1]))
    return found


def _in_floats(node: Node) -> Node:
    """A node of a layer whose input is floats. No convolution of those takes integer weights."""
    if node.op != "matmul" or not (weight := weight_read_by(node)):
        return _expanded(node) or node
    weight, factor = lifted(weight)
    x, matrix = ops.cast(node.inputs[0], DType.f32), ops.permute(weight.as_node(), (1, 0))
    return node if factor == 1 else composites.matmul(x, matrix) * factor


def _expanded(node: Node) -> Node | None:
    """A `dequantize` as a constant."""
    if node.op != "dequantize" or node.attrs["packed"] or not all(map(is_constant, node.inputs)):
        return None
    return as_primitives(node)


def _grid(quantized: Node) -> Grid | None:
    scale, *zero_point = map(scalar_of, quantized.inputs[1:])
    if scale is None or scale <= 0 or None in zero_point or item_bytes(quantized.dtype) > 2:
        return None
    unsigned = int(sum(filter(None, zero_point)) - limits(quantized.dtype)[0])
    return Grid(scale, unsigned, 8 * item_bytes(quantized.dtype))


def _open_layer(x: Node, through_relu: bool) -> Node | None:
    """The layer whose result `x` is, if nothing has rounded that yet."""
    while x.dtype in FLOATS and (
        x.op in ("reshape", "cast")
        or (through_relu and x.op == "maximum" and scalar_of(x.inputs[1]) == 0)
    ):
        x = x.inputs[0]
    if x.op != "to_floats" or x.inputs[0].op != "integer_layer":
        return None
    return None if x.inputs[0].attrs["layer"].chosen_output else x.inputs[0]


def _changed(source: Node, **changes: object) -> Node:
    attrs = source.attrs | {"layer": replace(source.attrs["layer"], **changes)}
    return _floats(Node(source.op, source.inputs, source.type, attrs, source.origin))


def _rounded(x: Node, grid: Grid) -> Node:
    return _floats(Node("to_integers", (x,), TensorType(DType.i32, x.shape), {"grid": grid}))


def _floats(integers: Node) -> Node:
    return Node("to_floats", (integers,), TensorType(DType.f32, integers.shape))


def _untransposed(weight: Node) -> Node:
    return weight.inputs[0] if weight.op == "permute" and weight.rank == 2 else weight
