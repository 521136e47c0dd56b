"""A `torch.compile` backend for NPUs. The names in `__all__` are public; the modules are not."""

from torch_npu_backend.backend import backend
from torch_npu_backend.discovery import devices
from torch_npu_backend.errors import (
    CompileError,
    DeviceError,
    NpuError,
    OptionError,
    UnsupportedError,
)
from torch_npu_backend.frontend.ops.custom import custom_kernel
from torch_npu_backend.report import report
from torch_npu_backend.runtime.specialize import refresh_weights

__all__ = [
    "CompileError",
    "DeviceError",
    "NpuError",
    "OptionError",
    "UnsupportedError",
    "backend",
    "custom_kernel",
    "devices",
    "refresh_weights",
    "report",
]
