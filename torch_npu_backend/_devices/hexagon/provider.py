"""What to build for and run on: hardware or the emulator, the chip, and the vendor's settings."""

import functools
import importlib.metadata
import importlib.util
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from torch_npu_backend._base.errors import OptionError
from torch_npu_backend._base.options import Options, nearest
from torch_npu_backend._devices.contract import DeviceInfo
from torch_npu_backend._devices.hexagon import vendor

MODULES = ("onnxruntime_qnn", "onnxruntime", "onnx")
NO_EXTRA = 'it needs the hexagon extra: pip install "torch-npu-backend[hexagon]"'
NO_LIBRARIES = "Qualcomm's libraries don't load"

# The vendor's number for each chip. It takes an unknown one without complaint, so we must not.
CHIPS: dict[str, tuple[int, str | None]] = {
    "SM8450": (36, "8 Gen 1"),
    "SM8550": (43, "8 Gen 2"),
    "SM8650": (57, "8 Gen 3"),
    "SM8750": (69, "8 Elite"),
    "SM8850": (87, "8 Elite Gen 5"),
    "SC8380XP": (60, "X Elite"),
    "SC8480XP": (88, "X2 Elite"),
    "QCS8300": (82, None),
    "QCS8550": (66, None),
    "QCS9100": (77, None),
}
WITHOUT_FLOAT16 = ("QCS6490", "SC8280X", "SC8280XP")
# With no chip the emulator would compute in float32, and hide what float16 does to a model.
EMULATED_CHIP = "SM8650"

POWER_MODES = {"low": "power_saver", "normal": "balanced", "high": "burst"}
TUNED = {"htp_graph_finalization_optimization_mode": "3"}


@dataclass(frozen=True)
class Provider:
    """How to open Qualcomm's execution provider for ONNX Runtime."""

    kind: str  # of its device
    settings: dict[str, str]


def discover() -> DeviceInfo:
    """Loads no vendor library on a machine that can't have the NPU."""
    arm = platform.machine().lower() in ("arm64", "aarch64")
    reason: str | None
    if sys.platform != "linux" and not (arm and sys.platform == "win32"):
        reason = "it needs Windows or Linux on a Snapdragon, or x86-64 Linux for the emulator"
    elif not all(map(importlib.util.find_spec, MODULES)):
        reason = NO_EXTRA
    else:
        reason = _why_no_hardware() if arm else None
    return DeviceInfo("hexagon", reason is None, "hardware" if arm else "emulator", reason)


def _why_no_hardware() -> str | None:
    try:
        found = vendor.provider_devices("NPU")
    except Exception as error:  # ONNX Runtime's errors have no narrower base
        return f"{NO_LIBRARIES} ({error}); reinstall onnxruntime-qnn"
    return None if found else "no Hexagon NPU was found; check that Qualcomm's driver is installed"


def choose_provider(options: Options, mode: str) -> Provider:
    hardware = mode == "hardware"
    settings = {}
    if chip := options.soc or (None if hardware else EMULATED_CHIP):
        settings["soc_model"] = str(CHIPS[chip_name(chip)][0])
    if options.power != "default":
        settings["htp_performance_mode"] = POWER_MODES[options.power]
    if options.priority != "default":
        settings["qnn_context_priority"] = options.priority
    if options.tune:
        settings |= TUNED
    if options.op_packages:
        settings["op_packages"] = ",".join(map(_with_absolute_path, options.op_packages))
    return Provider("NPU" if hardware else "CPU", settings)


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower())).removeprefix("snapdragon")


SPELLINGS = {
    _plain(spelling): name
    for name, (number, product) in CHIPS.items()
    for spelling in (name, product or name, str(number))
}


def chip_name(chip: str) -> str:
    if name := SPELLINGS.get(_plain(chip)):
        return name
    if _plain(chip).upper() in WITHOUT_FLOAT16:
        raise OptionError(f"bad value {chip!r} for option 'soc': that chip's NPU has no float16")
    known = ", ".join(f"{name} ({also})" if also else name for name, (_, also) in CHIPS.items())
    raise OptionError(
        f"bad value {chip!r} for option 'soc': did you mean {nearest(chip.upper(), CHIPS)!r}? "
        f"Choose from {known}"
    )


def package_library(package: str) -> Path:
    return _split_package(package)[1]


def _with_absolute_path(package: str) -> str:
    """The compiler works in another folder."""
    op_type, library, rest = _split_package(package)
    return ":".join([op_type, str(library.absolute()), *rest])


def _split_package(package: str) -> tuple[str, Path, list[str]]:
    """The parts of OpType:Path:Symbol[:Target]. On Windows the path has a colon of its own."""
    op_type, *fields = package.split(":")
    for end in (-1, -2):
        if fields[:end] and (path := Path(":".join(fields[:end]))).is_file():
            return op_type, path, fields[end:]
    raise OptionError(
        f"bad value {package!r} for option 'op_packages': "
        "it must be OpType:Path:Symbol[:Target], where Path is an existing library"
    )


@functools.cache
def vendor_versions() -> str:
    names = ("onnxruntime-qnn", "onnxruntime")
    return " ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


def detected_chip() -> str:
    """What tells this machine's NPU from another's, for a cache folder that both use."""
    found = [entry.device for entry in vendor.provider_devices("NPU")]
    chip = Path("/sys/devices/soc0/soc_id")
    name = chip.read_text().strip() if chip.is_file() else platform.processor()
    return repr([name, *((device.vendor_id, device.device_id) for device in found)])
