"""The errors of this package. What eager raises, such as a bad index, keeps eager's type."""


class NpuError(Exception):
    """The base of all our errors."""


class OptionError(NpuError, ValueError):
    """An unknown option, or a bad value."""


class UnsupportedError(NpuError):
    """An op would leave the device, and `fallback` is off."""


class CompileError(NpuError):
    """A program could not be built."""


class DeviceError(NpuError):
    """A device is missing, or failed while loading or running a program."""


class PackageError(NpuError):
    """A package can't be written, or is missing, damaged, foreign or too new."""


# Tracebacks and pickles then give the public name.
for _error in (NpuError, *NpuError.__subclasses__()):
    _error.__module__ = "torch_npu_backend"
