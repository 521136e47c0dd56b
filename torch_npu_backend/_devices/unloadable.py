"""Stands in for another package's device that can't be imported, so that the rest still work."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from npu_codegen.targets.target import Target
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._devices.contract import Device, DeviceInfo

if TYPE_CHECKING:
    from torch_npu_backend._base.options import Options


class Unloadable(Device):
    target = Target()

    def __init__(self, options: Options, name: str, error: Exception) -> None:
        super().__init__(options)
        self._info = DeviceInfo(name, False, "hardware", f"importing it raised {error!r}")

    def info(self) -> DeviceInfo:
        return self._info

    def why_broken(self) -> str | None:
        return self._info.reason

    def _raise(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DeviceError(f"the {self._info.name} device is unavailable: {self._info.reason}")

    check_options = identity = refusal = build = load = _raise
