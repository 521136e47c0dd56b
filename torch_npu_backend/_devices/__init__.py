"""Finding devices, and choosing one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch_npu_backend._base.errors import DeviceError, OptionError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.registry import BUILT_IN, DEFAULT, device_entry_points, device_names
from torch_npu_backend._devices.unloadable import Unloadable

if TYPE_CHECKING:
    from torch_npu_backend._base.options import Options
    from torch_npu_backend._devices.contract import Device


def open_device(name: str, options: Options) -> Device:
    try:
        device_class = device_entry_points()[name].load()
    except Exception as error:  # importing another package's code can raise anything
        if name in BUILT_IN:
            raise
        return Unloadable(options, name, error)
    return device_class(options)


def choose_device(options: Options, to_export: bool = False) -> Device:
    device = _find_device(options, to_export)
    name = device.info().name
    for option in device.check_options():
        warn_once(f"{name} {option}", f"the {name} device ignores the option {option!r}")
    return device


def _find_device(options: Options, to_export: bool) -> Device:
    """`auto` takes working NPU hardware, else the default, and never an emulator."""
    name, _, index = options.device.partition(":")
    if name == "auto":
        for other in device_names():
            if device := _working_hardware(other, options, to_export):
                return device
        name = DEFAULT
    if int(index or 0) != 0:
        raise DeviceError(f"there is no {name}:{index}; the only {name} device has index 0")
    device = open_device(name, options)
    if to_export:
        if reason := device.why_no_build():
            raise DeviceError(f"nothing can be built for {name}: {reason}")
    # Without its tools, the default device leaves the work to PyTorch. Others were asked for.
    elif name != DEFAULT and not device.info().available:
        raise DeviceError(f"the {name} device is unavailable: {device.info().reason}")
    return device


def _working_hardware(name: str, options: Options, to_export: bool) -> Device | None:
    """A device that is broken earns a warning. One that is merely absent doesn't."""
    try:
        device = open_device(name, options)
        trusted = not device.needs_selftest or device.has_passed_selftest()
        if not trusted or device.info().mode != "hardware":
            return None
        # A package for a named chip need not run on this one.
        problem = None if to_export and options.soc else device.why_broken()
        if problem is None:
            return device if device.info().available else None
    except OptionError:
        raise
    except Exception as error:  # a vendor's code, or another package's, can raise anything
        problem = f"looking for it raised {error!r}"
    warn_once(f"{name} is broken", f'device="auto" passes over {name}, because {problem}')
    return None
