"""A nest that only transposes, as a call of `native/copies.cpp`. A generated loop would read or
write a cache line for each element."""

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.loops import Nest, is_plain_load
from npu_codegen.ir.sizes import nominal, product
from npu_codegen.passes.layout import arrange
from npu_codegen.targets.host.expressions import Pointers, size_code, size_list

MIN_SIDE, MIN_ELEMENTS = 8, 1 << 14


def render_transposition(nest: Nest, pointers: Pointers) -> list[str] | None:
    """None if `nest` is anything else."""
    is_copy = is_plain_load(nest.value) and is_plain_load(nest.target) and not nest.inner
    if not is_copy or nest.value.dtype is not DType.f32:
        return None
    nest = arrange(nest)
    source, target, shape = nest.value, nest.target, nest.shape
    assert source.address and source.buffer and target.address and target.buffer
    read, written = source.address.strides, target.address.strides
    if written[-1] != 1 or read[-1] in (0, 1) or 1 not in read:
        return None
    across = read.index(1)
    sides = shape[-1], shape[across]
    if min(map(nominal, sides)) < MIN_SIDE or nominal(product(shape)) < MIN_ELEMENTS:
        return None
    axes = list(zip(shape, read, written, strict=True))
    outer = [size_list(axis) for axis in (*axes[:across], *axes[across + 1 : -1], (1, 0, 0))]
    fields = [
        f"{pointers[source.buffer]} + {size_code(source.address.offset)}",
        f"{pointers[target.buffer]} + {size_code(target.address.offset)}",
        *map(size_code, (*sides, read[-1], written[across], len(outer) - 1)),
    ]
    return [
        f"const Transposition::Axis outer[] = {{{', '.join(outer)}}};",
        f"copy_transposed(context, {{{', '.join(fields)}, outer}});",
    ]
