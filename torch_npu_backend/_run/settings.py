"""The options that a package is loaded with, and the devices that it needs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch_npu_backend._base.errors import DeviceError, OptionError, PackageError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.options import Options, read_options
from torch_npu_backend._base.registry import DEFAULT, device_names
from torch_npu_backend._devices import open_device
from torch_npu_backend._devices.contract import Device
from torch_npu_backend._run.manifest import Manifest

# The options that a package keeps, because a device reads them when it loads a program.
KEPT_OPTIONS = ("soc", "power", "priority", "bandwidth", "op_packages")
LOAD_OPTIONS = (*KEPT_OPTIONS, "device", "tune", "cache_dir", "cache_max_bytes")


def warn_of_build_options(given: Options) -> None:
    for name in given.changed(*(field.name for field in dataclasses.fields(given))):
        if name not in LOAD_OPTIONS:
            warn_once(f"load {name}", f"npu.load ignores the option {name!r}")


def warn_of_ignored_options(name: str, device: Device) -> None:
    for option in device.check_options():
        if option in LOAD_OPTIONS:
            warn_once(f"{name} {option}", f"the {name} device ignores the option {option!r}")


def package_options(manifest: Manifest, given: Mapping[str, Any]) -> Options:
    """`given` wins over what was set at export, and that over the environment."""
    built, name = manifest.options, manifest.device
    # The environment's device and chip are for what is compiled here.
    kept = {key: built[key] for key in read_options(built, environment={}).changed(*built)}
    options = read_options({"device": "auto", "soc": None, **kept, **given})
    options = dataclasses.replace(options, check_overflow=False, soc=options.soc or built["soc"])
    if options.device.partition(":")[0] not in ("auto", name):
        raise OptionError(f"the package was built for the device {name}, not {options.device}")
    if built["soc"] and not _is_same_chip(name, options, built["soc"]):
        raise OptionError(f"the package was built for the soc {built['soc']}, not {options.soc}")
    return options


def _is_same_chip(name: str, options: Options, soc: str) -> bool:
    """Only a device knows the spellings of its chips, and all of them give it one identity."""
    if options.soc == soc:
        return True
    asked, built = (
        open_installed(name, options),
        open_installed(name, dataclasses.replace(options, soc=soc)),
    )
    # Without its tools a device has no identity. Opening it for use will say what is missing.
    return bool(asked.why_no_build()) or asked.identity() == built.identity()


def open_for_use(name: str, options: Options) -> Device:
    device = open_installed(name, options)
    # All that the default device can lack is a compiler, and a built program needs none.
    if name != DEFAULT and not device.info().available:
        raise DeviceError(
            f"the package is for {name}, which is unavailable: {device.info().reason}"
        )
    return device


def open_installed(name: str, options: Options) -> Device:
    if name not in device_names():
        raise PackageError(f"it is for the device {name!r}, which is not installed")
    return open_device(name, options)
