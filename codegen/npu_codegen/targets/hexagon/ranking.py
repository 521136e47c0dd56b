"""`top_k` as ONNX operators."""

import math

import numpy as np

from npu_codegen.formats.onnx import element_type
from npu_codegen.ir.graph import Node
from npu_codegen.targets.hexagon.builder import Builder, Value, integers


def top_k(onnx: Builder, node: Node, x: Value) -> Value:
    shape = (math.prod(node.shape[:-1]), node.shape[-1])
    x = x.reshape((shape[0], x.shape[-1]))
    x = x if node.attrs["largest"] else onnx.add("Neg", [x], x.shape)
    indices = onnx.second_result("TopK", [x, integers(shape[1:])], shape, axis=-1)
    return onnx.add("Cast", [indices], shape, to=element_type(np.int32)).reshape(node.shape)
