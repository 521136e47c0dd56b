"""Matmul, convolution, pooling, attention, top_k, gather and scatter as `aclnn` calls."""

import math
from collections.abc import Sequence
from typing import Any

from npu_codegen.ir import ops
from npu_codegen.ir.composites import SEVERAL
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.passes.legalize.attention import split_attention
from npu_codegen.passes.legalize.indices import merge_indices
from npu_codegen.targets.ascend import schemas  # noqa: F401 (it registers the op `aclnn`)
from npu_codegen.targets.ascend.signatures import KEEP_DTYPE, SIGNATURES

# What aclnnFlashAttentionScore takes.
MAX_HEADS, MAX_DEPTH = 256, 512
ALL_TOKENS = 2**31 - 1


def call(name: str, inputs: Sequence[Node], *results: TensorType, **settings: Any) -> Node:
    """The last result. Inputs and results go, in order, to the tensors that `settings` leaves."""
    attrs = {"name": name, "settings": settings, "types": results}
    if dense := SIGNATURES[name].dense:
        orders = (tuple(range(x.rank)) if at < dense else None for at, x in enumerate(inputs))
        attrs["orders"] = tuple(orders)
    node = Node("aclnn", tuple(inputs), SEVERAL, attrs)
    return ops.result(node, len(results) - 1, results[-1])


def narrowed(x: Node, dtype: DType) -> Node:
    """`x` as a half, with no cast if the Graph has only widened it from that."""
    return x.inputs[0] if x.op == "cast" and x.inputs[0].dtype is dtype else ops.cast(x, dtype)


def split_unfit_attention(node: Node) -> Node:
    """The library's own takes only a boolean mask, and gives no zeros for a row that it hides."""
    if node.op != "result" or (attention := node.inputs[0]).op != "attention":
        return node
    query, _, value, *masks = attention.inputs
    _, heads, _, depth = query.shape
    fits = heads <= MAX_HEADS and depth <= MAX_DEPTH and depth == value.shape[3]
    if fits and not masks and math.isfinite(attention.attrs["scale"]):
        return node
    return split_attention(attention)


def as_calls(node: Node, cube: int) -> Node:
    """`cube` is the `cubeMathType` for products of float32."""
    match node.op:
        case "matmul":
            dtype = node.inputs[0].dtype
            type, cube = TensorType(dtype, node.shape), cube if dtype is DType.f32 else KEEP_DTYPE
            return ops.cast(call("aclnnMatmul", node.inputs, type, cubeMathType=cube), node.dtype)
        case "convolution":
            return _convolution(node, cube)
        case "pool":
            return _pool(node)
        case "result" if node.inputs[0].op == "attention":
            return _attention(node.inputs[0], node.type)
        case "top_k":
            values = TensorType(node.inputs[0].dtype, node.shape)
            settings = {"k": node.shape[-1], "dim": node.rank - 1, "sorted": True} | node.attrs
            return call("aclnnTopk", node.inputs, values, node.type, **settings)
        case "gather" | "scatter":
            return _indexed(node)
        case "slice" if node.attrs["step"] < 0:  # a tensor can't have a negative stride
            axis = node.attrs["axis"]
            index = ops.iota(node.shape[axis]) * node.attrs["step"] + node.attrs["start"]
            return _indexed(ops.gather(node.inputs[0], [index], axis))
    return node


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


def _attention(node: Node, type: TensorType) -> Node:
    query, key, value = node.inputs
    batch, heads, length, _ = query.shape
    grid = (length, key.shape[2])
    hidden = ops.positions(grid, 1) > ops.positions(grid, 0) if node.attrs["causal"] else None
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


def _indexed(node: Node) -> Node:
    table, index = merge_indices(node)
    shape = ops.resized(table.shape, 1, index.numel)
    if node.op == "gather":
        result = call("aclnnIndexSelect", [table, index], TensorType(node.dtype, shape), dim=1)
    else:
        written = ops.reshape(node.inputs[1], shape)
        result = call("aclnnIndexCopy", [table, index, written], table.type, dim=1)
    return ops.reshape(result, node.shape)
