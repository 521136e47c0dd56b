"""The list of devices that users see."""

from torch_npu_backend.devices import device_names, open_device
from torch_npu_backend.devices.contract import DeviceInfo
from torch_npu_backend.options import read_options


def devices() -> list[DeviceInfo]:
    """The known devices, each with `name`, `available`, `mode`, and `reason` if unavailable."""
    options = read_options()
    return [open_device(name, options).info() for name in device_names()]
