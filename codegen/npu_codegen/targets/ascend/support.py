"""Which nodes can be rendered. Each has `aclnn` ops, so no verdict of the compiler is needed."""

from npu_codegen.analysis.constants import is_constant
from npu_codegen.ir.composites import ROW_OPS
from npu_codegen.ir.control import CONTROL
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import COMPARISONS, ON_BOOL, VIEWS
from npu_codegen.targets.ascend.legalize import FORMULAS
from npu_codegen.targets.ascend.unfused import CALLS

MAX_RANK = 8
# What aclnnConvolution.md allows on the 910B. The last three bind only a volume's height and width.
MAX_CONVOLVED_SIZE, MAX_GROUPS, MAX_PADDING = 1_000_000, 65_535, 255
MAX_STRIDE, MAX_DILATION, MAX_KERNEL = 63, 255, 511
# Only moved and widened: the vector cores saturate where PyTorch wraps around.
NARROW_INTEGERS = frozenset({DType.u8, DType.i8, DType.i16})
CARRIED = NARROW_INTEGERS | (FLOATS - {DType.f64}) | {DType.bool, DType.i32, DType.i64}

MOVES = VIEWS | {"input", "concat", "gather", "check_index"}
ON_INTEGERS = COMPARISONS | {"add", "sub", "mul", "neg", "abs", "maximum", "minimum"}
ON_FLOATS = ROW_OPS | CALLS.keys() | FORMULAS.keys() | {"matmul", "convolution"}


def why_not(node: Node) -> str | None:
    if 0 in node.shape:
        return "a tensor is empty"
    if node.rank > MAX_RANK:
        return f"the NPU has no tensors of over {MAX_RANK} axes"
    reason = _why_not_computed(node)
    return None if reason is None or is_constant(node) else reason


def _why_not_computed(node: Node) -> str | None:
    if node.op in ("library", "custom"):
        return "the NPU has no such op" if node.op == "library" else "its kernel is for the CPU"
    if node.op in CONTROL:
        return "the NPU's task code has no control flow"
    if node.dtype not in CARRIED:
        return f"the NPU has no {node.dtype}"
    if node.op in MOVES or node.op == "attention":
        return None
    if node.op == "scatter":
        return "the NPU can't accumulate at repeated indices" if node.attrs["add"] else None
    if node.op == "result":
        return "the NPU can't give one of its results" if node.attrs["index"] else None
    if node.op == "reduce" and node.attrs["kind"] == "prod":
        return "the NPU has no product over an axis"
    if node.op == "convolution" and (reason := _why_not_convolved(node)):
        return reason
    if node.op == "pool":
        plain = node.attrs["window"].dilation == (1, 1)
        return None if plain else "the NPU pools only over two axes, without dilation"
    dtype = node.inputs[0].dtype if node.op in COMPARISONS else node.dtype
    known = ON_FLOATS if dtype in FLOATS else ON_BOOL if dtype is DType.bool else ON_INTEGERS
    if dtype in NARROW_INTEGERS or node.op not in {*known, "where", "cast", "reduce"}:
        return f"the NPU has no {node.op} of {dtype}"
    return None


def _why_not_convolved(node: Node) -> str | None:
    window = node.attrs["window"]
    limits = [
        ("size", [size for x in (node, *node.inputs) for size in x.shape], MAX_CONVOLVED_SIZE),
        ("number of groups", [node.attrs["groups"]], MAX_GROUPS),
        ("padding", window.padding[-2:], MAX_PADDING),
    ]
    if len(window.kernel) == 3:
        limits += [
            ("stride", window.stride[1:], MAX_STRIDE),
            ("dilation", window.dilation[1:], MAX_DILATION),
            ("kernel", window.kernel[1:], MAX_KERNEL),
        ]
    for name, values, limit in limits:
        if max(values) > limit:
            return f"the NPU's convolution takes no {name} over {limit:,}"
    return None
