"""Fills up the channels of a quantized image, so that its convolution can multiply bytes."""

from npu_codegen.ir import ops
from npu_codegen.ir.graph import Graph, Node, rewrite
from npu_codegen.ir.quantization import with_operands
from npu_codegen.passes.quantized import is_requantized

WORD = 4  # the bytes that the kernels read at once


def fill_words(graph: Graph) -> Graph:
    return rewrite(graph, _filled)


def _filled(node: Node) -> Node:
    if node.op != "convolution" or node.attrs["groups"] != 1:
        return node
    x, weight = node.inputs
    if not is_requantized(x) or x.inputs[1].rank or x.attrs["high"] - x.attrs["low"] > 255:
        return node
    if weight.op != "dequantize" or weight.attrs["packed"] or len(weight.inputs) > 2:
        return node
    channels, scale = weight.shape[1], weight.inputs[1]
    # One channel would become four times the work.
    if not isinstance(channels, int) or channels == 1 or channels % 2 == 0:
        return node
    if any(count != 1 for count in scale.shape[1:]):
        return node

    def filled(part: Node) -> Node:
        zeros = ops.full(ops.resized(part.shape, 1, -channels % WORD), 0, part.dtype)
        return ops.concat([part, zeros], 1)

    image, *parameters = x.inputs[0].inputs
    x = with_operands(x, with_operands(x.inputs[0], filled(image), *parameters), *parameters)
    weight = with_operands(weight, filled(weight.inputs[0]), scale)
    return Node(node.op, (x, weight), node.type, node.attrs, node.origin)
