"""Forms of ops that need no kernel of ATen's. A package takes them, so that it can be deployed."""

from typing import Any

import torch
from torch import fx

from npu_codegen.errors import Unsupported
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.sizes import Size, inverse
from torch_npu_backend._frontend.nodes import value_of
from torch_npu_backend._frontend.ops.rewrites import images, sequences
from torch_npu_backend._frontend.ops.rewrites.ranking import as_rows, taken
from torch_npu_backend._frontend.ops.table import REWRITES, STANDALONE, Call, standalone, widened

# Those of the NPUs' forms that do about as much work as eager, and need no bound on values.
SUITED = (
    images.pixel_unshuffle,
    images.columns_of_image,
    sequences.squared_error,
)
STANDALONE.update({name: entry for name, entry in REWRITES.items() if entry[1].lower in SUITED})


def _is_narrow(node: fx.Node) -> bool:
    return value_of(node).dtype is not torch.float64


# It finds its weights in float32.
RESIZES = [name for name, (_, rule) in REWRITES.items() if rule.lower is images.resize]
standalone(*RESIZES, when=_is_narrow)(images.resize)


@standalone("topk")
def top_k(call: Call, x: Node, count: Size, dim: int, largest: bool) -> list[Node]:
    if x.dtype is DType.bool and call.op._opname == "topk":
        raise Unsupported("eager refuses booleans")
    rows, order = as_rows(x, dim)
    return taken(call, rows, composites.sorted_order(widened(rows), count, largest), order)


@standalone("sort")
def sort(call: Call, x: Node, dim: int, descending: bool) -> list[Node]:
    return top_k(call, x, x.shape[dim] if x.rank else 1, dim, descending)


@standalone("sort.stable")
def stable_sort(call: Call, x: Node, stable: Any, dim: int, descending: bool) -> list[Node]:
    return sort(call, x, dim, descending)


@standalone("cumsum")
def running_sum(call: Call, x: Node, dim: int) -> Node:
    if call.dtype is DType.bool:
        raise Unsupported("eager refuses booleans")
    rows, order = as_rows(ops.cast(x, call.dtype), dim)
    rows = ops.cast(rows, DType.f64) if call.dtype is DType.f32 else widened(rows)  # as eager does
    return ops.reshape(ops.permute(composites.running_sum(rows), inverse(order)), call.shape)
