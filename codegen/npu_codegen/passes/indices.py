"""The address of an element that tensors of indices pick."""

import functools
from collections.abc import Sequence

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.kernels import View
from npu_codegen.ir.loops import Affine, Expr, apply, const, load, readdress
from npu_codegen.ir.sizes import Shape, Size, canonical


def indexed(data: View, indices: Sequence[Expr], shape: Shape, axis: int, opaque: bool) -> Expr:
    """The load of data[:, ..., *indices], where the indices have `shape`.

    An index that only counts along one axis becomes a stride, so that loops can see it. If all do,
    and no two points meet, the load is a plain one, unless it is to stay `opaque`.
    """
    strides, end = data.address.strides, axis + len(indices)
    steps: list[Size] = [0] * len(shape)
    start, terms = data.address.offset, []
    for index, stride in zip(indices, strides[axis:end], strict=True):
        counter = _counter(index)
        if counter is None or sum(step != 0 for step in counter.strides) > 1:
            terms.append(apply("mul", index, const(stride, DType.i64)))
            continue
        steps = [canonical(a + b * stride) for a, b in zip(steps, counter.strides, strict=True)]
        start = canonical(start + counter.offset * stride)
    address = Affine((*strides[:axis], *steps, *strides[end:]), start)
    may_meet = any(step == 0 and size != 1 for step, size in zip(steps, shape, strict=True))
    if not terms and not may_meet and not opaque:
        return load(data.buffer, address)
    offset = functools.reduce(lambda a, b: apply("add", a, b), terms or [const(0, DType.i64)])
    after = len(strides) - end
    return load(data.buffer, address, readdress(offset, lambda a: a.surround(axis, after)))


def _counter(index: Expr) -> Affine | None:
    """`index` as an affine function of the loops' counters, if it is one."""
    if index.op == "index":
        return index.address
    if index.op not in ("add", "mul") or index.args[1].op != "const":
        return None
    inner, number = _counter(index.args[0]), index.args[1].value
    if inner is None or not isinstance(number, int):
        return None
    if index.op == "add":
        return Affine(inner.strides, canonical(inner.offset + number))
    strides = tuple(canonical(stride * number) for stride in inner.strides)
    return Affine(strides, canonical(inner.offset * number))
