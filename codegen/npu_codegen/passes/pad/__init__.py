"""Turns a Graph with changing sizes into one with fixed sizes, which serves a bucket of them.

Each changing axis gets room for its largest size. The padding may hold anything, even NaN, so it is
hidden from every op that would mix it into real elements. The true sizes become inputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import sympy

from npu_codegen.analysis.constants import has_symbols
from npu_codegen.ir import ops
from npu_codegen.ir.graph import Graph, Node, Output, TensorType, Update, ancestors
from npu_codegen.ir.sizes import Shape, Size, dense_strides, is_static
from npu_codegen.passes.pad.merged import made_plain
from npu_codegen.passes.pad.padder import Length, NotPaddable, Padder, Value, plain_axes
from npu_codegen.passes.pad.rules import RULES

__all__ = ["NotPaddable", "Padded", "pad"]


@dataclass(frozen=True)
class Padded:
    graph: Graph  # its inputs are the original's, and then one for each of `lengths`
    lengths: list[Length]
    # It is right only while each of these sizes is within its room, and the `nonempty` are not 0.
    rooms: dict[Size, int]
    nonempty: set[Size]
    # For each input and each output, None if it is as in the original. Otherwise it is dense, and
    # these are the true sizes of each axis's parts (see `Axis`).
    inputs: list[list[Shape] | None]
    outputs: list[list[Shape] | None]


def pad(graph: Graph, bounds: Mapping[sympy.Symbol, int]) -> Padded:
    """`bounds` has the largest value of each symbol. Raises `NotPaddable`."""
    padder = Padder(bounds)
    values: dict[Node, Value] = {}
    settled: set[Node] = set()
    for node in graph.nodes:
        values[node] = _padded(padder, node, [values[source] for source in node.inputs])
        for added in ancestors([values[node].node], settled):
            added.origin = None if added.op == "input" else added.origin or node.origin
            settled.add(added)
    outputs, cuts = [], []
    for output in graph.outputs:
        value, is_kept = values[output.value], is_static(output.value.shape + output.strides)
        strides = output.strides if is_kept else dense_strides(value.node.shape)
        outputs.append(Output(value.node, strides))
        cuts.append(None if is_kept else [axis.parts for axis in value.axes])
        padder.shape(part for axis in value.axes for part in axis.parts)  # so each has a room
    updates = [
        Update(values[update.target].node, made_plain(padder, values[update.value]).node)
        for update in graph.updates
    ]
    inputs = [values[node].node for node in graph.inputs]
    return Padded(
        Graph([*inputs, *padder.lengths.values()], outputs, updates),
        list(padder.lengths),
        padder.rooms,
        padder.nonempty,
        [None if _is_fixed(node) else [(n,) for n in node.shape] for node in graph.inputs],
        cuts,
    )


def _padded(padder: Padder, node: Node, operands: list[Value]) -> Value:
    if _is_fixed(node) and node.op != "div":  # which may end a mean along a padded axis
        inputs = tuple(operand.node for operand in operands)
        copy = Node(node.op, inputs, node.type, node.attrs, name=node.name)
        return Value(copy, plain_axes(node.shape))
    if node.op == "input":  # the caller passes a padded copy, which is neither weight nor state
        type = TensorType(node.dtype, padder.shape(node.shape))
        made = ops.graph_input(type, dense_strides(type.shape), name=node.name)
        return Value(made, plain_axes(node.shape))
    if node.op not in RULES:
        is_aten = node.op == "library"  # what is left of a rule that needs fixed sizes
        reason = "it needs fixed sizes" if is_aten else f"its {node.op} has no padded form"
        raise NotPaddable(node, reason)
    return RULES[node.op](padder, node, *operands)


def _is_fixed(node: Node) -> bool:
    shapes = (part.shape for part in (node, *node.inputs))
    if node.op == "result":
        return is_static(node.shape)
    return all(map(is_static, shapes)) and not any(map(has_symbols, node.attrs.values()))
