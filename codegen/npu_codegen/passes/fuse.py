"""Fuses a pointwise kernel into the kernel that feeds it, as that one's epilogue."""

from collections import Counter
from dataclasses import replace

from npu_codegen.ir.kernels import CONTROL_TASKS, Kernel, KernelList
from npu_codegen.ir.loops import Affine, Buffer, Nest, NotAffine, transform
from npu_codegen.ir.ops import CHECKS
from npu_codegen.ir.sizes import Shape, Size, dense_order, inverse, product

MAX_FUSED = 192


def fuse(lowered: KernelList) -> KernelList:
    readers = Counter(buffer for kernel in lowered.kernels for buffer in kernel.reads())
    writes = Counter([*lowered.inputs, *(b for kernel in lowered.kernels for b in kernel.writes())])
    overwritten = {buffer for buffer, count in writes.items() if count > 1}
    kept = overwritten.union(lowered.external())
    producers: dict[Buffer, tuple[int, Kernel]] = {}
    kernels: dict[int, Kernel] = {}
    for position, kernel in enumerate(lowered.kernels):
        if kernel.op in CONTROL_TASKS:
            producers.clear()  # nothing moves into or out of a branch
        candidates = [b for b in kernel.reads() if b in producers and readers[b] == 1]
        # The producer moves down to its reader. The latest moves least.
        for buffer in sorted(candidates, key=lambda b: -producers[b][0]):
            earlier, producer = producers[buffer]
            if overwritten.isdisjoint(producer.reads()) and (fused := _fused(producer, kernel)):
                readers.subtract(set(producer.reads()) & set(kernel.reads()))
                del kernels[earlier]
                kernel = fused
                break
        kernels[position] = kernel
        if _has_one_dense_nest(kernel) and kernel.writes()[0] not in kept:
            producers[kernel.writes()[0]] = position, kernel
    return replace(lowered, kernels=list(kernels.values()))


def _has_one_dense_nest(kernel: Kernel) -> bool:
    if len(kernel.nests) != 1 or kernel.nests[0].scatters:
        return False
    return not any(expr.op in CHECKS for expr in kernel.nests[0].expressions())


def _fused(producer: Kernel, reader: Kernel) -> Kernel | None:
    if reader.op != "loops" or not _has_one_dense_nest(reader) or reader.nests[0].inner:
        return None
    (first,), (second,), (buffer,) = producer.nests, reader.nests, producer.writes()
    parts = list(second.expressions())
    loads = [expr for expr in parts if expr.buffer is buffer]
    if any(expr.args or expr.address != loads[0].address for expr in loads):
        return None
    if len(parts) + len(list(first.expressions())) > MAX_FUSED:
        return None
    moved = _over_producer(second, loads[0].address, first, buffer)
    if moved is None or (producer.op != "loops" and _goes_across_rows(moved)):
        return None
    value = transform(moved.value, lambda expr: first.value if expr.buffer is buffer else expr)
    origins = list(dict.fromkeys(producer.origins + reader.origins))
    return replace(
        producer, nests=[replace(first, target=moved.target, value=value)], origins=origins
    )


def _goes_across_rows(epilogue: Nest) -> bool:
    """Whether it would write, and read several operands, an element from each line of memory. The
    reader by itself does that only to the producer's result."""
    across = [
        expr
        for expr in epilogue.expressions()
        if expr.buffer and expr.address and expr.address.strides[-1] not in (-1, 0, 1)
    ]
    return epilogue.target in across and len(across) > 2


def _over_producer(
    reader: Nest, read: Affine | None, producer: Nest, buffer: Buffer
) -> Nest | None:
    """`reader` over the producer's loops, if both visit each element of `buffer` exactly once."""
    shape, written = producer.stored_shape, producer.target.address
    assert read and written
    read_order = _dense_order(reader.shape, read, buffer.numel)
    write_order = _dense_order(shape, written.permute(range(len(shape))), buffer.numel)
    if read_order is None or write_order is None:
        return None
    try:
        moved = reader.permute(read_order).reshape(tuple(shape[axis] for axis in write_order))
    except NotAffine:
        return None
    reduced = len(producer.shape) - len(shape)
    return moved.permute(inverse(write_order)).readdress(
        producer.shape, lambda address: address.surround(0, reduced)
    )


def _dense_order(shape: Shape, address: Affine, numel: Size) -> tuple[int, ...] | None:
    covers = product(shape) == numel and address.offset == 0
    return dense_order(shape, address.strides) if covers else None
