"""Makes every kernel one launch: of a fused MLIR kernel, or of an `aclnn` op.

The `op` of each is the name of what it launches, and the `attrs` of a call are its settings.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from npu_codegen.errors import Unsupported
from npu_codegen.ir.dtypes import HALVES, DType, item_bytes
from npu_codegen.ir.graph import Graph, TensorType
from npu_codegen.ir.kernels import Kernel, KernelList, View
from npu_codegen.ir.loops import Affine, Expr, Nest, convert, is_plain_load, load, transform, walk
from npu_codegen.ir.sizes import Shape, dense_strides
from npu_codegen.passes.forward import forward_outputs
from npu_codegen.passes.fuse import fuse
from npu_codegen.passes.loop_order import arrange
from npu_codegen.passes.lower import lower
from npu_codegen.passes.values import temporary
from npu_codegen.targets.ascend.in_place import lower_in_place
from npu_codegen.targets.ascend.mlir import Source, render_nest, varying_axes
from npu_codegen.targets.ascend.target import BLOCK_BYTES
from npu_codegen.targets.ascend.unfused import copy, unfused, view_of


@dataclass(frozen=True)
class Fused:
    """A launch of `source`, between the copies that make its operands and its result dense."""

    source: Source
    kernels: list[Kernel]


def dispatch(
    graph: Graph, accepted: Callable[[list[Source]], Collection[Source]]
) -> tuple[KernelList, list[Source]]:
    """The kernels of a legalized Graph, and the sources that they launch.

    `accepted` tells which sources Huawei's compiler takes.
    """
    lowered = forward_outputs(fuse(lower(graph, {"aclnn_in_place": lower_in_place})))
    nests = {k: [arrange(_in_float32(nest)) for nest in k.nests] for k in lowered.kernels}
    candidates = {nest: _fused(nest) for own in nests.values() for nest in own}
    sources = list(dict.fromkeys(fused.source for fused in candidates.values() if fused))
    taken = accepted(sources)

    kernels = []
    for kernel in lowered.kernels:
        parts = [_library_call(kernel)] if kernel.op == "aclnn" else []
        for nest in nests[kernel]:
            fused = candidates[nest]
            is_taken = fused and fused.source in taken
            parts += fused.kernels if fused and is_taken else unfused(nest, lowered.constants)
        kernels += [replace(part, origins=kernel.origins) for part in parts]
    for buffer in {buffer for kernel in kernels for buffer in kernel.buffers() if buffer.numel}:
        buffer.numel = padded(buffer.nbytes) // item_bytes(buffer.dtype)
    return replace(lowered, kernels=kernels), [source for source in sources if source in taken]


def padded(nbytes: int) -> int:
    """Library kernels may run 32 bytes past a tensor, as they can in memory from `aclrtMalloc`.
    The alignment is the one that `torch_npu` gives them."""
    return -(-(nbytes + BLOCK_BYTES) // 512) * 512


def _library_call(kernel: Kernel) -> Kernel:
    """It writes all of its results, even those that nothing reads."""
    types = enumerate(kernel.attrs["types"])
    results = {index: kernel.results.get(index) or temporary(type) for index, type in types}
    return replace(kernel, op=kernel.attrs["name"], results=results, attrs=kernel.attrs["settings"])


def _in_float32(nest: Nest) -> Nest:
    """Lowering sums in float64, which the NPU lacks. A number is never written as a half."""

    def narrow(expr: Expr) -> Expr:
        if expr.op == "const" and expr.dtype in HALVES:
            return convert(replace(expr, dtype=DType.f32), expr.dtype)
        dtype = DType.f32 if expr.dtype is DType.f64 else expr.dtype
        return convert(expr.args[0], dtype) if expr.op == "cast" else replace(expr, dtype=dtype)

    return replace(nest, value=transform(nest.value, narrow))


def _fused(nest: Nest) -> Fused | None:
    if is_plain_load(nest.value) or not any(expr.buffer for expr in walk(nest.value)):
        return None  # a copy or a fill
    # What the value doesn't vary along is left to a copy.
    axes, target = varying_axes(nest)[nest.value], view_of(nest.target, nest.shape)
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(nest.shape))
    nest = replace(nest, shape=shape[: nest.outer] + nest.shape[nest.outer :])
    if set(nest.shape) == {1}:
        return None  # the compiler would plan no blocks for it
    groups = _axes_to_merge(nest)
    before: dict[View, View] = {}

    def dense_load(expr: Expr) -> Expr:
        if expr.op != "load":
            return expr
        view = view_of(expr, nest.shape)
        kept = {
            axis for group in groups if any(view.shape[at] != 1 for at in group) for axis in group
        }
        sizes = tuple(size if axis in kept else 1 for axis, size in enumerate(nest.shape))
        if not _is_dense(view, sizes):
            view = before.setdefault(view, temporary(TensorType(expr.dtype, sizes)))
        return load(view.buffer, view.address)

    value = transform(nest.value, dense_load)
    direct = _is_dense(target, shape)
    result = target if direct else temporary(TensorType(value.dtype, shape))
    dense = arrange(replace(nest, target=load(result.buffer, result.address), value=value))
    try:
        source = render_nest(dense)
    except Unsupported:
        return None
    operands = [view_of(expr, dense.shape) for expr in source.loads]
    kernels = [copy(view, staged) for view, staged in before.items()]
    kernels.append(Kernel(source.name, operands=operands, results={0: result}))
    return Fused(source, kernels if direct else [*kernels, copy(result, target)])


def _axes_to_merge(nest: Nest) -> list[range]:
    """Each group becomes one axis of the kernel, so a copy spells out any broadcast within it.

    This steers around three faults of Huawei's compiler 1.2, of which it reports only the last:
    - a reduction with two outer axes calls a function that its library lacks;
    - a broadcast over rows that don't fill whole blocks gets tiles too large for their buffers;
    - a broadcast can't give booleans.
    """
    rank = len(nest.shape)
    if nest.inner:
        return [range(nest.outer), range(nest.outer, rank)]
    row = next(size for size in reversed(nest.shape) if size != 1)
    narrowest = min(item_bytes(expr.dtype) for expr in nest.expressions())
    if row * narrowest % BLOCK_BYTES or nest.value.dtype is DType.bool:
        return [range(rank)]
    return [range(axis, axis + 1) for axis in range(rank)]


def _is_dense(view: View, shape: Shape) -> bool:
    dense = Affine.of(shape, dense_strides(shape))
    return (view.shape, view.address.strides) == (shape, dense.strides)
