"""What this target's passes add to the IR."""

from typing import Any

from npu_codegen.ir import schemas
from npu_codegen.ir.composites import Window
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.schemas import Axes, require, require_floats, require_like, schema

schemas.MARKS |= {
    "of_mask": {"gt"},  # it tells the kinds of clamped values apart
    "clamped": {"where", "cast"},  # it is a mask that has been clamped to fit float16
    "absorbed_rows": {"softmax"},  # a row that is masked whole gives equal weights
    "shortcut": {"softmax", "gelu", "gelu_tanh"},  # it is the NPU's own op of this name
    "bounds": {"div"},  # the lowest and highest values
    "length_along": {"mul", "abs"},  # it is the length of the vectors along these axes
    "unit_along": {"div"},  # the vectors along these axes are no longer than 1
}


@schema("silu")
def _silu(node: Node, x: Node) -> TensorType:
    require_floats(x)
    return x.type


@schema("affine")
def _affine(node: Node, x: Node, *, scale: float, shift: float) -> TensorType:
    require_floats(x)
    return x.type


@schema("clamp")
def _clamp(node: Node, x: Node, *, low: float, high: float) -> TensorType:
    require_floats(x)
    return x.type


@schema("not")
def _not(node: Node, x: Node) -> TensorType:
    require_like(x, DType.bool, node.shape)
    return x.type


@schema("matmul")
def _biased_matmul(node: Node, a: Node, b: Node, bias: Node) -> TensorType:
    require_like(bias, node.dtype, node.shape[1:])
    return schemas.matmul(node, a, b)


@schema("convolution")
def _biased_convolution(
    node: Node, x: Node, weight: Node, bias: Node, *, window: Window, groups: int
) -> TensorType:
    require_like(bias, node.dtype, node.shape[1:2])
    return schemas.convolution(node, x, weight, window=window, groups=groups)


@schema("rms_norm")
def _weighted_rms_norm(node: Node, x: Node, weight: Node, *, axes: Axes, eps: float) -> TensorType:
    require_like(weight, x.dtype, x.shape[-1:])
    return schemas.rms_norm(node, x, axes=axes, eps=eps)


@schema("to_integers")
def _to_integers(node: Node, x: Node, *, grid: Any) -> TensorType:
    require(x.dtype in FLOATS, "it rounds only floats")
    return TensorType(DType.i32, x.shape)


@schema("to_floats")
def _to_floats(node: Node, integers: Node) -> TensorType:
    require(integers.op in ("to_integers", "integer_layer"), "its operand has no grid")
    return TensorType(DType.f32, integers.shape)


@schema("integer_layer")
def _integer_layer(
    node: Node, x: Node, *, layer: Any, window: Window | None = None, groups: int = 1
) -> TensorType:
    outputs, inputs, *_ = layer.weight.shape
    require_like(x, DType.i32, (node.shape[0], inputs * groups, *x.shape[2:]))
    return TensorType(DType.i32, (x.shape[0], outputs, *node.shape[2:]))
