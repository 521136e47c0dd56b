"""What a range watch asks of a call's values, on a device that computes in float16."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Node, Origin


@dataclass(frozen=True)
class Demand:
    """What must hold of a node's values."""

    node: Node
    reason: str  # completes "a call where ..."
    origin: Origin | None
    low: float = -math.inf
    high: float = math.inf
    floor: float = 0  # of the largest magnitude, unless that is zero
    # If this is set, a tensor of zeros passes only when one of these inputs is all zeros too.
    zero_with: Sequence[int] | None = None
    rescalable: bool = False  # whether a build with more headroom would shrink the node
    shortcut: str = ""  # that the limits are narrower for


def whole_source(node: Node) -> Node:
    """The tensor whose elements `node` holds, all of them and no others."""
    while node.op in ("reshape", "permute", "expand") or (
        node.op == "cast" and {node.dtype, node.inputs[0].dtype} <= FLOATS
    ):
        node = node.inputs[0]
    return node
