"""Matmul, convolution, pooling, attention, gather and scatter as calls of the `aclnn` library."""

import math
from collections.abc import Sequence
from typing import Any

from npu_codegen.ir import composites, ops
from npu_codegen.ir.composites import SEVERAL
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.sizes import Shape, product
from npu_codegen.targets.ascend.signatures import KEEP_DTYPE

# What aclnnFlashAttentionScore takes.
MAX_HEADS, MAX_DEPTH = 256, 512
ALL_TOKENS = 2**31 - 1


def call(name: str, inputs: Sequence[Node], *results: TensorType, **settings: Any) -> Node:
    """The last result. Inputs and results go, in order, to the tensors that `settings` leaves."""
    node = Node(
        "library", tuple(inputs), SEVERAL, {"name": name, "settings": settings, "types": results}
    )
    return ops.result(node, len(results) - 1, results[-1])


def as_calls(node: Node, cube: int) -> Node:
    """`cube` is the `cubeMathType` for products of float32."""
    match node.op:
        case "matmul":
            a, b = node.inputs
            return ops.cast(_matmul(a, b, cube), node.dtype)
        case "convolution":
            return _convolution(node, cube)
        case "pool":
            return _pool(node)
        case "result" if node.inputs[0].op == "attention":
            return _attention(node.inputs[0], node.type, cube)
        case "gather" | "scatter":
            return _indexed(node)
        case "slice" if node.attrs["step"] < 0:  # a tensor can't have a negative stride
            axis = node.attrs["axis"]
            index = ops.iota(node.shape[axis]) * node.attrs["step"] + node.attrs["start"]
            return _indexed(ops.gather(node.inputs[0], [index], axis))
    return node


def _matmul(a: Node, b: Node, cube: int) -> Node:
    type = TensorType(a.dtype, a.shape[:-1] + b.shape[-1:])
    cube = cube if a.dtype is DType.f32 else KEEP_DTYPE
    return call("aclnnMatmul", [a, b], type, cubeMathType=cube)


def _convolution(node: Node, cube: int) -> Node:
    window = node.attrs["window"]
    return call(
        "aclnnConvolution",
        node.inputs,
        node.type,
        bias=None,
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
        transposed=False,
        outputPadding=(0,) * len(window.kernel),
        groups=node.attrs["groups"],
        cubeMathType=cube,
    )


def _pool(node: Node) -> Node:
    window = node.attrs["window"]
    axes = zip(node.inputs[0].shape[2:], window.kernel, window.stride, window.padding, strict=True)
    rounded_down = tuple((size + 2 * pad - span) // step + 1 for size, span, step, pad in axes)
    shared = {"strides": window.stride, "ceilMode": node.shape[2:] != rounded_down}
    if node.attrs["kind"] == "maximum":
        settings = {"kernelShape": window.kernel, "pads": window.padding * 2, "dilations": (1, 1)}
        return call("aclnnMaxPool", node.inputs, node.type, autoPad=0, **settings, **shared)
    return call(
        "aclnnAvgPool2d",
        node.inputs,
        node.type,
        kernelSize=window.kernel,
        paddings=window.padding,
        countIncludePad=True,
        divisorOverride=1,
        cubeMathType=KEEP_DTYPE,
        **shared,
    )


def _attention(node: Node, type: TensorType, cube: int) -> Node:
    query, key, value, *masks = node.inputs
    batch, heads, length, depth = query.shape
    grid = (length, key.shape[2])
    hidden = ops.positions(grid, 1) > ops.positions(grid, 0) if node.attrs["causal"] else None
    # The library's own takes only a boolean mask, and gives no zeros for a row that is all hidden.
    fits = heads <= MAX_HEADS and depth <= MAX_DEPTH and depth == value.shape[3]
    if masks or not fits or not math.isfinite(node.attrs["scale"]):
        return ops.reshape(_attention_by_products(node, hidden, cube), type.shape)
    statistic = TensorType(DType.f32, (batch, heads, length, 8))
    unused = ["realShift", "dropMask", "paddingMask", "prefix", "softmaxOut"]
    return call(
        "aclnnFlashAttentionScore",
        [query, key, value, *([hidden] if hidden else [])],
        *(statistic, statistic, type),
        **dict.fromkeys(unused + ([] if hidden else ["attenMask"])),
        scaleValue=node.attrs["scale"],
        keepProb=1.0,
        preTokens=ALL_TOKENS,
        nextTokens=ALL_TOKENS,
        headNum=heads,
        inputLayout="BNSD",
        innerPrecise=0,
        sparseMode=0,
    )


def _attention_by_products(node: Node, hidden: Node | None, cube: int) -> Node:
    query, key, value, *masks = node.inputs
    batch, heads, length, depth = query.shape
    groups, keys = key.shape[1:3]
    mask = ops.unexpanded(masks[0]) if masks else ops.full((1, 1, 1, 1), 0, query.dtype)
    mask = ops.where(hidden, -math.inf, mask) if hidden else mask
    empty = ops.pointwise("eq", ops.reduce(mask, "maximum", [3]), -math.inf)

    # The heads that share a key become rows of one product, so keys are never repeated.
    rows = (batch, groups, heads // groups * length)
    scores = _matmul(ops.reshape(query, (*rows, depth)), ops.permute(key, (0, 1, 3, 2)), cube)
    scores = ops.reshape(scores, (batch, heads, length, keys)) * node.attrs["scale"]
    weights = composites.softmax(scores + ops.where(empty, 0, mask), 3)
    return _matmul(ops.reshape(ops.where(empty, 0, weights), (*rows, keys)), value, cube)


def _indexed(node: Node) -> Node:
    """Several indices become one, into their axes merged."""
    x, axis = node.inputs[0], node.attrs["axis"]
    indices = node.inputs[1 if node.op == "gather" else 2 :]
    end = axis + len(indices)
    index = ops.flat_index(indices, x.shape[axis:end])

    def merged(size: Any) -> Shape:
        return (product(x.shape[:axis]), size, product(x.shape[end:]))

    table = ops.reshape(x, merged(product(x.shape[axis:end])))
    if node.op == "gather":
        type = TensorType(x.dtype, merged(index.numel))
        return ops.reshape(call("aclnnIndexSelect", [table, index], type, dim=1), node.shape)
    written = ops.reshape(node.inputs[1], merged(index.numel))
    return ops.reshape(call("aclnnIndexCopy", [table, index, written], table.type, dim=1), x.shape)
