"""What a CPU does for the loss of a classifier. Its gradient is nearly all zeros, and as generated
code it needs no memory of its own."""

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import pointwise
from npu_codegen.ir.sizes import Size
from torch_npu_backend._frontend.ops.indexing import checked
from torch_npu_backend._frontend.ops.table import Call, on_cpu, require_same_dtype

NONE, MEAN = 0, 1  # reductions


def _labels(x: Node, target: Node, weight: Node | None, ignored: Size) -> tuple[Node, Node, Node]:
    """For each row: whether it counts, its class, and that class's weight."""
    require_same_dtype(x, weight)
    if x.dtype is not DType.f32 or x.rank != 2 or target.dtype is not DType.i64:
        raise Unsupported("it is not a batch of float32 rows with int64 labels")
    if target.shape != x.shape[:1] or (weight and weight.shape != x.shape[1:]):
        raise Unsupported("its labels or weights don't fit")
    counts = pointwise("ne", target, ignored)
    classes = checked(ops.where(counts, target, 0), x.shape[1])
    factor = ops.gather(weight, [classes], 0) if weight else ops.full(target.shape, 1, x.dtype)
    return counts, classes, factor


@on_cpu("nll_loss_forward")
def negative_log_likelihood(
    call: Call, x: Node, target: Node, weight: Node | None, reduction: int, ignored: Size
) -> list[Node]:
    counts, classes, factor = _labels(x, target, weight, ignored)
    picked = ops.gather(x, [ops.iota(x.shape[0]), classes], 0)
    losses = ops.where(counts, pointwise("neg", picked) * factor, 0)
    if reduction == NONE:
        return [losses, ops.full((), 0, x.dtype)]
    loss, total = (
        ops.reshape(ops.reduce(terms, "sum", [0]), ())
        for terms in (losses, ops.where(counts, factor, 0))
    )
    return [loss / total if reduction == MEAN else loss, total]


@on_cpu("nll_loss_backward")
def negative_log_likelihood_backward(
    call: Call,
    grad: Node,
    x: Node,
    target: Node,
    weight: Node | None,
    reduction: int,
    ignored: Size,
    total: Node,
) -> Node:
    require_same_dtype(grad, x, total)
    counts, classes, factor = _labels(x, target, weight, ignored)
    slope = pointwise("neg", grad / total if reduction == MEAN else grad) * factor
    slope, classes = (
        ops.reshape(v, (x.shape[0], 1)) for v in (ops.where(counts, slope, 0), classes)
    )
    return ops.where(pointwise("eq", ops.positions(x.shape, 1), classes), slope, 0)
