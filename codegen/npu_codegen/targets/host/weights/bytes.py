"""Convolutions of bytes: filling up an image's channels, and Winograd's method in integers."""

import numpy as np

from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, TensorType, rewrite
from npu_codegen.ir.quantization import as_primitives, with_operands
from npu_codegen.ir.sizes import nominal
from npu_codegen.passes.quantized import is_requantized
from npu_codegen.targets.host.ops import MAX_WINOGRAD_CHANNELS, MIN_CHANNELS, pack

WORD = 4  # the bytes that the kernels read at once
# Twice the usual transform of a line of filters, as native/packed_integer_winograd.cpp expects.
LINE = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.float32)
# With fewer squares of outputs, reading the larger weights takes the time that is saved.
MIN_SQUARES = 16


def fill_words(graph: Graph, vnni: bool) -> Graph:
    """So that a convolution of three colours can multiply bytes too. Without `vnni`, three floats
    are quicker than four bytes of an image, so its few weights are expanded."""
    return rewrite(graph, lambda node: _filled(node, vnni))


def transform_bytes(graph: Graph) -> Graph:
    """For a CPU that multiplies int16 almost as fast as bytes."""
    return rewrite(graph, _transformed)


def _transformed(node: Node) -> Node:
    if node.op != "packed_product" or node.inputs[0].dtype is not DType.u8:
        return node
    (x, packed, *rest), window = node.inputs, node.attrs["window"]
    if not window or window.kernel != (3, 3) or set(window.stride + window.dilation) != {1}:
        return node
    channels, filters = x.shape[3], node.shape[1]
    batch, height, width = map(nominal, (x.shape[0], *node.attrs["output"]))
    squares = batch * -(-height // 2) * -(-width // 2)
    is_worth = squares >= MIN_SQUARES and min(height, width) > 2 and filters >= 2 * MIN_CHANNELS
    if not is_worth or not 2 * MIN_CHANNELS <= channels <= MAX_WINOGRAD_CHANNELS:
        return node
    both = np.kron(LINE, LINE)
    transform = ops.constant(TensorType(DType.f32, both.shape), both.tobytes())
    taps = ops.reshape(ops.cast(packed.inputs[0], DType.f32), (9, channels * filters))
    points = ops.cast(composites.matmul(transform, taps), DType.i16)
    packed = pack(ops.reshape(points, (len(both), channels, filters)), "Int16Points")
    attrs = node.attrs | {"format": "Int16Points"}
    return Node(node.op, (x, packed, *rest), node.type, attrs, node.origin)


def _filled(node: Node, vnni: bool) -> Node:
    if node.op != "convolution" or node.attrs["groups"] != 1:
        return node
    x, weight = node.inputs
    if not is_requantized(x) or x.inputs[1].rank or x.attrs["high"] - x.attrs["low"] > 255:
        return node
    if weight.op != "dequantize" or weight.attrs["packed"] or len(weight.inputs) > 2:
        return node
    channels, scale = weight.shape[1], weight.inputs[1]
    if not isinstance(channels, int) or channels % 2 == 0:
        return node
    if channels < WORD and not vnni:
        return Node(node.op, (x, as_primitives(weight)), node.type, node.attrs, node.origin)
    if any(count != 1 for count in scale.shape[1:]):
        return node

    def filled(part: Node) -> Node:
        zeros = ops.full(ops.resized(part.shape, 1, -channels % WORD), 0, part.dtype)
        return ops.concat([part, zeros], 1)

    image, *parameters = x.inputs[0].inputs
    x = with_operands(x, with_operands(x.inputs[0], filled(image), *parameters), *parameters)
    weight = with_operands(weight, filled(weight.inputs[0]), scale)
    return Node(node.op, (x, weight), node.type, node.attrs, node.origin)
