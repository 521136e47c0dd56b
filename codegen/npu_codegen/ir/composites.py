"""Operations that stay whole: NPUs have hardware for them, or splitting them loses accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npu_codegen.errors import ShapeError
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType, arithmetic_type
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.sizes import Shape, Size, product

ROW_OPS = frozenset({"softmax", "log_softmax", "layer_norm", "rms_norm"})

# The type of a node that is read through `result` nodes alone.
SEVERAL = TensorType(DType.bool, ())


@dataclass(frozen=True)
class Window:
    """A value per spatial axis. `padding` leads; the result's shape implies the trailing one."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape


@dataclass(frozen=True)
class Argument:
    """A library call's argument.

    A `tensor` holds the position of an input, `some` and `list` hold arguments, and `none` holds
    nothing. An `int`, `float`, `bool`, `string` or `dtype` holds itself.
    """

    kind: str
    value: Any = None


def matmul(a: Node, b: Node) -> Node:
    """[batch, m, k] times [batch, k, n], or both without a batch. Halves give float32."""
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"can't multiply {a.type} by {b.type}")
    return Node("matmul", (a, b), TensorType(arithmetic_type(a.dtype), a.shape[:-1] + b.shape[-1:]))


def convolution(x: Node, weight: Node, window: Window, groups: int, output: Shape) -> Node:
    """[batch, channels, ...] with [filters, channels / groups, ...]. `output` is spatial."""
    type = TensorType(x.dtype, (x.shape[0], weight.shape[0], *output))
    return Node("convolution", (x, weight), type, {"window": window, "groups": groups})


def window_product(rows: Node, windows: Node, positions: int) -> Node:
    """[batch, groups * rows, depth] times [batch, groups, ...], as for a convolution's gradient.

    The next `positions` axes of `windows` make up the depth, and the rest the result's columns.
    They are not merged first, since windows overlap and a copy would be many times their size.
    """
    depth, columns = windows.shape[2 : 2 + positions], windows.shape[2 + positions :]
    if (rows.shape[0], rows.shape[2]) != (windows.shape[0], product(depth)):
        raise ShapeError(f"can't multiply {rows.type} by {windows.type}")
    type = TensorType(rows.dtype, (*rows.shape[:2], product(columns)))
    return Node("window_product", (rows, windows), type, {"positions": positions})


def pool(x: Node, kind: str, window: Window, output: Shape) -> Node:
    """The `maximum` or `sum` of each window of [batch, channels, ...], ignoring padding."""
    type = TensorType(x.dtype, x.shape[:2] + output)
    return Node("pool", (x,), type, {"kind": kind, "window": window})


def attention(
    query: Node, key: Node, value: Node, mask: Node | None, scale: float, causal: bool
) -> tuple[Node, Node]:
    """The output and each row's log-sum-exp, for operands [batch, heads, length, depth].

    `mask` is added to the scores. Keys may have fewer heads. A fully masked row gives zeros.
    """
    rows = query.shape[:3]
    masks = () if mask is None else (ops.expand(mask, (*rows, key.shape[2])),)
    attrs = {"scale": scale, "causal": causal}
    node = Node("attention", (query, key, value, *masks), SEVERAL, attrs)
    return (
        ops.result(node, 0, TensorType(query.dtype, (*rows, value.shape[3]))),
        ops.result(node, 1, TensorType(query.dtype, rows)),
    )


def attention_backward(
    grad: Node,
    mean: Node,
    logsumexp: Node,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    scale: float,
    causal: bool,
) -> list[Node]:
    """The gradients of query, key and value. `mean` is the dot product of each row of the output
    with its `grad`. It and `logsumexp` have a last axis of size 1."""
    forward = attention(query, key, value, mask, scale, causal)[0].inputs[0]
    operands = (grad, mean, logsumexp, *forward.inputs)
    node = Node("attention_backward", operands, SEVERAL, forward.attrs)
    return [ops.result(node, index, x.type) for index, x in enumerate((query, key, value))]


def softmax(x: Node, axis: int, log: bool = False) -> Node:
    return Node("log_softmax" if log else "softmax", (x,), x.type, {"axes": (axis,)})


def layer_norm(x: Node, weight: Node, bias: Node, eps: float) -> Node:
    """Normalise over the trailing axes that `weight` has."""
    axes = tuple(range(x.rank - weight.rank, x.rank))
    return Node("layer_norm", (x, weight, bias), x.type, {"axes": axes, "eps": eps})


def rms_norm(x: Node, axes: Sequence[int], eps: float) -> Node:
    return Node("rms_norm", (x,), x.type, {"axes": tuple(axes), "eps": eps})


def top_k(x: Node, count: Size, largest: bool) -> Node:
    """The indices of each row's `count` largest or smallest elements, from the most extreme on.
    Equal elements may come in any order. `host` has `sorted_order` instead."""
    return Node("top_k", (x,), TensorType(DType.i64, (*x.shape[:-1], count)), {"largest": largest})


def sorted_order(x: Node, count: Size, descending: bool) -> Node:
    """The first `count` indices of each row's stable sort, in which NaN is the largest."""
    type = TensorType(DType.i64, (*x.shape[:-1], count))
    return Node("sorted_order", (x,), type, {"descending": descending})


def running_sum(x: Node) -> Node:
    """Along each row, from its first element on."""
    return Node("running_sum", (x,), x.type)


def library_call(
    name: str,
    overload: str,
    arguments: Sequence[Argument],
    inputs: Sequence[Node],
    orders: Sequence[tuple[int, ...] | None],
    results: Sequence[TensorType | None],
    random: bool,
) -> list[Node | None]:
    """A call of one of ATen's own kernels. `random` calls keep their order and are never merged.

    Each input is dense in its entry of `orders`, outermost axis first, or else has any strides.
    """
    attrs = {
        "name": name,
        "overload": overload,
        "arguments": tuple(arguments),
        "orders": tuple(orders),
        "results": len(results),
        "random": random,
    }
    node = Node("library", tuple(inputs), SEVERAL, attrs)
    return [ops.result(node, index, type) if type else None for index, type in enumerate(results)]


def custom_call(
    function: ops.Function, inputs: Sequence[Node], results: Sequence[TensorType], random: bool
) -> list[Node]:
    """A call of a user's kernel, on contiguous tensors."""
    orders = tuple(tuple(range(source.rank)) for source in inputs)
    node = Node(
        "custom",
        tuple(inputs),
        SEVERAL,
        {"function": function, "orders": orders, "results": tuple(results), "random": random},
    )
    return [ops.result(node, index, type) for index, type in enumerate(results)]
