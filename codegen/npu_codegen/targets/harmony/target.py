"""What NNRt can do. A Kirin NPU takes a whole model or none of it, so this table decides."""

from npu_codegen.ir.composites import ROW_OPS
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.opset import OpSet
from npu_codegen.targets.target import Limit, Target

SELECTING = {"where", "eq", "ne", "lt", "le"}
ON_INTEGERS = SELECTING | {"cast", "add", "sub", "mul", "maximum", "minimum", "reduce"}
OPS = OpSet(
    on_all={"input", "reshape", "permute", "slice", "expand", "concat", "gather", "scatter"}
    | {"check_index", "attention", "result", "quantize", "dequantize"},
    on_floats=ON_INTEGERS
    | ROW_OPS
    | {"div", "pow", "sqrt", "exp", "log", "erf", "tanh", "sin", "cos", "floor", "sigmoid"}
    | {"gelu", "gelu_tanh", "matmul", "convolution", "pool"},
    on_integers=ON_INTEGERS,
    on_narrow_integers=SELECTING,
    on_booleans={"and", "or", "where"},
)
TARGET = Target(
    ops=OPS,
    max_rank=6,
    limits=(
        *(Limit(op, "number of axes", 2, lambda n: [n.rank - 2]) for op in ("convolution", "pool")),
        Limit("scatter", "number of places", 1024, lambda node: [node.inputs[2].numel]),
    ),
    float_type=DType.f16,
    schemes=("w8a8",),
    fixed_sizes=True,
    bakes_weights=True,
    inference_only=True,
    few_regions=True,
    needs_trial=True,
    options=frozenset({"power", "priority", "bandwidth"}),
)
