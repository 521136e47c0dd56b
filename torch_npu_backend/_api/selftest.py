"""A few ops on each available device, against eager: does this installation work?"""

import math
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from torch_npu_backend._base.options import read_options
from torch_npu_backend._base.report import report
from torch_npu_backend._base.version import versions
from torch_npu_backend._devices import open_device
from torch_npu_backend._devices.contract import DeviceInfo

# The largest error over eager's largest value. The CPU computes in float32, and NPUs in float16.
CPU_TOLERANCE, NPU_TOLERANCE = 1e-4, 1e-2

Case = tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]

CASES: dict[str, Case] = {
    "pointwise": (lambda x, y: torch.sigmoid(x) * y + 1, [(8, 33), (33,)]),
    "softmax": (lambda x: torch.softmax(x, -1), [(8, 33)]),
    "layer_norm": (lambda x: functional.layer_norm(x, [32]), [(8, 32)]),
    "matmul": (lambda x, y: torch.relu(x @ y), [(16, 32), (32, 24)]),
    "convolution": (lambda x, w: functional.conv2d(x, w, padding=1), [(1, 4, 9, 9), (8, 4, 3, 3)]),
}
_attend = functional.scaled_dot_product_attention
# For a device that `auto` takes on this command's word.
MORE_CASES: dict[str, Case] = {
    "pooling": (lambda x: functional.avg_pool2d(functional.max_pool2d(x, 2), 2), [(1, 4, 8, 8)]),
    "gather": (lambda x, y: x[(y > 0).long() * 3 - 1], [(5, 16), (9,)]),
    "concat": (lambda x: torch.cat([-x[:, 8:], x[:, :8].half().float()], 1).t() * 2, [(6, 16)]),
    "attention": (lambda q, k: _attend(q, k, k, is_causal=True), [(1, 2, 16, 32)] * 2),
    "masked": (lambda q, m: _attend(q, q, q, m > -1), [(1, 2, 16, 32), (16, 16)]),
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


def details_of(devices: Sequence[DeviceInfo]) -> dict[str, str]:
    """What a bug report needs."""
    details = {"system": platform.platform(), "python": platform.python_version()}
    details |= versions()
    for device in devices:
        if device.available:
            details |= open_device(device.name, read_options()).details()
    return details


def check_device(device: DeviceInfo) -> list[Check]:
    opened = open_device(device.name, read_options())
    tolerance = CPU_TOLERANCE if device.mode == "cpu" else NPU_TOLERANCE
    checks = []
    for op, case in (CASES | MORE_CASES if opened.needs_selftest else CASES).items():
        start = time.perf_counter()
        error: float | None
        try:
            error, problem = _check(case, device.name, tolerance)
        except Exception as failure:  # whatever breaks is this command's finding
            error, problem = None, f"{type(failure).__name__}: {failure}"
        seconds = time.perf_counter() - start
        checks.append(
            Check(device.name, device.mode, op, not problem, error, tolerance, seconds, problem)
        )
    opened.note_selftest(all(check.passed for check in checks))
    return checks


@torch.no_grad()
def _check(case: Case, device: str, tolerance: float) -> tuple[float | None, str | None]:
    function, shapes = case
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
