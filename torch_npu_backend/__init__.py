"""A `torch.compile` backend for NPUs. The names in `__all__` are public; the modules are not."""

from torch_npu_backend.backend import backend
from torch_npu_backend.discovery import devices
from torch_npu_backend.errors import (
    CompileError,
    DeviceError,
    NpuError,
    OptionError,
    PackageError,
    UnsupportedError,
)
from torch_npu_backend.frontend.ops.custom import custom_kernel
from torch_npu_backend.packages.export import export
from torch_npu_backend.packages.load import load
from torch_npu_backend.quantization.quantize import quantize
from torch_npu_backend.report import report
from torch_npu_backend.runtime.float_status import clear_float_status, float_status
from torch_npu_backend.runtime.refresh import refresh_weights
from torch_npu_backend.tools.compare import compare
from torch_npu_backend.tools.profiler import profile

__all__ = [
    "CompileError",
    "DeviceError",
    "NpuError",
    "OptionError",
    "PackageError",
    "UnsupportedError",
    "backend",
    "clear_float_status",
    "compare",
    "custom_kernel",
    "devices",
    "export",
    "float_status",
    "load",
    "profile",
    "quantize",
    "refresh_weights",
    "report",
]


def __dir__() -> list[str]:
    return __all__
