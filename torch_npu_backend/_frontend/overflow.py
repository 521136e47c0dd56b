"""Adds to a region one more output: the first op that turned finite inputs into inf or NaN.

The checks are ordinary nodes, so they see inside what would be fused, and cost nothing when absent.
"""

import math
from dataclasses import dataclass, field
from typing import TypeGuard

import torch
from torch import fx

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node, Origin
from torch_npu_backend._frontend.lower import WRITE_INPUT, Lowering
from torch_npu_backend._frontend.nodes import is_item, is_view, origin_of
from torch_npu_backend._frontend.ops.table import widened

NO_OVERFLOW = 2**31 - 1
CASTS = (WRITE_INPUT, torch.ops.aten._to_copy.default)


@dataclass
class OverflowFinder:
    origins: list[Origin] = field(default_factory=list)
    # The position in `origins` of the first op to overflow.
    first: Node = field(default_factory=lambda: ops.full((), NO_OVERFLOW, DType.i32))

    def add(self, node: fx.Node, lowering: Lowering, operands: list[Node]) -> None:
        """`operands` were read before `node` was lowered, since it may write to one."""
        value = lowering.values[node]
        results = [x for x in (value if isinstance(value, list) else [value]) if _is_float(x)]
        if is_item(node) or is_view(node) or not results or _is_given_infinity(node):
            return
        # Elementwise where that can be told, so that a mask's -inf hides no other element.
        elementwise = node.target in CASTS or torch.Tag.pointwise in getattr(
            node.target, "tags", ()
        )
        overflow = ops.full((), False, DType.bool)
        for result in results:
            overflow = overflow | (_is_finite(result, elementwise) ^ True)
        for operand in operands:
            overflow = overflow & _is_finite(operand, elementwise)
        here = ops.where(
            _whole(overflow, "maximum"), ops.full((), len(self.origins), DType.i32), NO_OVERFLOW
        )
        self.first = ops.pointwise("minimum", self.first, here)
        self.origins.append(origin_of(node))


def float_operands(node: fx.Node, lowering: Lowering) -> list[Node]:
    # Attention's mask is meant to hold -inf, and a write doesn't read its target.
    mask = node.kwargs.get("attn_mask")
    sources = node.all_input_nodes[node.target is WRITE_INPUT :]
    values = [lowering.values.get(source) for source in sources if source is not mask]
    return [value for value in values if _is_float(value)]


def _is_float(value: object) -> TypeGuard[Node]:
    return isinstance(value, Node) and value.dtype in FLOATS


def _is_given_infinity(node: fx.Node) -> bool:
    arguments = (*node.args, *node.kwargs.values())
    return any(isinstance(value, float) and not math.isfinite(value) for value in arguments)


def _is_finite(x: Node, elementwise: bool) -> Node:
    finite = ops.pointwise("abs", widened(x)) < math.inf
    return finite if elementwise else _whole(finite, "minimum")


def _whole(flags: Node, kind: str) -> Node:
    return ops.reshape(ops.reduce(flags, kind, range(flags.rank)), ())
