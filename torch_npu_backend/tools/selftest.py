"""A few ops on each available device, against eager: does this installation work?"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from torch_npu_backend.devices.contract import DeviceInfo
from torch_npu_backend.report import report

# The largest error over eager's largest value. The CPU computes in float32, and NPUs in float16.
CPU_TOLERANCE, NPU_TOLERANCE = 1e-4, 1e-2

CASES: dict[str, tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]] = {
    "pointwise": (lambda x, y: torch.sigmoid(x) * y + 1, [(8, 33), (33,)]),
    "softmax": (lambda x: torch.softmax(x, -1), [(8, 33)]),
    "layer_norm": (lambda x: functional.layer_norm(x, [32]), [(8, 32)]),
    "matmul": (lambda x, y: torch.relu(x @ y), [(16, 32), (32, 24)]),
    "convolution": (lambda x, w: functional.conv2d(x, w, padding=1), [(1, 4, 9, 9), (8, 4, 3, 3)]),
}


@dataclass(frozen=True)
class Check:
    device: str
    mode: str
    op: str
    passed: bool
    error: float | None  # None if there is no result to compare
    tolerance: float
    seconds: float
    problem: str | None


def check_device(device: DeviceInfo) -> Iterator[Check]:
    tolerance = CPU_TOLERANCE if device.mode == "cpu" else NPU_TOLERANCE
    for op in CASES:
        start = time.perf_counter()
        error: float | None
        try:
            error, problem = _check(op, device.name, tolerance)
        except Exception as failure:  # whatever breaks is this command's finding
            error, problem = None, f"{type(failure).__name__}: {failure}"
        seconds = time.perf_counter() - start
        yield Check(device.name, device.mode, op, not problem, error, tolerance, seconds, problem)


@torch.no_grad()
def _check(op: str, device: str, tolerance: float) -> tuple[float | None, str | None]:
    function, shapes = CASES[op]
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    # With no cache, so that the compiler is tested too.
    options: dict[str, Any] = {"device": device, "fallback": False, "cache_dir": None}
    torch.compiler.reset()
    compiled = torch.compile(function, backend="torch_npu_backend", fullgraph=True, options=options)
    want, got = function(*inputs), compiled(*inputs)
    error = ((got - want).abs().max() / want.abs().max()).item()
    if not math.isfinite(error):
        return None, "its result is not finite"
    if not report().ops["aicore"]:
        return error, "it didn't run on the device; is torch.compile disabled?"
    return error, None if error <= tolerance else "its result differs from eager's"
