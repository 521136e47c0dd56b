"""What Huawei's NPU can do. Each op has an `aclnn` call, so its compiler need not be asked."""

from npu_codegen.ir.composites import ROW_OPS
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import VIEWS
from npu_codegen.ir.opset import OpSet
from npu_codegen.ir.sizes import Shape
from npu_codegen.targets.target import Limit, Target

BLOCK_BYTES = 32  # the unit of a vector core's memory

ARITHMETIC = {"add", "sub", "mul", "abs", "maximum", "minimum", "reduce"}
ON_INTEGERS = ARITHMETIC | {"cast", "where", "eq", "ne", "lt", "le"}

OPS = OpSet(
    on_all=VIEWS | {"input", "concat", "gather", "scatter", "check_index", "attention", "result"},
    on_floats=ON_INTEGERS
    | ROW_OPS
    | {"div", "pow", "floor", "sqrt", "exp", "expm1", "log", "erf", "tanh", "sin", "cos"}
    | {"matmul", "convolution", "pool", "top_k", "dequantize"},
    on_integers=ON_INTEGERS,
    on_booleans={"and", "or", "where"},
)


def _sizes(node: Node) -> Shape:
    return tuple(size for tensor in (node, *node.inputs) for size in tensor.shape)


def _of_volume(node: Node, name: str) -> Shape:
    """A setting of a 3D convolution, for its height and width."""
    values = getattr(node.attrs["window"], name)
    return values[1:] if len(values) == 3 else ()


# What aclnnConvolution.md allows on the 910B.
LIMITS = (
    Limit("convolution", "size", 1_000_000, _sizes),
    Limit("convolution", "number of groups", 65_535, lambda n: [n.attrs["groups"]]),
    Limit("convolution", "padding", 255, lambda n: n.attrs["window"].padding[-2:]),
    Limit("convolution", "stride", 63, lambda n: _of_volume(n, "stride")),
    Limit("convolution", "dilation", 255, lambda n: _of_volume(n, "dilation")),
    Limit("convolution", "kernel", 511, lambda n: _of_volume(n, "kernel")),
)

TARGET = Target(
    ops=OPS,
    max_rank=8,
    limits=LIMITS,
    schemes=("w8", "w4"),
    fixed_sizes=True,
    bakes_weights=True,
    inference_only=True,
    few_regions=True,
    needs_trial=True,
    finds_overflow=True,
    options=frozenset({"soc", "streams", "check_overflow"}),
)
