"""What a kernel must compute and move, for the scheduler and the profiler."""

import math

from npu_codegen.ir.dtypes import FLOATS, item_bytes
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.ir.loops import Affine, Expr, Nest
from npu_codegen.ir.ops import POINTWISE
from npu_codegen.ir.sizes import Size, canonical, nominal, product

# A core of today, roughly.
FLOPS_PER_CYCLE, BYTES_PER_CYCLE, CYCLES_PER_TASK = 24, 8, 500


def flops(kernel: Kernel) -> Size:
    """By the textbook method, with one for each function such as exp. ATen's are not known."""
    total = sum(product(nest.shape) * _operations(nest) for nest in kernel.nests)
    if kernel.op == "attention":
        query, key, value = (view.shape for view in kernel.operands[:3])
        total = 2 * product(query[:3]) * key[2] * (query[3] + value[3])
    elif kernel.op == "attention_backward":
        query, key, value = (view.shape for view in kernel.operands[3:6])
        total = 2 * product(query[:3]) * key[2] * (3 * query[3] + 2 * value[3])
    elif "flops_per_element" in kernel.attrs:
        total += product(kernel.nests[0].shape) * kernel.attrs["flops_per_element"]
    return canonical(total)


def bytes_moved(kernel: Kernel) -> Size:
    """With each element that it reads or writes counted once."""
    views = {*kernel.operands, *kernel.results.values()}
    for nest in kernel.nests:
        views.update(filter(None, (_touched(nest, expr) for expr in nest.expressions())))
    return canonical(sum(_distinct(view) * item_bytes(view.buffer.dtype) for view in views))


def cycles(kernel: Kernel) -> int:
    computing = nominal(flops(kernel)) // FLOPS_PER_CYCLE
    return CYCLES_PER_TASK + max(computing, nominal(bytes_moved(kernel)) // BYTES_PER_CYCLE)


def _operations(nest: Nest) -> int:
    arithmetic = POINTWISE - {"cast", "where"} | {"reduce"}
    return sum(expr.op in arithmetic and expr.dtype in FLOATS for expr in nest.expressions())


def _touched(nest: Nest, expr: Expr) -> View | None:
    if not expr.buffer or not expr.address:
        return None
    # An indexed access may reach another element at every point.
    address = Affine((1,) * len(nest.shape)) if expr.args else expr.address
    return View(expr.buffer, nest.shape, address)


def _distinct(view: View) -> Size:
    return math.prod(
        n for n, step in zip(view.shape, view.address.strides, strict=True) if step != 0
    )
