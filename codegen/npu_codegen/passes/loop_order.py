"""Orders and merges a nest's loops, so that the innermost is long and walks through memory."""

from dataclasses import replace

from npu_codegen.ir.loops import Nest
from npu_codegen.ir.sizes import Size, canonical, stride_order


def arrange(nest: Nest) -> Nest:
    """The same nest with the fewest loops, but at least one outer loop."""
    assert nest.target.address
    if not nest.inner and not nest.scatters:
        nest = nest.permute(stride_order(nest.target.address.strides))
    outer = _merged(nest, range(nest.outer))
    inner = _merged(nest, range(nest.outer, len(nest.shape))) if nest.inner else []
    shape = [size for size, _ in outer + inner]
    axes = [axis for _, axis in outer + inner]
    # A loop of one step stands for no axis: it reads the stride of an added one.
    merged = nest.readdress(shape, lambda address: address.surround(0, 1).permute(axes))
    return replace(merged, inner=len(inner))


def _merged(nest: Nest, axes: range) -> list[tuple[Size, int]]:
    """Each run of axes that every address steps through evenly: its size and its last axis."""
    strides = {expr.address.strides for expr in nest.expressions() if expr.address}
    runs: list[tuple[Size, int]] = []
    for axis in axes:
        size = nest.shape[axis]
        if size == 1:
            continue
        if runs and all(s[runs[-1][1]] == canonical(s[axis] * size) for s in strides):
            size = canonical(runs.pop()[0] * size)
        runs.append((size, axis))
    return runs or [(1, len(nest.shape))]
