"""Brings quantized layers into one form, and spells out the quantization that no kernel takes.

The form is a convolution of a `dequantize`, or a matmul without a batch whose second operand is a
`dequantize` or its transpose. A quantized input is `dequantize(quantize(x))`, with no view after.
"""

from collections.abc import Callable

from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import HALVES, DType
from npu_codegen.ir.graph import Graph, Node, rewrite
from npu_codegen.ir.quantization import QUANTIZATION, as_primitives, with_operands
from npu_codegen.ir.sizes import product


def expand_quantization(graph: Graph) -> Graph:
    def expand(node: Node) -> Node:
        if "graphs" in node.attrs:
            graphs = tuple(map(expand_quantization, node.attrs["graphs"]))
            return Node(node.op, node.inputs, node.type, node.attrs | {"graphs": graphs})
        return as_primitives(node) if node.op in QUANTIZATION else node

    needed = any(node.op in QUANTIZATION or "graphs" in node.attrs for node in graph.nodes)
    return rewrite(graph, expand) if needed else graph


def is_requantized(node: Node) -> bool:
    """Whether `node` is dequantize(quantize(x)), with one scale and zero point for both."""
    if node.op != "dequantize" or node.inputs[0].op != "quantize":
        return False
    return node.inputs[1:] == node.inputs[0].inputs[1:]


def reshape_before_quantizing(node: Node) -> Node | None:
    """A linear layer flattens its input, which changes no scale per tensor or per row."""
    if node.op != "reshape" or not is_requantized(source := _unrounded(node.inputs[0])):
        return None
    x, *parameters = source.inputs[0].inputs
    if parameters[0].rank:
        if parameters[0].shape != (*x.shape[:-1], 1) or node.shape[-1:] != x.shape[-1:]:
            return None
        parameters = [ops.reshape(p, (*node.shape[:-1], 1)) for p in parameters]
    integers = with_operands(source.inputs[0], ops.reshape(x, node.shape), *parameters)
    return ops.cast(with_operands(source, integers, *parameters), node.dtype)


def gather_before_dequantizing(node: Node) -> Node | None:
    """An embedding expands the rows that it reads, and not its table."""
    if node.op != "gather" or node.attrs["axis"] != 0 or len(node.inputs) != 2:
        return None
    table, index = _unrounded(node.inputs[0]), node.inputs[1]
    if table.op != "dequantize" or table.rank < 2:
        return None
    if table.inputs[1].shape[:1] not in ((), table.shape[:1]):
        return None
    rows = (ops.gather(x, [index], 0) if x.rank else x for x in table.inputs)
    return ops.cast(with_operands(table, *rows), node.dtype)


def slice_before_dequantizing(node: Node) -> Node | None:
    """Attention's projections are the rows of one weight."""
    if node.op != "slice" or node.attrs["axis"] != 0 or node.rank != 2:
        return None
    whole = _unrounded(node.inputs[0])
    if whole.op != "dequantize" or is_requantized(whole):
        return None
    if whole.inputs[1].shape[:1] not in ((), whole.shape[:1]):
        return None
    rows = node.attrs["start"], node.shape[0], node.attrs["step"]
    parts = (ops.slice_axis(x, 0, *rows) if x.rank else x for x in whole.inputs)
    return ops.cast(with_operands(whole, *parts), node.dtype)


def multiply_dequantized(node: Node) -> Node | None:
    """PyTorch repeats a weight over the batch of some inputs, and a model in halves rounds it."""
    if node.op not in ("matmul", "convolution"):
        return None
    x, weight = node.inputs
    if node.op == "convolution":
        plain = _unrounded(x), _unrounded(weight)
        return Node(node.op, plain, node.type, node.attrs) if plain[1] is not weight else None
    matrix = _unbatched(weight)
    transposed = matrix.op == "permute"
    source = _unrounded(matrix.inputs[0] if transposed else matrix)
    if source.op != "dequantize" or source.rank != 2:
        return None
    if matrix is weight and weight.dtype is DType.f32:
        return None
    rows = ops.reshape(x, (product(x.shape[:-1]), x.shape[-1]))
    rows = ops.cast(_unrounded(reshape_before_quantizing(rows) or rows), DType.f32)
    result = composites.matmul(rows, ops.permute(source, (1, 0)) if transposed else source)
    if weight.dtype is DType.bf16:  # a device may put that rounding back
        result = Node(result.op, result.inputs, result.type, {"in_bfloat16": True})
    return ops.reshape(result, node.shape)


def _unbatched(weight: Node) -> Node:
    """The matrix that `weight` repeats, if it does."""
    source = weight
    while source.op in ("expand", "reshape") and source.inputs[0].shape[-2:] == weight.shape[-2:]:
        source = source.inputs[0]
    return source if source.rank == 2 else weight


def _unrounded(node: Node) -> Node:
    """The `dequantize` that `node` is, but for its rounding to a half. Otherwise `node`."""
    source = node
    while source.op == "cast" and source.dtype in HALVES | {DType.f32}:
        source = source.inputs[0]
    return source if source.op == "dequantize" else node


RULES: list[Callable[[Node], Node | None]] = [
    reshape_before_quantizing,
    gather_before_dequantizing,
    slice_before_dequantizing,
    multiply_dequantized,
]
