"""New rows are written straight into a cache that stays on the card."""

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, item_bytes
from npu_codegen.ir.graph import Graph, Node, rebuild
from npu_codegen.ir.kernels import Kernel
from npu_codegen.passes.legalize.indices import merge_indices, scatter_as_rows
from npu_codegen.passes.lower import scattered_in_place
from npu_codegen.passes.updates import is_row_major
from npu_codegen.passes.values import Values
from npu_codegen.targets.ascend.target import BLOCK_BYTES


def scatter_in_place(graph: Graph) -> Graph:
    """Any other update is computed apart, and then copied over its target on the card."""
    chosen = {node for node in scattered_in_place(graph) if is_row_major(node.inputs[0])}
    return rebuild(graph, lambda old, node, _: _as_call(node) if old in chosen else node)


def _as_call(scatter: Node) -> Node:
    table, index = merge_indices(scatter)
    (before, size, after), rows = table.shape, scatter.inputs[1]
    fills_blocks = after * item_bytes(table.dtype) % BLOCK_BYTES == 0
    if index.numel == 1 and table.dtype in FLOATS and fills_blocks:
        # Huawei's op for a decoder's step. It takes one position for each item of a batch.
        name, settings = "aclnnInplaceScatterUpdate", {"axis": -2}
        table = ops.reshape(table, (1, before, size, after))
        rows = ops.reshape(rows, (1, before, 1, after))
    else:
        # Along any other axis, this op transposes the whole tensor there and back.
        name, settings = "aclnnInplaceIndexCopy", {"dim": 0}
        table, index, rows = scatter_as_rows(scatter)
    attrs = {"name": name, "settings": settings}
    return ops.reshape(
        Node("aclnn_in_place", (table, index, rows), table.type, attrs), scatter.shape
    )


def lower_in_place(values: Values, node: Node) -> None:
    target, *operands = map(values.view, node.inputs)
    attrs = node.attrs | {"types": (node.type,)}
    values.emit(Kernel("aclnn", operands=operands, results={0: target}, attrs=attrs), node, target)
