"""A `torch.compile` backend for NPUs. The names in `__all__` are all that is public."""

from torch_npu_backend._api.backend import backend
from torch_npu_backend._api.compare import compare
from torch_npu_backend._api.discovery import devices
from torch_npu_backend._api.export import export
from torch_npu_backend._api.load import load
from torch_npu_backend._api.profiler import profile
from torch_npu_backend._api.quantization.quantize import quantize
from torch_npu_backend._base.errors import (
    CompileError,
    DeviceError,
    NpuError,
    OptionError,
    PackageError,
    UnsupportedError,
)
from torch_npu_backend._base.float_status import clear_float_status, float_status
from torch_npu_backend._base.refresh import refresh_weights
from torch_npu_backend._base.report import report
from torch_npu_backend._frontend.ops.custom import custom_kernel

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
