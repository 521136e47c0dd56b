"""Which values a legalized Graph can hold in float16 and int32, and which it must not be given."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from npu_codegen.ir import dtypes
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, ancestors, users_of
from npu_codegen.ir.ops import VIEWS
from npu_codegen.passes.constants import FOLDABLE, compact, scalar_of, value_of
from npu_codegen.render.onnx.support import SMALLEST_NORMAL

LARGEST_HALF = 65504
SMALLEST_HALF = 2.0**-24
LARGEST_INT = 2**31 - 1

# What a mask's finite values below MASKED, and its -inf, become. Softmax still gives them no
# weight, and they leave room for sums: on v81 a mask that overflows float16 inverts.
MASKED = -1e4
MASKED_INFINITELY = -2e4


@dataclass(frozen=True)
class Limits:
    """The values that an input may have."""

    largest: float  # in magnitude
    is_mask: bool  # anything below MASKED is clamped instead
    is_divisor: bool  # no element may be a subnormal float16


def clamp_mask(values: np.ndarray) -> np.ndarray:
    return np.where(values == -np.inf, MASKED_INFINITELY, np.maximum(values, MASKED))


def find_constants(graph: Graph) -> set[Node]:
    constants: set[Node] = set()
    for node in graph.nodes:
        if node.op in FOLDABLE and constants.issuperset(node.inputs):
            constants.add(node)
    return constants


def find_masks(graph: Graph) -> set[Node]:
    """The nodes whose very negative values end in a softmax and nowhere else."""
    users, results = users_of(graph), set(graph.results)
    masks: set[Node] = set()

    def absorbs(user: Node, node: Node) -> bool:
        if user.op == "softmax" or ("of_mask" in user.attrs and node is user.inputs[0]):
            return True
        if user not in masks:
            return False
        match user.op:
            case "reduce":
                return user.attrs["kind"] == "maximum"
            case "sub":
                return node is not user.inputs[1]
            case "div":
                return 0 < (scalar_of(user.inputs[1]) or 0) <= 32 and node is not user.inputs[1]
            case "mul":  # (1 - keep) * finfo.min, or a scale that leaves it very negative
                other = user.inputs[node is user.inputs[0]]
                return (scalar_of(node) or 0) < MASKED or 1 / 32 <= (scalar_of(other) or 0) <= 1
        return user.op in VIEWS | {"cast", "add", "where", "maximum", "minimum", "concat", "gather"}

    for node in reversed(graph.nodes):
        hidden = node.dtype in FLOATS and node not in results
        if hidden and all(absorbs(user, node) for user in users[node]):
            masks.add(node)
    return masks


def objections(graph: Graph) -> dict[Node, str]:
    """The nodes that would meet a number the NPU can't hold, whatever the inputs."""
    constants, masks = find_constants(graph), find_masks(graph)
    found = {}
    for node in (node for node in graph.nodes if node not in constants):
        for source in (source for source in node.inputs if source in constants):
            if reason := _why_not_held(source, node, source in masks):
                found[node] = reason
    smallest = dict.fromkeys(graph.inputs, 1)
    overflows = dict.fromkeys(_overflows(graph, constants, smallest), "its integers may overflow")
    return found or overflows


def _why_not_held(constant: Node, user: Node, is_mask: bool) -> str | None:
    values = compact(value_of(constant))
    if constant.dtype is DType.bool:
        return None
    if user.op == "check_index":  # legalization has removed the checks that pass
        return "an index is out of range"
    if constant.dtype not in FLOATS:
        return "a constant is beyond int32's range" if _largest(values) > LARGEST_INT else None
    largest = _largest(clamp_mask(values) if is_mask else values)
    if not largest <= LARGEST_HALF:
        return "a weight or constant is beyond float16's range"
    if user.op == "div" and constant is user.inputs[1] and has_subnormals(values):
        return "a divisor is too small for float16"
    if 0 < largest < (SMALLEST_NORMAL if user.op in ("mul", "matmul") else SMALLEST_HALF):
        is_bias = constant in user.inputs[2:] and user.op != "where"
        return None if is_bias else "a weight or constant is too small for float16"
    return None


def has_subnormals(values: np.ndarray) -> bool:
    return bool(((np.abs(values) < SMALLEST_NORMAL) & (values != 0)).any())


def input_limits(graph: Graph) -> list[Limits]:
    """Integer inputs get the largest power of two that no arithmetic on them can overflow."""
    constants, masks, users = find_constants(graph), find_masks(graph), users_of(graph)
    limits = {
        node: min(int(max(map(abs, dtypes.limits(node.dtype)))), LARGEST_INT)
        for node in graph.inputs
        if node.dtype not in FLOATS
    }
    others = {node for node in graph.nodes if not _is_integer(node) or node.op == "check_index"}
    while node := next(_overflows(graph, constants, limits), None):
        sources = [source for source in ancestors(node.inputs, others) if limits.get(source, 0) > 1]
        if not sources:
            break  # `objections` reports it
        limits[max(sources, key=limits.__getitem__)] //= 2

    def is_divisor(node: Node) -> bool:
        return any(
            is_divisor(user) if user.op in VIEWS else user.op == "div" and user.inputs[1] is node
            for user in users[node]
        )

    return [
        Limits(limits.get(node, LARGEST_HALF), node in masks, is_divisor(node))
        for node in graph.inputs
    ]


def _overflows(
    graph: Graph, constants: Container[Node], limits: Mapping[Node, int]
) -> Iterator[Node]:
    """The nodes that may overflow when the integer inputs stay within `limits`."""
    bounds: dict[Node, float] = {}

    def bound(node: Node) -> float:
        if not _is_integer(node):
            return 1 if node.dtype is DType.bool else LARGEST_HALF
        return _largest(compact(value_of(node))) if node in constants else bounds[node]

    for node in (node for node in graph.nodes if node not in constants):
        if not _is_integer(node):
            if node.op == "cast" and bound(node.inputs[0]) > LARGEST_HALF:
                yield node
            continue
        match node.op:
            case "input":
                bounds[node] = limits[node]
            case "check_index":
                bounds[node] = node.attrs["size"]
            case "gather":
                bounds[node] = bound(node.inputs[0])
            case "add" | "sub":
                bounds[node] = sum(map(bound, node.inputs))
            case "mul":
                bounds[node] = math.prod(map(bound, node.inputs))
            case "reduce" if node.attrs["kind"] == "sum":
                bounds[node] = bound(node.inputs[0]) * (node.inputs[0].numel // node.numel)
            case _:
                bounds[node] = max(map(bound, node.inputs))
        if bounds[node] > LARGEST_INT:
            bounds[node] = 1  # so that only the first of a chain is blamed
            yield node


def _is_integer(node: Node) -> bool:
    return node.dtype not in FLOATS and node.dtype is not DType.bool


def _largest(values: np.ndarray) -> float:
    """NaN if there is one. No temporary array is made, since weights are large."""
    return max(float(values.max()), -float(values.min()))
