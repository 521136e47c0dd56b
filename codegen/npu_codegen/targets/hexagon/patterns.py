"""Finds what must stay whole in float16, and folds weights into the ops that can take them.

The rules add to the IR: a `mean` reduction, `silu`, and a last operand that is the bias of a
matmul or convolution, or the weight of an RMS norm.
"""

from collections.abc import Callable, Container

import numpy as np

from npu_codegen.analysis.constants import compact, find_constants, is_constant, scalar_of, value_of
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Graph, Node, rewrite, users_of
from npu_codegen.ir.half import SMALLEST_NORMAL
from npu_codegen.ir.integer_weights import weight_read_by
from npu_codegen.passes.folding import fold_scales
from npu_codegen.passes.legalize.gelu import factors_of, find_gelu, number_and_operand
from npu_codegen.passes.legalize.sums import find_mean
from npu_codegen.targets.hexagon.masks import ABOVE_HIDDEN, MASKED, exceeds
from npu_codegen.targets.hexagon.refusals import finds_masked_rows


def find_patterns(graph: Graph) -> Graph:
    def find(node: Node) -> Node:
        if node.dtype not in FLOATS or is_constant(node):
            return node
        return next(filter(None, (rule(node) for rule in RULES)), node)

    graph = rewrite(graph, find)
    return _fold_weights(fold_scales(graph, find_constants(graph)))


def find_division_by_rms(node: Node) -> Node | None:
    """x / sqrt(mean(x * x) + eps), which also ends a layer norm that is spelled out."""
    if node.op != "div" or (root := ops.unexpanded(node.inputs[1])).op != "sqrt":
        return None
    x, (eps, mean) = node.inputs[0], number_and_operand(root.inputs[0], "add")
    if eps is not None and _is_reduction(mean, "mean") and _squared(mean.inputs[0]) is x:
        return composites.rms_norm(x, mean.attrs["axes"], eps)
    return None


def find_length(node: Node) -> Node | None:
    """sqrt(sum(x * x)), scaled so that the squares can't overflow."""
    if node.op != "sqrt":
        return None
    total = node.inputs[0]
    if x := _squared(total):  # along an axis of one element
        return _with(ops.pointwise("abs", x), length_along=())
    if not _is_reduction(total, "sum") or (x := _squared(total.inputs[0])) is None:
        return None
    return length_of(x, total.attrs["axes"])


def length_of(x: Node, axes: tuple[int, ...]) -> Node:
    largest = ops.reduce(ops.pointwise("abs", x), "maximum", axes)
    scale = ops.pointwise("maximum", largest, SMALLEST_NORMAL)
    unit = _with(x / scale, bounds=(-1, 1))
    root = ops.pointwise("sqrt", ops.reduce(unit * unit, "sum", axes))
    return _with(root * scale, length_along=axes)


def find_normalize(node: Node) -> Node | None:
    """x / max(length, eps): an eps that float16 rounds to zero would give 0 / 0."""
    if node.op != "div":
        return None
    eps, length = number_and_operand(ops.unexpanded(node.inputs[1]), "maximum")
    if eps is not None and eps < SMALLEST_NORMAL and "length_along" in length.attrs:
        return normalized(node.inputs[0], length)
    return None


def normalized(x: Node, length: Node) -> Node:
    unit = x / ops.pointwise("maximum", length, SMALLEST_NORMAL)
    return _with(unit, unit_along=length.attrs["length_along"])


def is_normalized(node: Node) -> bool:
    """Whether `node` is `normalized(x, length_of(x))`, and not x over another tensor's length."""
    if not node.attrs.get("unit_along"):
        return False
    source = node.inputs[1]
    while source.op != "div":  # down to x / scale
        source = source.inputs[0]
    x = source.inputs[0]
    return node.inputs[0] in (x, *(x.inputs if x.op == "abs" else ()))


def find_safe_softmax(node: Node) -> Node | None:
    """A softmax that gives zeros for a row of -inf."""
    if node.op != "where" or not finds_masked_rows(test := ops.unexpanded(node.inputs[0])):
        return None
    softmax = node.inputs[2].inputs[0] if node.inputs[2].op == "cast" else node.inputs[2]
    if softmax.op != "softmax":
        return None
    shown = exceeds(test.inputs[0], ABOVE_HIDDEN)
    weights = composites.softmax(ops.where(shown, softmax.inputs[0], 0), *softmax.attrs["axes"])
    return ops.where(shown, ops.cast(weights, node.dtype), node.inputs[1])


