"""Softmax and the norms as expressions over a nest whose inner axes are the row."""

from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.loops import Expr, apply, const, convert
from npu_codegen.ir.sizes import product


def reduction(kind: str, x: Expr) -> Expr:
    """Floats are summed in float64, so that a long sum doesn't drift."""
    wide = convert(x, DType.f64) if kind == "sum" and x.dtype in FLOATS else x
    return Expr("reduce", wide.dtype, (wide,), value=kind)


def row_expression(node: Node, x: Expr, *parameters: Expr) -> Expr:
    count = const(product(node.shape[axis] for axis in node.attrs["axes"]), DType.f64)

    def mean(value: Expr) -> Expr:
        return convert(apply("div", reduction("sum", value), count), x.dtype)

    def reciprocal(value: Expr) -> Expr:
        return apply("div", const(1.0, x.dtype), value)

    def over_rms(value: Expr) -> Expr:
        shifted = apply("add", mean(apply("mul", value, value)), const(node.attrs["eps"], x.dtype))
        return apply("mul", value, reciprocal(apply("sqrt", shifted)))

    if node.op == "rms_norm":
        return over_rms(x)
    if node.op == "layer_norm":
        # Two passes: the mean of squares less the squared mean cancels when data is far from 0.
        weight, bias = parameters
        return apply("add", apply("mul", over_rms(apply("sub", x, mean(x))), weight), bias)
    shifted = apply("sub", x, reduction("maximum", x))
    power = apply("exp", shifted)
    total = convert(reduction("sum", power), x.dtype)
    if node.op == "log_softmax":
        return apply("sub", shifted, apply("log", total))
    return apply("mul", power, reciprocal(total))
