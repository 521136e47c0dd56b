"""Keeps integers exact on an NPU that holds them in int32, and may add them up in float32."""

import math
from collections.abc import Container, Iterator, Mapping

from npu_codegen.analysis.constants import find_constants, is_constant
from npu_codegen.analysis.intervals import constant_bounds
from npu_codegen.ir import dtypes, ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, ancestors, rebuild, users_of
from npu_codegen.ir.ops import VIEWS
from npu_codegen.ir.opset import NARROW_INTEGERS

LARGEST_INT = 2**31 - 1
LARGEST_SUM = 2**24
SCALE_FREE = frozenset({"mul", "div", "matmul", "convolution", "sqrt", "log"})
# Of the floats that integers are turned into: up to where they hold every one, and their largest.
Floats = tuple[float, float]
ANY_FLOATS = (math.inf, math.inf)


def overflowing(graph: Graph, floats: Floats = ANY_FLOATS) -> list[Node]:
    """The nodes that may overflow even if the integer inputs hold only zeros and ones."""
    return list(_overflows(graph, find_constants(graph), dict.fromkeys(graph.inputs, 1), floats))


def integer_limits(graph: Graph, floats: Floats = ANY_FLOATS) -> dict[Node, int]:
    """Integer inputs get the largest power of two that no arithmetic on them can overflow."""
    constants = find_constants(graph)
    limits = {
        node: min(int(max(map(abs, dtypes.limits(node.dtype)))), LARGEST_INT)
        for node in graph.inputs
        if node.dtype not in FLOATS
    }
    others = {node for node in graph.nodes if not _is_integer(node) or node.op == "check_index"}
    while node := next(_overflows(graph, constants, limits, floats), None):
        sources = [source for source in ancestors(node.inputs, others) if limits.get(source, 0) > 1]
        if not sources:
            break  # `overflowing` reports it
        limits[max(sources, key=limits.__getitem__)] //= 2
    return limits


def trust_input_indices(graph: Graph) -> tuple[Graph, dict[int, int]]:
    """Leaves it to the caller to check the inputs that pick an embedding's rows, and gives the
    number of those by the input's position.

    The NPU fetches just the rows that an input names. For an index that it has computed, as by a
    clamp, it reads much of the table. But along a later axis it gets an input's indices wrong.
    """
    sizes: dict[int, int] = {}

    def trust(old: Node, copy: Node, new: Mapping[Node, Node]) -> Node:
        if old.op != "gather" or old.attrs["axis"] or old.dtype not in FLOATS:
            return copy
        table, index = old.inputs
        check = index.inputs[0] if index.op == "reshape" else index
        if check.op != "check_index" or check.attrs["wrap"] or not is_constant(table):
            return copy
        source = check.inputs[0]
        while source.op == "reshape" or (source.op == "cast" and source.dtype is DType.i64):
            source = source.inputs[0]
        if source.op != "input" or not _is_integer(source):
            return copy
        position, size = graph.inputs.index(source), check.attrs["size"]
        sizes[position] = min(sizes.get(position, size), size)
        return ops.gather(new[table], [ops.reshape(new[check.inputs[0]], index.shape)], 0)

    return rebuild(graph, trust), sizes


def _overflows(
    graph: Graph, constants: Container[Node], limits: Mapping[Node, int], floats: Floats
) -> Iterator[Node]:
    """The nodes that may overflow when the integer inputs stay within `limits`."""
    bounds: dict[Node, float] = {}
    users, (whole, largest) = users_of(graph), floats

    def needs_every_digit(node: Node) -> bool:
        """A factor's rounding is like any float's. Positions that are subtracted must be exact."""
        return any(
            needs_every_digit(user)
            if user.op in VIEWS or user.op == "cast"
            else user.op not in SCALE_FREE
            for user in users[node]
        )

    def bound(node: Node) -> float:
        if not _is_integer(node):
            return 1 if node.dtype is DType.bool else whole
        return constant_bounds(node).largest if node in constants else bounds[node]

    for node in (node for node in graph.nodes if node not in constants):
        if not _is_integer(node):
            if node.op == "cast" and _is_integer(node.inputs[0]):
                exact = needs_every_digit(node) or not users[node]
                if bound(node.inputs[0]) > (whole if exact else largest):
                    yield node
            continue
        match node.op:
            case "input":
                bounds[node] = limits[node]
            case "check_index":
                bounds[node] = node.attrs["size"]
            case "top_k":
                bounds[node] = node.inputs[0].shape[-1]
            case "cast" if node.dtype in NARROW_INTEGERS:
                bounds[node] = min(bound(node.inputs[0]), max(map(abs, dtypes.limits(node.dtype))))
            case "gather":
                bounds[node] = bound(node.inputs[0])
            case "add" | "sub":
                bounds[node] = sum(map(bound, node.inputs))
            case "mul":
                bounds[node] = math.prod(map(bound, node.inputs))
            case _ if _is_sum(node):
                bounds[node] = bound(node.inputs[0]) * (node.inputs[0].numel // node.numel)
            case _:
                bounds[node] = max(map(bound, node.inputs))
        if bounds[node] > (LARGEST_SUM if _is_sum(node) else LARGEST_INT):
            bounds[node] = 1  # so that only the first of a chain is blamed
            yield node


def _is_integer(node: Node) -> bool:
    return node.dtype not in FLOATS and node.dtype is not DType.bool


def _is_sum(node: Node) -> bool:
    return node.op == "reduce" and node.attrs["kind"] == "sum"
