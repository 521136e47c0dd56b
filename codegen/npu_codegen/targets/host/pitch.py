"""Leaves a line of memory between those rows of a temporary that would share a cache's sets.

A window, or a strip of a matrix, reads the same columns of many rows at once. If rows are a large
power of two apart, those lines evict each other before they are used up.
"""

from collections.abc import Iterator
from dataclasses import replace

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.kernels import Kernel, KernelList, View
from npu_codegen.ir.loops import Affine, Buffer
from npu_codegen.ir.sizes import canonical, is_static, nominal

LINE = 16  # floats
# Strides that are multiples of these are slow.
IN_WINDOWS, IN_STRIPS = 128, 1024
MIN_ROWS = 8
# Their first operand may have any stride between its rows.
ROW_READERS = ("packed_product", "direct_product", "channelwise")


def spread_rows(lowered: KernelList) -> KernelList:
    lengths = {k.operands[0].buffer: n for k in lowered.kernels if (n := _colliding_length(k))}
    for buffer in lowered.external():
        lengths.pop(buffer, None)
    for kernel in lowered.kernels if lengths else ():
        for view, is_free in _accesses(kernel):
            if view.buffer in lengths and not (
                is_free and _keeps_to_rows(view, lengths[view.buffer])
            ):
                del lengths[view.buffer]
    wider = {b: Buffer(b.dtype, canonical(b.numel // n * (n + LINE))) for b, n in lengths.items()}

    def spread(buffer: Buffer, address: Affine) -> Affine:
        offset, *strides = (
            at + at // lengths[buffer] * LINE for at in (address.offset, *address.strides)
        )
        return Affine(tuple(strides), offset)

    return replace(lowered, kernels=[kernel.moved(wider, spread) for kernel in lowered.kernels])


def _colliding_length(kernel: Kernel) -> int | None:
    if kernel.op not in ROW_READERS or (x := kernel.operands[0]).buffer.dtype is not DType.f32:
        return None
    length = x.address.strides[-2]
    if not is_static((length,)) or length <= 0 or x.buffer.numel % length != 0:
        return None
    reads_windows = kernel.op == "channelwise" or kernel.attrs["points"]
    collides = length % (IN_WINDOWS if reads_windows else IN_STRIPS) == 0
    return length if collides and nominal(x.buffer.numel) >= MIN_ROWS * length else None


def _accesses(kernel: Kernel) -> Iterator[tuple[View, bool]]:
    """Each with whether the kernel would work with other strides."""
    for position, view in enumerate([*kernel.operands, *kernel.results.values()]):
        yield view, position == 0 and kernel.op in ROW_READERS
    for nest in kernel.nests:
        for expr in nest.expressions():
            if expr.buffer and expr.address:
                yield View(expr.buffer, nest.shape, expr.address), not expr.args


def _keeps_to_rows(view: View, length: int) -> bool:
    """Whether each axis steps either by whole rows, or within one."""
    address = view.address
    if not is_static((address.offset, *address.strides)):
        return False
    within = [
        (n, step) for n, step in zip(view.shape, address.strides, strict=True) if step % length
    ]
    if not all(is_static((n,)) and 0 < step < length for n, step in within):
        return False
    return address.offset % length + sum((n - 1) * step for n, step in within) < length
