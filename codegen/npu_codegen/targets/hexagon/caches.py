"""Lets one token attend to a KV cache without writing into it first.

The NPU copies a whole tensor to scatter one row into it, and transposes slowly. So both products
read the cache as it was given, and the new row's part is put in afterwards.
"""

import numpy as np

from npu_codegen.analysis.constants import is_constant, value_of
from npu_codegen.ir import ops
from npu_codegen.ir.composites import matmul
from npu_codegen.ir.graph import Node

TRANSPOSED = (0, 1, 3, 2)


def read_before_writing(node: Node) -> Node | None:
    if node.op != "matmul" or node.rank != 4:
        return None
    x, cache = node.inputs
    is_keys = cache.op == "permute" and cache.attrs["order"] == TRANSPOSED
    cache = cache.inputs[0] if is_keys else cache
    # Other weights than a softmax's could make a partial sum overflow, unseen by the watch.
    is_values = (x.inputs[0] if x.op == "reshape" else x).op == "softmax"
    if not (is_keys or is_values) or not _gains_one_row(cache):
        return None
    (table, rows, index), (batch, heads, length, depth) = cache.inputs[0].inputs, cache.shape
    old, new = ops.reshape(table, cache.shape), ops.reshape(rows, (batch, heads, 1, depth))
    zeros, ones = ops.full((table.shape[0], 1), 0, x.dtype), ops.full((), 1, x.dtype)
    written = ops.reshape(ops.scatter(zeros, [index], 0, ones), (batch, heads, 1, length))
    kept = 1 - written
    if is_keys:  # The NPU has no infinity, so zero times a stale score is zero.
        stale = _transposed(matmul(old, _transposed(x)))
        return stale * kept + matmul(x, _transposed(new)) * written
    return matmul(x * kept, old) + ops.reduce(x * written, "sum", (3,)) * new


def _transposed(x: Node) -> Node:
    return ops.permute(x, TRANSPOSED)


def _gains_one_row(cache: Node) -> bool:
    """Whether each matrix has had one row replaced, in the form that `scatter_as_rows` gives."""
    if cache.op != "reshape" or (scatter := cache.inputs[0]).op != "scatter":
        return False
    (batch, heads, length, depth), (table, _, index) = cache.shape, scatter.inputs
    if scatter.attrs["add"] or table.shape != (batch * heads * length, depth):
        return False
    if is_constant(table) or is_constant(index) or index.op != "reshape":
        return False
    if index.inputs[0].op != "add" or not is_constant(starts := index.inputs[0].inputs[0]):
        return False
    return np.array_equal(value_of(starts).reshape(-1), np.arange(batch * heads) * length)
