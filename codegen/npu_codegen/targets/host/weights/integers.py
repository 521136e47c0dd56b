"""Quantized layers as products with integer weights, and where it can be, integer inputs."""

from collections.abc import Callable

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import HALVES, DType
from npu_codegen.ir.graph import Graph, Node, rewrite
from npu_codegen.ir.quantization import integers_of
from npu_codegen.passes.quantized import is_requantized
from npu_codegen.targets.host.ops import DEPTH_UNIT, Weights


def quantized_operands(
    x: Node, weight: Node, as_matrix: Callable[[Node], Node], vnni: bool, in_bfloat16: bool = False
) -> tuple[Node, Weights] | None:
    """What to multiply, if `weight` has a packed form. `as_matrix` makes [depth, columns] of it.
    The second axis of `x` is its depth, or its channels. With `vnni`, the CPU multiplies bytes
    without saturating. With `in_bfloat16`, the model rounds both operands to that."""
    if weight.op != "dequantize" or not -128 <= weight.attrs["low"] <= weight.attrs["high"] <= 255:
        return None
    grid = weight.inputs[1].shape or (1,) * weight.rank
    if weight.rank > 2 and any(count != 1 for count in grid[1:]):
        return None
    shift = 128 if weight.attrs["high"] > 127 else 0
    if weight.attrs["low"] - shift < -128:
        return None
    integers = integers_of(weight)
    values = as_matrix(
        ops.cast(ops.cast(integers, DType.i32) - shift if shift else integers, DType.i8)
    )
    depth, columns = values.shape
    scales, *rest = (
        as_matrix(ops.reshape(ops.cast(p, DType.f32), grid)) for p in weight.inputs[1:]
    )
    if scales.shape[1] not in (1, columns):  # the kernels' groups lie along the depth
        return None
    scales = ops.expand(scales, (scales.shape[0], columns))
    zeros = rest[0] if rest else ops.full((), 0, DType.f32) if shift else None
    zeros = ops.expand(zeros - shift, scales.shape) if zeros else None
    group = depth // scales.shape[0]
    if group == depth and _takes_integers(x):
        factors = scales * x.inputs[1]
        if not zeros and x.shape[1] % 4 == 0:
            zero = _zero_point(x) - x.attrs["low"]
            unsigned = ops.cast(ops.cast(_centred(x) + zero, DType.i32), DType.u8)
            if _pairs_fit(x, weight) or vnni:
                format = "Uint8Input" if _pairs_fit(x, weight) else "FullUint8Input"
                return unsigned, Weights(format, values, factors=factors, input_zero=zero)
            return unsigned, Weights(
                "OffsetUint8Input",
                values,
                factors=factors,
                input_zero=zero,
                input_offset=_window_start(zero),
            )
        return ops.cast(_centred(x), DType.i16), Weights(
            "Int16Input", values, None, zeros, group, factors
        )
    fits = weight.attrs["low"] >= -8 and weight.attrs["high"] <= 7 and group % DEPTH_UNIT == 0
    format = "Int4" if fits else "Int8"
    return x, Weights(format, values, scales, zeros, group, function=_function(x, in_bfloat16))


def _function(x: Node, in_bfloat16: bool) -> str:
    """An input that was widened from halves needs a product of fewer digits."""
    if x.op != "cast" or x.inputs[0].dtype not in HALVES:
        return "packed_matmul"
    is_whole = in_bfloat16 and x.inputs[0].dtype is DType.bf16
    return "packed_matmul_of_bfloat16" if is_whole else "packed_matmul_of_halves"


def _takes_integers(x: Node) -> bool:
    """This decides the weight's layout, so it must not depend on the number of rows."""
    if not is_requantized(x) or x.attrs["high"] - x.attrs["low"] > 255:
        return False
    per_row = x.rank == 2 and x.inputs[1].shape == (x.shape[0], 1)
    return (per_row or x.inputs[1].rank == 0) and x.shape[1] % 2 == 0


def _pairs_fit(x: Node, weight: Node) -> bool:
    """AVX2's instruction that multiplies bytes adds each two products into an int16."""
    low, high = weight.attrs["low"], weight.attrs["high"]
    pair = 2 * (x.attrs["high"] - x.attrs["low"])
    return pair * low >= -(2**15) and pair * high < 2**15


def _window_start(zero: Node) -> Node:
    """Of the 128 steps that the kernels are quick for. They are centred on the zero, if that is
    the same for all rows."""
    if zero.rank:
        return ops.full((), 64, DType.f32)
    return ops.pointwise("minimum", ops.pointwise("maximum", zero - 64, 0), 128)


def _zero_point(node: Node) -> Node:
    return ops.cast(node.inputs[2], DType.f32) if node.inputs[2:] else ops.full((), 0, DType.f32)


def _centred(requantized: Node) -> Node:
    """The integers less their zero point, as floats: narrowing them would only slow the loop."""
    quantize = requantized.inputs[0]
    (x, scale, *_), zero = quantize.inputs, _zero_point(quantize)
    low, high = quantize.attrs["low"] - zero, quantize.attrs["high"] - zero
    steps = ops.pointwise("round", x * (1 / scale))
    steps = ops.where(steps > low, steps, low)
    return ops.where(steps < high, steps, high)


def round_in_floats(graph: Graph) -> Graph:
    """For results that are quantized only to be dequantized again."""

    def rounded(node: Node) -> Node:
        plain = is_requantized(node) and node.inputs[1].rank == 0
        # Adding zero turns the -0.0 that rounding can leave into the integers' 0.
        return (_centred(node) + 0.0) * node.inputs[1] if plain else node

    return rewrite(graph, rounded)
