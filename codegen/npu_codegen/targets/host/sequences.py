"""Calls of the hand-written kernels of `native/sequences.h`."""

from npu_codegen.ir.kernels import Kernel
from npu_codegen.ir.sizes import product
from npu_codegen.targets.host.expressions import Pointers, size_code, start_of

SEQUENCE_OPS = ("running_sum", "sorted_order")


def render_sequence(kernel: Kernel, pointers: Pointers) -> list[str]:
    (x,), result = kernel.operands, kernel.results[0]
    name, sizes = kernel.op, [product(x.shape[:-1]), x.shape[-1]]
    if name == "sorted_order":
        name, sizes = f"{name}<{int(kernel.attrs['descending'])}>", [*sizes, result.shape[-1]]
    fields = start_of(x, pointers), *map(size_code, sizes), start_of(result, pointers)
    return [f"{name}(context, {', '.join(fields)});"]
