"""Which nodes can be rendered. The vendor's compiler can't be asked, so this is a table."""

import math

from npu_codegen.analysis.constants import is_constant, scalar_of
from npu_codegen.ir.composites import ROW_OPS
from npu_codegen.ir.control import CONTROL
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import COMPARISONS
from npu_codegen.ir.quantization import QUANTIZATION

MOVES = frozenset(
    {"input", "reshape", "permute", "slice", "expand", "concat", "gather", "where", "check_index"}
)
ON_INTEGERS = frozenset({"add", "sub", "mul", "neg", "abs", "maximum", "minimum", "reduce"})
ON_BOOL = frozenset({"and", "or", "xor", "add", "mul", "maximum", "minimum", "reduce"})
ON_FLOATS = (
    ON_INTEGERS
    | ROW_OPS
    | {"div", "pow", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"}
    | {"tanh", "atan", "sigmoid", "gelu", "gelu_tanh", "floor", "ceil", "round", "trunc"}
    | {"sin", "cos", "matmul", "convolution", "pool"}
)
# These travel as int32, in which they would not wrap around where they should.
NARROW_INTEGERS = frozenset({DType.u8, DType.i8, DType.i16})
CARRIED = NARROW_INTEGERS | (FLOATS - {DType.f64}) | {DType.bool, DType.i32, DType.i64}


def why_not(node: Node) -> str | None:
    reason = _why_not_computed(node)
    return None if reason is None or is_constant(node) else reason


def _why_not_computed(node: Node) -> str | None:
    if node.op == "library":
        return "the NPU has no such op"
    if node.op == "custom":
        return "its kernel is for the CPU"
    if node.op in CONTROL:
        return "the NPU has no control flow"
    if 0 in node.shape:
        return "a tensor is empty"
    if node.dtype not in CARRIED:
        return f"the NPU has no {node.dtype}"
    if node.op in MOVES | QUANTIZATION:
        return None
    source = node.inputs[0] if node.inputs else node
    match node.op:
        case "tan":
            return "float16 can't resolve large angles"
        case "cast":
            return f"the NPU has no {node.dtype}" if node.dtype in NARROW_INTEGERS else None
        case "result":
            whole = source.op == "attention" and node.attrs["index"] == 0
            return None if whole else "the NPU can't give one of its results"
        case "attention":
            return None
        case "scatter":
            return "the NPU can't accumulate at repeated indices" if node.attrs["add"] else None
        case "reduce" if node.attrs["kind"] == "prod":
            return "the NPU has no product over an axis"
        case "pool" if set(node.attrs["window"].dilation) != {1}:
            return "the NPU has no dilated pooling"
        case op if op in COMPARISONS:
            return "the NPU has no NaN or infinity" if _tests_for_special(node) else None
    if node.dtype in FLOATS:
        known = ON_FLOATS
    else:
        known = ON_BOOL if node.dtype is DType.bool else ON_INTEGERS
    if node.op not in known or node.dtype in NARROW_INTEGERS:
        return f"the NPU has no {node.op} of {node.dtype}"
    return None


def _tests_for_special(comparison: Node) -> bool:
    left, right = comparison.inputs
    if left.dtype not in FLOATS or finds_masked_rows(comparison):
        return False
    return left is right or not math.isfinite(scalar_of(right) or 0)


def finds_masked_rows(node: Node) -> bool:
    """Whether `node` is softmax's test for rows that are all -inf."""
    return "of_rows" in node.attrs or (
        node.op == "eq"
        and node.inputs[0].op == "reduce"
        and node.inputs[0].attrs["kind"] == "maximum"
        and scalar_of(node.inputs[1]) == -math.inf
    )
