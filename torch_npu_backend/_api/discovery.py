"""The list of devices that users see."""

import sys
from importlib.metadata import entry_points

from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.options import read_options
from torch_npu_backend._base.registry import device_names
from torch_npu_backend._devices import open_device
from torch_npu_backend._devices.contract import DeviceInfo


def devices() -> list[DeviceInfo]:
    """The known devices, each with `name`, `available`, `mode`, and `reason` if unavailable."""
    if clash := name_clash():
        warn_once("name clash", clash)
    return device_infos()


def device_infos() -> list[DeviceInfo]:
    options = read_options()
    return [open_device(name, options).info() for name in device_names()]


def name_clash() -> str | None:
    """Advice, if another package claims the backend name "npu", as Huawei's torch_npu does."""
    claims = entry_points(group="torch_dynamo_backends", name="npu")
    owners = {claim.module.partition(".")[0] for claim in claims}
    owners |= sys.modules.keys() & {"torch_npu"}  # its older releases register on import
    if others := sorted(owners - {"torch_npu_backend"}):
        return f'{others[0]} owns the backend name "npu" here: use backend="torch_npu_backend"'
    return None
