"""A `torch.compile` backend for NPUs. The names in `__all__` are all that is public."""

from torch_npu_backend._backend import backend
from torch_npu_backend._discovery import devices
from torch_npu_backend._errors import (
    CompileError,
    DeviceError,
    NpuError,
    OptionError,
    PackageError,
    UnsupportedError,
)
from torch_npu_backend._frontend.ops.custom import custom_kernel
from torch_npu_backend._packages.export import export
from torch_npu_backend._packages.load import load
from torch_npu_backend._quantization.quantize import quantize
from torch_npu_backend._report import report
from torch_npu_backend._runtime.float_status import clear_float_status, float_status
from torch_npu_backend._runtime.refresh import refresh_weights
from torch_npu_backend._tools.compare import compare
from torch_npu_backend._tools.profiler import profile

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
