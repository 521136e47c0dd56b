"""What Qualcomm's NPU can do. Its compiler can't be asked, so this is a table."""

from npu_codegen.ir.composites import ROW_OPS
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.opset import OpSet
from npu_codegen.targets.target import Limit, Target

SELECTING = {"where", "eq", "lt", "le", "gt", "ge"}
ON_INTEGERS = SELECTING | {"cast", "add", "sub", "mul", "abs", "maximum", "minimum", "reduce"}

# This includes the ops that `formulas` and `legalize` spell out in a way of their own.
OPS = OpSet(
    on_all={"input", "reshape", "permute", "slice", "expand", "concat", "gather", "scatter"}
    | {"check_index", "attention", "result", "quantize", "dequantize"},
    on_floats=ON_INTEGERS
    | ROW_OPS
    | {"neg", "div", "pow", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"}
    | {"erf", "erfc", "tanh", "atan", "sin", "cos", "sigmoid", "gelu", "gelu_tanh"}
    | {"floor", "ceil", "round", "matmul", "convolution", "pool", "top_k"},
    on_integers=ON_INTEGERS,
    on_narrow_integers=SELECTING,
    on_booleans={"and", "or", "xor"},  # its cast to them makes negative numbers false
    booleans_as=DType.i32,
)

TARGET = Target(
    ops=OPS,
    # Over longer rows it gives wrong indices.
    limits=(Limit("top_k", "row length", 65_536, lambda node: node.inputs[0].shape[-1:]),),
    float_type=DType.f16,
    schemes=("w8", "w4", "w8a8", "w8a16"),
    fixed_sizes=True,
    bakes_weights=True,
    inference_only=True,
    few_regions=True,
    needs_trial=True,
    finds_overflow=True,
    options=frozenset({"soc", "power", "priority", "op_packages", "tune", "check_overflow"}),
)
