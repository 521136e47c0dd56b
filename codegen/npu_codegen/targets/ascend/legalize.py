"""Rewrites a Graph into library calls and the few primitives that both kernels and `aclnn` have."""

from collections.abc import Sequence

import numpy as np

from npu_codegen.analysis.constants import FUNCTIONS, NUMPY_TYPES, compact, is_constant, value_of
from npu_codegen.ir import ops
from npu_codegen.ir.composites import ROW_OPS
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, Output, TensorType, Update, rebuild, rewrite, users_of
from npu_codegen.ir.sizes import dense_strides
from npu_codegen.passes.legalize.formulas import spell_out
from npu_codegen.passes.legalize.indices import clamp_indices
from npu_codegen.passes.simplify import simplify
from npu_codegen.targets.ascend.fused_attention import fuse_half_attention
from npu_codegen.targets.ascend.in_place import scatter_in_place
from npu_codegen.targets.ascend.library import as_calls, call, split_unfit_attention
from npu_codegen.targets.ascend.signatures import USE_FP16
from npu_codegen.targets.ascend.target import OPS
from npu_codegen.targets.ascend.weight_only import as_weight_only_calls


def legalize(
    graph: Graph, cube: int, separate_ops: bool = False, on_card: Sequence[Update] = ()
) -> Graph:
    """The result writes to inputs only for the updates `on_card`. Its outputs are the Graph's, then
    the values of the Graph's updates, then numbers that are not zero if an index was out of range.

    With `separate_ops`, no kernel computes the floats of two of the user's ops.
    """
    updates = [Output(u.value, dense_strides(u.value.shape)) for u in graph.updates]
    graph = Graph(graph.inputs, graph.outputs + updates, list(on_card))
    graph = clamp_indices(_separate(graph) if separate_ops else graph, DType.f32)
    graph = as_weight_only_calls(graph, in_float16=cube == USE_FP16)
    graph = rewrite(scatter_in_place(graph), fuse_half_attention)
    graph = rewrite(graph, split_unfit_attention)
    graph = rewrite(graph, lambda node: _fold(node) if _reverses(node) else node)
    graph = rewrite(graph, lambda node: as_calls(node, cube))
    graph = rewrite(graph, lambda node: spell_out(node, OPS))
    return simplify(rewrite(graph, _fold))


def _separate(graph: Graph) -> Graph:
    users = users_of(graph)

    def store(original: Node, node: Node, _: object) -> Node:
        computes = node.dtype in FLOATS and node.op in {*ops.POINTWISE, *ROW_OPS, "reduce"}
        if computes and any(user.origin != original.origin for user in users[original]):
            return node if is_constant(node) else call("aclnnInplaceCopy", [node], node.type)
        return node

    return rebuild(graph, store)


def _reverses(node: Node) -> bool:
    """That is no view for the library, so it would copy a transposed convolution's filters."""
    return node.op == "slice" and node.attrs["step"] < 0


def _fold(node: Node) -> Node:
    """Computes what depends on no input. Views stay, so that no weight is copied to be read."""
    computes = node.op in FUNCTIONS or node.op in ("iota", "full") or _reverses(node)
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