def find_silu(node: Node) -> Node | None:
    """x * sigmoid(x), for which the NPU's own coarse sigmoid is good enough."""
    if node.op == "mul":
        for x, gate in (node.inputs, node.inputs[::-1]):
            if gate.op == "sigmoid" and gate.inputs[0] is x:
                return Node("silu", (x,), x.type)
    return None


def find_softplus(node: Node) -> Node | None:
    """log1p(exp(x)), whose exponential overflows from 11.1."""
    if node.op != "log1p" or node.inputs[0].op != "exp":
        return None
    (x,) = node.inputs[0].inputs
    small = ops.pointwise("exp", ops.pointwise("neg", ops.pointwise("abs", x)))
    return ops.pointwise("maximum", x, 0) + ops.pointwise("log1p", small)


def find_elu(node: Node) -> Node | None:
    """where(x < 0, expm1(x * a) * b, ...), whose exponential overflows where it isn't chosen."""
    if node.op != "where" or (test := node.inputs[0]).op not in ("lt", "le"):
        return None
    x, (outer, curves) = test.inputs[0], factors_of(node.inputs[1])
    if [curve.op for curve in curves] != ["expm1"] or scalar_of(test.inputs[1]) != 0:
        return None
    inner, factors = factors_of(curves[0].inputs[0])
    if factors != [x]:
        return None
    below = ops.pointwise("expm1", ops.pointwise("minimum", x, 0) * inner) * outer
    return ops.where(test, below, node.inputs[2])


RULES: list[Callable[[Node], Node | None]] = [
    find_mean,
    find_division_by_rms,
    find_length,
    find_normalize,
    find_safe_softmax,
    find_silu,
    find_softplus,
    find_elu,
    find_gelu,
]


def _fold_weights(graph: Graph) -> Graph:
    users, results = users_of(graph), set(graph.results)
    originals = (node for node in graph.nodes if node.op != "input")
    read_once: set[Node] = set()

    def fold(node: Node) -> Node:
        original, node = next(originals), _fold(node, read_once) or node
        if len(users[original]) == 1 and original not in results:
            read_once.add(node)
        return node

    return rewrite(graph, fold)


def _fold(node: Node, read_once: Container[Node]) -> Node | None:
    """A constant vector becomes the bias of a layer, or the weight of an RMS norm."""
    if node.op == "sub" and node.dtype in FLOATS and is_constant(node.inputs[1]):
        node = node.inputs[0] + ops.pointwise("neg", node.inputs[1])
    if node.op not in ("add", "mul"):
        return None
    for y, other in (node.inputs, node.inputs[::-1]):
        if y.op not in ("convolution", "matmul", "rms_norm") or y not in read_once:
            continue
        vector = _vector_along(other, 1 if y.op == "convolution" else y.rank - 1)
        # A huge addend may be a mask, which must stay where `masks` can see it.
        if vector is None or (node.op == "add" and not np.abs(value_of(vector)).max() < -MASKED):
            continue
        inputs: tuple[Node, ...]
        match y.op, node.op, y.inputs:
            case ("convolution", "add", (x, weight, *bias)):
                inputs = (x, weight, bias[0] + vector if bias else vector)
            case ("matmul", "add", (x, weight)) if y.rank == 2 and is_constant(weight):
                if weight_read_by(y):  # the NPU's op for it takes no bias
                    continue
                inputs = (x, weight, vector)
            case ("rms_norm", "mul", (x,)) if y.attrs["axes"] == (y.rank - 1,):
                inputs = (x, vector)
            case _:
                continue
        return Node(y.op, inputs, y.type, y.attrs, y.origin)
    return None


def _vector_along(node: Node, axis: int) -> Node | None:
    """`node` as a vector, if it is a constant that varies along `axis` alone."""
    if not is_constant(node):
        return None
    values = compact(value_of(node))
    if values.size != values.shape[axis]:
        return None
    for other in set(range(node.rank)) - {axis}:
        node = ops.slice_axis(node, other, 0, 1)
    return ops.reshape(node, (node.numel,))


def _with(node: Node, **attrs: object) -> Node:
    return Node(node.op, node.inputs, node.type, node.attrs | attrs)


def _squared(node: Node) -> Node | None:
    return node.inputs[0] if node.op == "mul" and node.inputs[0] is node.inputs[1] else None


def _is_reduction(node: Node, kind: str) -> bool:
    return node.op == "reduce" and node.attrs["kind"] == kind
