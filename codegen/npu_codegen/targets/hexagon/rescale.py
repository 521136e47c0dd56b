"""Makes room for values that overflow float16 on their way to a norm, which ignores their scale.

A residual stream is the usual case. Each layer that adds to it gets weights that are smaller by a
power of two, so the whole stream is, and the norms' epsilons shrink to match.
"""

from collections.abc import Mapping

from npu_codegen.analysis.constants import is_constant
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, ancestors, rebuild, users_of
from npu_codegen.ir.integer_weights import weight_read_by
from npu_codegen.targets.hexagon.patterns import is_normalized, length_of, normalized

# Each of these gives a multiple of its result if it gets that multiple of all its float operands.
KEEP_SCALE = ops.VIEWS | {"add", "sub", "neg", "abs", "maximum", "minimum", "where", "concat"}
KEEP_SCALE |= {"cast", "gather", "reduce", "pool"}


def rescale(graph: Graph, bits: int) -> Graph:
    shrunk, factor = _plan(graph), 2.0**-bits
    small: dict[Node, Node] = {}

    def replace(old: Node, copy: Node, new: Mapping[Node, Node]) -> Node:
        if _ignores_scale(old) and (x := small.get(old.inputs[0])):
            if old.op == "div":
                return normalized(x, length_of(x, old.attrs["unit_along"]))
            attrs = old.attrs | {"eps": old.attrs["eps"] * factor**2}
            return Node(old.op, (x, *copy.inputs[1:]), old.type, attrs)
        if old not in shrunk:
            return copy
        operands = list(copy.inputs)
        for at in shrunk[old]:
            operands[at] = small.get(old.inputs[at]) or _times(operands[at], factor)
        small[old] = Node(old.op, tuple(operands), old.type, old.attrs)
        return _times(small[old], 1 / factor)  # for the readers that need the true values

    return rebuild(graph, replace)


def shrinkable(graph: Graph) -> set[Node]:
    """The nodes that `rescale` makes smaller."""
    planned = _plan(graph)
    lengths = [n.inputs[1] for n in graph.nodes if is_normalized(n) and n.inputs[0] in planned]
    return {*planned, *ancestors(lengths, planned)}


def _plan(graph: Graph) -> dict[Node, list[int]]:
    """The nodes between layers and norms, each with the operands to shrink so that it shrinks."""
    users, results = users_of(graph), set(graph.results)
    ways: dict[Node, list[int]] = {}
    private: set[Node] = set()  # those that lead from a layer to one reader alone
    for node in graph.nodes:
        # In a float16 model eager overflows too. Stated bounds hold only for the true values.
        if node.dtype not in (DType.f32, DType.bf16) or "bounds" in node.attrs:
            continue
        if _is_layer(node):
            # Shrinking an earlier layer helps what lies between, as in a feed-forward block.
            has_floats = is_constant(node.inputs[1]) and not weight_read_by(node)
            operand = 1 if has_floats and node.inputs[0] not in private else 0
            ways[node] = [operand, *range(2, len(node.inputs))]
        elif any(node.inputs[at] in ways for at in _carriers(node, ways)):
            ways[node] = _carriers(node, ways)
        else:
            continue
        is_own = _is_layer(node) or any(node.inputs[at] in private for at in ways[node])
        if is_own and len(users[node]) == 1 and node not in results:
            private.add(node)
    wanted = {node.inputs[0] for node in graph.nodes if _ignores_scale(node)}
    for node in reversed(ways):
        if node in wanted:
            wanted.update(node.inputs[at] for at in ways[node])
    return {node: operands for node, operands in ways.items() if node in wanted}


def _carriers(node: Node, ways: Mapping[Node, list[int]]) -> list[int]:
    if node.op == "mul":
        return [0 if node.inputs[0] in ways else 1]
    if node.op == "div" and "unit_along" not in node.attrs:
        return [0]
    if node.op in KEEP_SCALE and node.attrs.get("kind") != "prod":
        return [at for at, source in enumerate(node.inputs) if source.dtype in FLOATS]
    return []


def _is_layer(node: Node) -> bool:
    if node.op == "matmul":
        return node.rank == 2 or is_constant(node.inputs[1])
    return node.op == "convolution"


def _ignores_scale(node: Node) -> bool:
    return node.op in ("layer_norm", "rms_norm") or is_normalized(node)


def _times(x: Node, factor: float) -> Node:
    return ops.cast(ops.cast(x, DType.f32) * factor, x.dtype)
