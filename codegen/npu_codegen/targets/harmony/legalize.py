"""From a Graph to one of NNRt's ops, with the checks that keep its answers right."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from npu_codegen.analysis.constants import compact, find_constants, is_constant, scalar_of, value_of
from npu_codegen.ir import composites, ops, schemas
from npu_codegen.ir.composites import Window
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, Output, reading, rewrite
from npu_codegen.ir.ops import pointwise, reduce, reshape
from npu_codegen.passes.folding import fold_scales
from npu_codegen.passes.legalize import indices, sums
from npu_codegen.passes.legalize.attention import split_attention
from npu_codegen.passes.legalize.formulas import spell_out
from npu_codegen.passes.legalize.gelu import find_gelu
from npu_codegen.passes.legalize.integers import integer_limits, trust_input_indices
from npu_codegen.passes.quantized import expand_quantization, is_requantized
from npu_codegen.targets.harmony.target import OPS
from npu_codegen.targets.harmony.watch import BAD_INDEX, DECLINED, Check, watch

schemas.MARKS["integers"] = {"matmul", "convolution"}  # see `_integer_layer`


def prepare(graph: Graph) -> Graph:
    graph = fold_scales(graph, find_constants(graph))
    return rewrite(expand_quantization(rewrite(graph, _round_in_layer)), _legal)


def legalize(graph: Graph, watched: bool) -> tuple[Graph, list[dict[str, Any]]]:
    """Each check is of one tensor's least and greatest values. Those tensors are the inputs, and
    then some whose pairs make up a last output."""
    graph, count = prepare(graph), len(graph.outputs)
    limits = {graph.inputs.index(x): limit for x, limit in integer_limits(graph).items()}
    graph, sizes = trust_input_indices(graph)
    graph, bad = indices.clamp_indices(graph, DType.f32), "an index is out of range"
    inputs, flags = graph.inputs, [output.value for output in graph.outputs[count:]]
    checks = [Check(inputs[at], 0, size - 1, bad, BAD_INDEX) for at, size in sizes.items()]
    large = "an integer could overflow int32"
    checks += [Check(inputs[at], -most, most, large, DECLINED) for at, most in limits.items()]
    checks += (watch(graph) if watched else []) + [Check(x, 0, 0, bad, BAD_INDEX) for x in flags]
    measured = {x: at for at, x in enumerate(dict.fromkeys([*inputs, *(c.node for c in checks)]))}
    ends = [
        reshape(reduce(ops.cast(x, DType.f32), kind, range(x.rank)), (1,))
        for x in list(measured)[len(inputs) :]
        for kind in ("minimum", "maximum")
    ]
    last = [Output(ops.concat(ends, 0), (1,))] if ends else []
    graph = replace(graph, outputs=graph.outputs[:count] + last)
    graph = rewrite(graph, lambda node: _formula(node, watched))
    rows = [
        vars(c) | {"node": measured[c.node], "origins": [c.node.origin] if c.node.origin else []}
        for c in checks
    ]
    return rewrite(rewrite(graph, lambda node: spell_out(node, OPS)), _without_faults), rows


def _round_in_layer(node: Node) -> Node:
    """A rounding to bytes moves up into the layer that it follows. It stays for the next one."""
    if (steps := _byte_steps(node)) and (y := _integer_layer(node.inputs[0].inputs[0], steps)):
        return reading(node, reading(node.inputs[0], y))
    return node


def _integer_layer(y: Node, last: tuple[float, int]) -> Node | None:
    """Its mark has the steps of its input, of its output and of each filter, and then its bias."""
    is_relu = y.op == "maximum" and scalar_of(y.inputs[1]) == 0
    if is_relu or y.op in ("reshape", "permute") or y.attrs.get("kind") == "maximum":
        return (inner := _integer_layer(y.inputs[0], last)) and reading(y, inner)
    bias = np.zeros((1, 1))
    if y.op == "add" and is_constant(y.inputs[1]):
        y, bias = y.inputs[0], compact(value_of(y.inputs[1]))
    if y.op not in ("matmul", "convolution") or not (first := _byte_steps(y.inputs[0])):
        return None
    weight = y.inputs[1].inputs[0] if y.inputs[1].op == "permute" else y.inputs[1]
    if weight.op != "dequantize" or not all(map(is_constant, weight.inputs)):
        return None
    integers, scales, *zeros = map(value_of, weight.inputs)
    is_plain = integers.dtype == np.int8 and not np.any(zeros) and bias.size == bias.shape[1]
    if not is_plain or scales.shape != (y.shape[1], *[1] * (y.rank - 1)):
        return None
    if y.op == "matmul" and weight is y.inputs[1]:  # its scales are not those of its outputs
        return None
    attrs = y.attrs | {"integers": (first, last, scales.ravel(), bias.ravel())}
    layer = Node(y.op, (y.inputs[0].inputs[0].inputs[0], y.inputs[1]), y.type, attrs, y.origin)
    return layer if np.abs(bias.ravel() / scales.ravel()).max() < first[0] * 2**30 else None


def _byte_steps(node: Node) -> tuple[float, int] | None:
    """The scale, and the zero as an int8, if `node` is a tensor that was rounded to 256 steps."""
    if not is_requantized(node) or node.attrs["high"] - node.attrs["low"] != 255:
        return None
    scale, zero, *_ = *map(scalar_of, node.inputs[1:]), 0
    return (scale, int(zero) - node.attrs["low"] - 128) if scale and zero is not None else None


def _legal(node: Node) -> Node:
    match node.op, node.inputs:
        case "result", (attention,):
            return split_attention(attention)
        case "where", (test, zero, y) if "of_rows" in ops.unexpanded(test).attrs:
            if y.op == "softmax":  # which a row of -inf would stop
                return ops.where(test, zero, reading(y, ops.where(test, zero, y.inputs[0])))
        case "check_index", _:
            return indices.check_constant_index(node) or node
        case "scatter", _:
            return indices.scatter_as_gather(node)
        case "gather", (x, index):
            flat = reshape(index, (index.numel,))
            return reshape(ops.gather(x, [flat], node.attrs["axis"]), node.shape)
        case "gather", _:
            table, index = indices.merge_indices(node)
            return reshape(ops.gather(table, [index], 1), node.shape)
        case "matmul", (x, w) if w.rank == 3 and is_constant(w) and not value_of(w).strides[0]:
            rows = reshape(x, (x.numel // x.shape[2], x.shape[2]))  # so the weight is stored once
            matrix = reshape(ops.slice_axis(w, 0, 0, 1), w.shape[1:])
            return reshape(composites.matmul(rows, matrix), node.shape)
        case "pool", (x,) if node.attrs["kind"] == "sum":  # NNRt's own leaves out the padding
            window = node.attrs["window"]
            ones = ops.full((x.shape[1], 1, *window.kernel), 1, x.dtype)
            return composites.convolution(x, ones, window, x.shape[1], node.shape[2:])
        case "convolution", operands if node.rank == 3:
            x, weight, y = (reshape(n, (*n.shape[:2], 1, n.shape[2])) for n in (*operands, node))
            line = vars(node.attrs["window"]).items()
            attrs = {"window": Window(**{k: (int(k != "padding"), *sizes) for k, sizes in line})}
            return reshape(Node(node.op, (x, weight), y.type, node.attrs | attrs), node.shape)
    return sums.find_mean(node) or find_gelu(node) or node


def _formula(node: Node, watched: bool) -> Node:
    """These come after the watch, since nothing in them can overflow."""
    match node.op, node.inputs:
        case "rms_norm", (x,):
            return sums.rms_norm(x, **node.attrs)
        case "layer_norm", (x, weight, bias):  # the runtime's own loses digits to a large mean
            x = x - reduce(x, "mean", node.attrs["axes"])
            own = Node(node.op, (x, weight, bias), node.type, node.attrs)
            return sums.rms_norm(x, **node.attrs) * weight + bias if watched else own
        case "log_softmax", (x,):
            return sums.log_softmax(x, node.attrs["axes"])
        case "eq", (x, lowest) if x.op == "reduce" and scalar_of(lowest) == -math.inf:
            if x.attrs["kind"] == "maximum":  # the runtime's is finite even for a row of -inf
                return reduce(pointwise("eq", x.inputs[0], -math.inf), "minimum", x.attrs["axes"])
    return node


def _without_faults(node: Node) -> Node:
    """The CPU runtime gets these wrong, some only for values that a trial may not meet."""
    match node.op, node.inputs:
        case "reduce", (x,) if node.attrs["kind"] == "maximum" and x.dtype in FLOATS:
            return reduce(x * -1, "minimum", node.attrs["axes"]) * -1  # its own is never negative
        case "tanh" | "gelu_tanh", (x,):  # its polynomial overflows
            y = reading(node, pointwise("minimum", pointwise("maximum", x, -10), 10))
            return y if node.op == "tanh" else ops.where(x <= 10, y, x)
        case "cos", (x,):  # it has three digits. A quarter turn added to a large angle is lost
            half = pointwise("sin", x * 0.5)
            return 1 - half * half * 2
        case "matmul", (x, w) if x.shape[-2] == 1 and x.shape[-1] > 1500 and not is_constant(w):
            twice = composites.matmul(ops.concat([x, x], x.rank - 2), w)
            return ops.slice_axis(twice, x.rank - 2, 0, 1)
    return node
