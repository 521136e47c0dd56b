"""What the report says of a program that did not pass its trial in the usual way."""

from typing import Any

from torch_npu_backend._compile.attempts import GIVEN_UP
from torch_npu_backend._compile.trial import EXCUSED
from torch_npu_backend._devices.contract import HEADROOM


def remarks_on(manifest: dict[str, Any]) -> list[tuple[str, str]]:
    """Each with the field of `Report` that lists it."""
    sources = (origin["source"] for origin in manifest["origins"])
    region = next((f"the region at {at}" for at in sources if at != "unknown"), "the region")
    remarks = [
        ("careful", f"{region} doesn't use the NPU's own {name}, since with it {why}")
        for name, why in manifest.get(GIVEN_UP, {}).items()
    ]
    if EXCUSED in manifest:
        text = (
            f"{region} was {manifest[EXCUSED]:.0%} off on the inputs that it was built for, where "
            "rounding moves eager's own answer as far"
        )
        remarks.append(("sensitive", text))
    if "guarded" in manifest:
        remarks.append(("guarded", f"{region} has a guarded lowering, since {manifest['guarded']}"))
    if manifest.get(HEADROOM):
        text = (
            f"{manifest['overflowed'] or 'a value'} overflowed, so the values that lead to its "
            f"region's norms are computed {2 ** manifest[HEADROOM]} times smaller"
        )
        remarks.append(("rescaled", text))
    return remarks
