"""The names of the devices, and where their classes are. It imports none of them."""

from __future__ import annotations

import functools
from importlib.metadata import EntryPoint, entry_points

GROUP = "torch_npu_backend.devices"
DEFAULT = "host"
BUILT_IN = {
    DEFAULT: "torch_npu_backend._devices.host.device:HostDevice",
    "hexagon": "torch_npu_backend._devices.hexagon.device:HexagonDevice",
    "ascend": "torch_npu_backend._devices.ascend.device:AscendDevice",
    "harmony": "torch_npu_backend._devices.harmony.device:HarmonyDevice",
}


@functools.cache
def device_entry_points() -> dict[str, EntryPoint]:
    added = {point.name.lower(): point for point in entry_points(group=GROUP)}
    return {name: EntryPoint(name, path, GROUP) for name, path in BUILT_IN.items()} | added


def device_names() -> list[str]:
    return list(device_entry_points())
