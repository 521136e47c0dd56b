"""A large nest that only copies or fills, as a call of `native/copies.cpp`. That transposes in
blocks, which a generated loop doesn't, and a call compiles in a fraction of a loop's time."""

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.loops import Nest, is_plain_load
from npu_codegen.ir.sizes import nominal, product
from npu_codegen.passes.loop_order import arrange
from npu_codegen.targets.host.expressions import Pointers, literal, size_code, size_list

MIN_ELEMENTS = 1 << 12
# From this length on, a generated loop is better at a strided row, since it knows the stride.
LONG_ROW = 16


def render_copy(nest: Nest, pointers: Pointers) -> list[str] | None:
    """None if `nest` is anything else."""
    is_copy = is_plain_load(nest.value) or nest.value.op == "const"
    if not is_copy or nest.scatters or nest.inner or nest.value.dtype is not DType.f32:
        return None
    if nominal(product(nest.shape)) < MIN_ELEMENTS:
        return None
    nest = arrange(nest)
    source, target = nest.value, nest.target
    assert target.address and target.buffer
    if source.buffer and source.address:
        lines, read = [], source.address.strides
        start = f"{pointers[source.buffer]} + {size_code(source.address.offset)}"
    else:
        lines, read = [f"const f32 value = {literal(source.value, DType.f32)};"], None
        start = "&value"
    read = read or (0,) * len(nest.shape)
    *axes, last = zip(nest.shape, read, target.address.strides, strict=True)
    if last[2] == 1 and last[1] not in (0, 1) and 1 in read:
        axes.append(axes.pop(read.index(1)))
    elif last[1:] not in ((0, 1), (1, 1)) and nominal(last[0]) >= LONG_ROW:
        return None
    table = [size_list(axis) for axis in (*(axes or [(1, 0, 0)]), last)]
    end = f"{pointers[target.buffer]} + {size_code(target.address.offset)}"
    return [
        *lines,
        f"const Copy::Axis axes[] = {{{', '.join(table)}}};",
        f"copy_blocks(context, {{{start}, {end}, {len(table)}, axes}});",
    ]
