"""Telling the user of the ops that leave the device."""

from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._base.report import Fallback
from torch_npu_backend._devices.contract import DeviceInfo
from torch_npu_backend._frontend.nodes import origin_of
from torch_npu_backend._frontend.placement import KEEPS_STATE, Placement


def list_fallbacks(placement: Placement, device: DeviceInfo, allowed: bool) -> list[Fallback]:
    """Raises if there are some, and they are not `allowed`."""
    fallbacks = [Fallback.of(origin_of(node), why) for node, why in placement.reasons.items()]
    # State lives in the CPU's memory, so its update is no op that the device failed to take.
    if not allowed and (refused := [f for f in fallbacks if f.reason != KEEPS_STATE]):
        listed = "".join(f"\n  {f.place()}: {f.reason}" for f in refused[:10])
        raise UnsupportedError(
            f"fallback=False, but {len(refused)} op(s) can't run on {device.name}:{listed}"
        )
    if fallbacks and device.name == DEFAULT and not device.available:
        warn_once(device.name, f"PyTorch will run everything, because {device.reason}")
    return fallbacks
