"""A legal Graph as the tensors of a `.ms` file.

A permutation or a broadcast emits nothing until an op needs it, so images stay NHWC from one
convolution to the next. Integers are int32, and booleans are float32.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npu_codegen.analysis.constants import compact, find_constants, value_of
from npu_codegen.formats.mindspore_lite import NHWC, TYPES, Tensor, constant
from npu_codegen.ir.dtypes import INTEGERS
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.ir.loops import Affine, NotAffine
from npu_codegen.ir.ops import COMPARISONS, resized
from npu_codegen.ir.sizes import dense_strides, inverse, stride_order

Order = tuple[int, ...]  # the axis of a node that each axis of its tensor is
CHANNELS_LAST, FLOAT, BYTE = (0, 2, 3, 1), TYPES["float32"], TYPES["int8"]
POINTWISE = {
    **{op: f"{op.title()}Fusion" for op in ("add", "sub", "mul", "div", "pow", "exp")},
    **{op: op.title() for op in ("maximum", "minimum", "sqrt", "log", "erf", "sin")},
    **{"floor": "Floor", "round": "Round", "and": "Minimum", "or": "Maximum", "where": "Where"},
    **{"eq": "Equal", "ne": "NotEqual", "lt": "Less", "le": "LessEqual"},
}
ACTIVATIONS = {"sigmoid": 2, "tanh": 10, "gelu": 19, "gelu_tanh": 19}
REDUCTIONS = {"mean": 0, "maximum": 1, "minimum": 2, "sum": 4}


def render(graph: Graph, narrows: bool) -> tuple[list[Tensor], list[Tensor]]:
    """A tensor for each input and each result. If it `narrows`, weights are rounded to float16."""
    renderer = _Renderer(graph, narrows)
    results = [renderer.read(node) for node in graph.results]
    outputs = [_op("Reshape", [x, constant(x.shape or [1])], x.shape) for x in results]  # its own
    return [renderer.held[node][0] for node in graph.inputs], outputs


def _op(op: str, inputs: Sequence[Tensor], sizes: Any, dtype: str = "", **fields: Any) -> Tensor:
    return Tensor(dtype or inputs[0].dtype, tuple(sizes), op, inputs, fields)


def _reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    x = x.inputs[0] if x.op == "Reshape" else x
    return x if x.shape == tuple(shape) else _op("Reshape", [x, constant(shape or [1])], shape)


def _transpose(x: Tensor, moves: Order) -> Tensor:
    if moves in ((0, 2, 1), (0, 3, 1, 2)):  # these mark all that follows as NCHW, for good
        x, moves = _reshape(x, (x.shape[0], 1, math.prod(x.shape[1:-1]), x.shape[-1])), (0, 1, 3, 2)
    return _op("Transpose", [x, constant(moves)], [x.shape[at] for at in moves])


def _cast(x: Tensor, dtype: str) -> Tensor:
    x = x.inputs[0] if x.op == "Cast" and x.inputs[0].dtype == dtype == "bool" else x
    return x if x.dtype == dtype else _op("Cast", [x, constant([TYPES[dtype]])], x.shape, dtype)


def _with_zeros(x: Tensor, axis: int, sides: Sequence[int]) -> Tensor:
    first, last = (constant(np.zeros(resized(x.shape, axis, n)), x.dtype) for n in sides)
    shape = resized(x.shape, axis, x.shape[axis] + sum(sides))
    return _op("Concat", [part for part in (first, x, last) if all(part.shape)], shape, axis=axis)


def _type(node: Node) -> str:
    return "int32" if node.dtype in INTEGERS else "float32"


class _Renderer:
    def __init__(self, graph: Graph, narrows: bool) -> None:
        self.narrows, self.constants = narrows, find_constants(graph)
        self.held: dict[Node, tuple[Tensor, Order]] = {}  # of size 1 where it is to be broadcast
        self.transposed: dict[tuple[Tensor, Order], Tensor] = {}
        for node in (node for node in graph.nodes if node not in self.constants):
            self.held[node] = self.emit(node)

    def read(self, node: Node, order: Order | None = None, whole: bool = True) -> Tensor:
        order = order or tuple(range(node.rank))
        if node in self.constants:
            values = value_of(node).transpose(order)
            return constant(values if whole else compact(values), _type(node))
        x, own = self.held[node]
        moves = tuple(map(own.index, order))
        shape, long = [x.shape[at] for at in moves], [at for at in moves if x.shape[at] != 1]
        if long != sorted(long):
            x = self.transposed.setdefault((x, moves), _transpose(x, moves))
        x, full = _reshape(x, shape), [node.shape[axis] for axis in order]
        return _op("BroadcastTo", [x], full, shape=full) if whole and shape != full else x

    def weight(self, node: Node, order: Order) -> Tensor:
        x = self.read(node, order)
        if x.data is None or x.dtype != "float32":
            return x
        with np.errstate(over="ignore"):
            halves = x.data.astype(np.float16)
        return constant(halves, "float16") if self.narrows or (halves == x.data).all() else x

    def emit(self, node: Node) -> tuple[Tensor, Order]:
        attrs, plain, sources = node.attrs, tuple(range(node.rank)), node.inputs
        # An op follows the largest of its computed operands, and of those the latest.
        known = [x for x in sources[: 1 if node.op == "gather" else None] if x in self.held]
        lead = max(known, key=lambda x: (np.prod(self.held[x][0].shape), x.serial), default=None)
        order = self.held[lead][1] if lead else tuple(range((*sources, node)[0].rank))
        match node.op:
            case "input":
                return Tensor(_type(node), node.shape), plain
            case "expand" | "cast":
                return _cast(self.read(sources[0], order, whole=False), _type(node)), order
            case "permute":
                return self.read(sources[0], order, False), tuple(map(attrs["order"].index, order))
            case "reshape":
                with contextlib.suppress(NotAffine):  # as a view of the tensor, if PyTorch could
                    x, old = self.read(sources[0], order), sources[0].shape
                    strides = tuple(dense_strides(x.shape)[at] for at in inverse(order))
                    strides = Affine.of(old, strides).reshape(old, node.shape).strides
                    long = iter(stride_order(strides))  # an axis of 1 stays where it is
                    new = tuple(next(long) if strides[axis] else axis for axis in plain)
                    return _reshape(x, [node.shape[axis] for axis in new]), new
                return _reshape(self.read(sources[0]), node.shape), plain
            case "convolution" | "pool":
                return self.over_windows(node), CHANNELS_LAST
            case "matmul":
                swaps = sources[1] not in known or self.held[sources[1]][1][-1] != plain[-1]
                order = (*plain[:-2], plain[-1], plain[-2]) if swaps else plain
                inputs = [self.read(sources[0]), self.weight(sources[1], order)]
                y = _op("MatMulFusion", inputs, node.shape, transposes_second=swaps)
                return _in_integers(y, node, order), plain
            case "layer_norm":
                inputs, axis = list(map(self.read, sources)), attrs["axes"][0]
                fields = {"eps": attrs["eps"], "affine": True, "first_parameter": axis}
                return _op("LayerNormFusion", inputs, node.shape, axis=axis, **fields), plain
            case "softmax":
                order = tuple(sorted(order, key=attrs["axes"].__contains__))
                x = self.read(sources[0], order)
                rows = _reshape(x, (node.numel // x.shape[-1], x.shape[-1])) if node.rank > 4 else x
                y = _op("Softmax", [rows], rows.shape, axis=[len(rows.shape) - 1])
                return _reshape(y, x.shape), order
        return self.in_any_order(node, order), order

    def in_any_order(self, node: Node, order: Order) -> Tensor:
        attrs, sources, shape = node.attrs, node.inputs, [node.shape[axis] for axis in order]
        if node.op in POINTWISE or node.op in ACTIVATIONS:
            inputs = [self.read(x, order, whole=node.op in ("where", "pow")) for x in sources]
            shape = list(np.broadcast_shapes(*(x.shape for x in inputs)))
            if kind := ACTIVATIONS.get(node.op):
                return _op("Activation", inputs, shape, kind=kind, by_tanh=node.op == "gelu_tanh")
            inputs[0] = _cast(inputs[0], "bool") if node.op == "where" else inputs[0]
            dtype = "bool" if node.op in COMPARISONS else _type(node)
            return _cast(_op(POINTWISE[node.op], inputs, shape, dtype), _type(node))
        x = self.read(sources[0], order)
        if node.op == "reduce":
            axes = constant(sorted(map(order.index, attrs["axes"])))
            mode = REDUCTIONS[attrs["kind"]]
            return _op("ReduceFusion", [x, axes], shape, keeps_axes=True, mode=mode, coefficient=1)
        axis = order.index(attrs["axis"])
        if node.op == "concat":
            return _op("Concat", [self.read(part, order) for part in sources], shape, axis=axis)
        if node.op == "gather":
            inputs = [self.weight(sources[0], order), self.read(sources[1]), constant([axis])]
            return _op("Gather", inputs, shape, _type(node))
        if attrs["step"] != 1:
            index = attrs["start"] + attrs["step"] * np.arange(shape[axis])
            return _op("Gather", [x, constant(index), constant([axis])], shape)
        starts = constant([attrs["start"] * (at == axis) for at in range(node.rank)])
        return _op("SliceFusion", [x, starts, constant(shape)], shape, axis=sorted(order))

    def over_windows(self, node: Node) -> Tensor:
        x, window, pads = self.read(node.inputs[0], CHANNELS_LAST), node.attrs["window"], []
        shape = [node.shape[axis] for axis in CHANNELS_LAST]
        for at, before in enumerate(window.padding):
            span = (window.kernel[at] - 1) * window.dilation[at] + 1
            reach = (shape[1 + at] - 1) * window.stride[at] + span
            sides = [before, max(reach - before - x.shape[1 + at], 0)]
            # The runtime overruns its memory if it pads a dilated window, or all of a window.
            if node.op != "pool" and max(sides) >= (span if window.dilation[at] == 1 else 1):
                x, sides = _with_zeros(x, 1 + at, sides), [0, 0]
            pads += sides
        if node.op == "pool":
            fields = {"pool": window.kernel, "pool_stride": window.stride, "pool_pads": pads}
            return _op("MaxPoolFusion", [x], shape, layout=NHWC, **fields)
        fields = {name: vars(window)[name] for name in ("kernel", "stride", "dilation")}
        fields |= {"groups": node.attrs["groups"], "channels": x.shape[3], "filters": shape[3]}
        bias = constant(np.zeros(shape[3]), "float32")  # NNRt needs one
        inputs = [x, self.weight(node.inputs[1], CHANNELS_LAST), bias]
        y = _op("Conv2DFusion", inputs, shape, format=NHWC, pads=pads, **fields)
        return _in_integers(y, node, CHANNELS_LAST)


def _in_integers(layer: Tensor, node: Node, order: Order) -> Tensor:
    if "integers" not in node.attrs:
        return layer
    (first, last, scales, bias), x = node.attrs["integers"], layer.inputs[0]
    weight, steps = value_of(node.inputs[1]).transpose(order), first[0] * scales
    narrowed = _op("QuantDTypeCast", [x], x.shape, "int8", source=FLOAT, target=BYTE)
    inputs = [
        replace(narrowed, steps=[first]),
        constant(np.rint(weight.T / scales).T, "int8", [(scale, 0) for scale in scales]),
        constant(np.rint(bias / steps), "int32", [(scale, 0) for scale in steps]),
    ]
    y = replace(layer, dtype="int8", inputs=inputs, steps=[last])
    return _op("QuantDTypeCast", [y], y.shape, "float32", source=BYTE, target=FLOAT)
