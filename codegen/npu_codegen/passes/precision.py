"""Chooses the type in which a device computes each node."""

from collections.abc import Mapping
from dataclasses import replace

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, rewrite


def compute_in(graph: Graph, types: Mapping[DType, DType | None]) -> Graph:
    """`types` maps a node's dtype to its compute type. This comes after the rules that make new
    nodes, since those are computed in their dtypes."""
    copy = rewrite(graph, lambda node: node)
    for node in copy.nodes:
        node.computed_in = types.get(node.dtype)
    return replace(copy)  # a new Graph, so that the checks of each Graph see the choice
