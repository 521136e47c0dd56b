"""Rewrites a Graph into library calls and the few primitives that both kernels and `aclnn` have."""

import functools
import math
from collections.abc import Callable

import numpy as np

from npu_codegen.analysis.constants import FUNCTIONS, NUMPY_TYPES, compact, is_constant, value_of
from npu_codegen.ir import ops
from npu_codegen.ir.composites import ROW_OPS
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import (
    Graph,
    Node,
    Output,
    TensorType,
    ancestors,
    rebuild,
    rewrite,
    users_of,
)
from npu_codegen.ir.ops import cast, pointwise, where
from npu_codegen.ir.sizes import dense_strides
from npu_codegen.passes.simplify import number_in, simplify
from npu_codegen.targets.ascend.library import as_calls, call


def legalize(graph: Graph, cube: int, separate_ops: bool = False) -> Graph:
    """The result writes to no input. Its outputs are the Graph's, then the updates' values, then
    numbers that are not zero if an index was out of range.

    With `separate_ops`, no kernel computes the floats of two of the user's ops.
    """
    updates = [Output(u.value, dense_strides(u.value.shape)) for u in graph.updates]
    graph = Graph(graph.inputs, graph.outputs + updates)
    wanted = len(graph.outputs)
    graph = _clamp_indices(_separate(graph) if separate_ops else graph)
    for rule in (functools.partial(as_calls, cube=cube), _use_primitives, _fold):
        graph = rewrite(graph, rule)
    checks = [check for check in graph.outputs[wanted:] if number_in(check.value) != 0]
    return simplify(Graph(graph.inputs, graph.outputs[:wanted] + checks))


def _separate(graph: Graph) -> Graph:
    users = users_of(graph)

    def store(original: Node, node: Node, _: object) -> Node:
        computes = node.dtype in FLOATS and node.op in {*ops.POINTWISE, *ROW_OPS, "reduce"}
        if computes and any(user.origin != original.origin for user in users[original]):
            return node if is_constant(node) else call("aclnnInplaceCopy", [node], node.type)
        return node

    return rebuild(graph, store)


def _clamp_indices(graph: Graph) -> Graph:
    """A task can't stop those after it, so they get indices that are safe to use."""
    checks = []

    def clamp(node: Node) -> Node:
        if node.op != "check_index":
            return node
        (index,), size = node.inputs, node.attrs["size"]
        index = where(index < 0, index + size, index) if node.attrs["wrap"] else index
        clamped = pointwise("minimum", pointwise("maximum", index, 0), size - 1)
        wrong = cast(pointwise("ne", index, clamped), DType.f32)
        if is_constant(wrong):
            wrong = ops.full((), value_of(wrong).max().item(), DType.f32)
        check = ops.reshape(ops.reduce(wrong, "maximum", range(wrong.rank)), ())
        for added in ancestors([check], node.inputs):
            added.origin = node.origin
        checks.append(Output(check, ()))
        return clamped

    graph = rewrite(graph, clamp)
    return Graph(graph.inputs, graph.outputs + checks)


def _ceil(x: Node) -> Node:
    return pointwise("floor", x * -1) * -1


def _log1p(x: Node) -> Node:
    """The quotient makes up for the rounding of 1 + x."""
    shifted = x + 1
    exact = pointwise("eq", shifted, 1) | pointwise("eq", x, math.inf)
    return where(exact, x, pointwise("log", shifted) * (x / (shifted - 1)))


def _gelu_tanh(x: Node) -> Node:
    inner = (x * x * x * 0.044715 + x) * math.sqrt(2 / math.pi)
    return x * 0.5 * (pointwise("tanh", inner) + 1)


FORMULAS: dict[str, Callable[..., Node]] = {
    "neg": lambda x: x * -1,
    "gt": lambda a, b: b < a,
    "ge": lambda a, b: b <= a,
    "ceil": _ceil,
    "trunc": lambda x: where(x < 0, _ceil(x), pointwise("floor", x)),
    "exp2": lambda x: pointwise("pow", 2, x),
    "log2": lambda x: pointwise("log", x) * (1 / math.log(2)),
    "log10": lambda x: pointwise("log", x) * (1 / math.log(10)),
    "log1p": _log1p,
    "sigmoid": lambda x: 1 / (pointwise("exp", x * -1) + 1),
    "gelu": lambda x: x * 0.5 * (pointwise("erf", x * math.sqrt(0.5)) + 1),
    "gelu_tanh": _gelu_tanh,
}
LOGIC = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def _use_primitives(node: Node) -> Node:
    """Booleans are only combined, selected and cast to numbers."""
    inputs, op = node.inputs, node.op
    if node.dtype is DType.bool and inputs and not is_constant(node):
        if op in LOGIC:
            return pointwise(LOGIC[op], *inputs)
        if op == "cast":
            number = cast(inputs[0], DType.f32) if inputs[0].dtype in FLOATS else inputs[0]
            return pointwise("ne", number if number.dtype in FLOATS else cast(number, DType.i64), 0)
        if op == "reduce":
            kind = "maximum" if node.attrs["kind"] in ("sum", "maximum") else "minimum"
            return pointwise(
                "ne", ops.reduce(cast(inputs[0], DType.f32), kind, node.attrs["axes"]), 0
            )
        if op in {*ops.COMPARISONS, "xor"} and inputs[0].dtype is DType.bool:
            op, inputs = "ne" if op == "xor" else op, tuple(cast(x, DType.f32) for x in inputs)
            node = pointwise(op, *inputs)
    return FORMULAS[op](*inputs) if op in FORMULAS else node


def _fold(node: Node) -> Node:
    """Computes what depends on no input. Views stay, so that no weight is copied to be read."""
    computes = node.op in FUNCTIONS or node.op in ("iota", "full")
    if not computes or not is_constant(node):
        return node
    array = stored = np.asarray(compact(value_of(node)), NUMPY_TYPES[node.dtype])
    if node.dtype is DType.bf16:  # which NumPy holds as float32: round to even
        bits = array.flatten().view(np.uint32)  # NumPy 1 would widen an array of no axes
        upper = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        array = (upper << 16).view(np.float32).reshape(array.shape)
        stored = upper.astype(np.uint16)
    if array.size == 1:
        return ops.full(node.shape, array.item(), node.dtype)
    constant = ops.constant(TensorType(node.dtype, array.shape), stored.tobytes())
    return ops.expand(constant, node.shape)
