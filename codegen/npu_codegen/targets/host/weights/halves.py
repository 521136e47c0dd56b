"""Gives packed convolutions the halves that the Graph widens for them."""

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import HALVES, DType
from npu_codegen.ir.graph import Graph, Node, TensorType, rewrite
from npu_codegen.targets.host.ops import packed_product
from npu_codegen.targets.host.weights.storage import float_operands
from npu_codegen.targets.host.weights.winograd import beats_unit


def keep_halves(graph: Graph, bfloat16_speed: int) -> Graph:
    """Winograd's method needs float32, and only a matrix unit can be faster than it."""

    def narrowed(node: Node) -> Node:
        if node.op != "packed_product" or node.attrs["format"] != "Float32":
            return node
        x, matrices = _unwidened(node.inputs[0]), _unwidened(node.inputs[1].inputs[0])
        if not x or not matrices or x.dtype is not matrices.dtype:
            return node
        speed = bfloat16_speed if x.dtype is DType.bf16 else 1
        if node.attrs["points"] and (speed == 1 or beats_unit(node, speed)):
            return node
        x, weights = float_operands(x, ops.reshape(matrices, matrices.shape[1:]), halve=False)
        return packed_product(x, weights, node.attrs["window"], node.attrs["output"])

    has_halves = any(node.dtype in HALVES for node in graph.nodes)
    return rewrite(graph, narrowed) if has_halves else graph


def _unwidened(node: Node) -> Node | None:
    """The same view of the halves, if `node` is a view of widened ones."""
    if node.op == "cast" and node.inputs[0].dtype in HALVES:
        return node.inputs[0]
    source = _unwidened(node.inputs[0]) if node.op in ops.VIEWS else None
    return source and Node(node.op, (source,), TensorType(source.dtype, node.shape), node.attrs)
