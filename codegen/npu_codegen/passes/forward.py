"""Removes the copy from a temporary to an output, by computing the temporary in the output."""

from dataclasses import replace

from npu_codegen.ir.kernels import Kernel, KernelList
from npu_codegen.ir.loops import Buffer, is_plain_load
from npu_codegen.ir.sizes import product


def forward_outputs(lowered: KernelList) -> KernelList:
    external, outputs = set(lowered.external()), set(lowered.outputs)
    moved: dict[Buffer, Buffer] = {}
    kept = []
    for kernel in lowered.kernels:
        source = _copied_whole(kernel)
        if source and source not in external and source not in moved:
            (target,) = kernel.writes()
            if target in outputs:
                moved[source] = target
                continue
        kept.append(kernel)
    return replace(lowered, kernels=[kernel.moved(moved) for kernel in kept])


def _copied_whole(kernel: Kernel) -> Buffer | None:
    """The buffer that `kernel` copies, each element to its own offset."""
    if kernel.op != "loops" or len(kernel.nests) != 1:
        return None
    (nest,) = kernel.nests
    source = nest.value.buffer
    if not source or not is_plain_load(nest.value) or not is_plain_load(nest.target):
        return None
    whole = nest.value.address == nest.target.address and product(nest.shape) == source.numel
    return source if whole else None
