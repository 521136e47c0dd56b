"""A `torch.compile` backend for NPUs. The names in `__all__` are all that is public."""

import importlib as _importlib
import typing as _typing

from torch_npu_backend._api.discovery import devices
from torch_npu_backend._api.load import load
from torch_npu_backend._base import carrying as _carrying  # noqa: F401, it registers itself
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

# These bring in the compiler, which a process that only loads packages never needs.
_IMPORTED_ON_USE = {
    "backend": "_api.backend",
    "compare": "_api.compare",
    "estimate": "_api.estimate",
    "export": "_api.export",
    "profile": "_api.profiler",
    "quantize": "_api.quantization.quantize",
    "custom_kernel": "_frontend.ops.custom",
}

if _typing.TYPE_CHECKING:
    from torch_npu_backend._api.backend import backend
    from torch_npu_backend._api.compare import compare
    from torch_npu_backend._api.estimate import estimate
    from torch_npu_backend._api.export import export
    from torch_npu_backend._api.profiler import profile
    from torch_npu_backend._api.quantization.quantize import quantize
    from torch_npu_backend._frontend.ops.custom import custom_kernel
else:

    def __getattr__(name):
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__():
        return sorted({*globals(), *_IMPORTED_ON_USE})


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
    "estimate",
    "export",
    "float_status",
    "load",
    "profile",
    "quantize",
    "refresh_weights",
    "report",
]
