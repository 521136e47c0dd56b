"""Finds out whether an NPU that is listed really builds and runs a float16 program."""

import numpy as np

from torch_npu_backend._base.artifact import Artifact, Data
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._devices.contract import Declined, Rejected
from torch_npu_backend._devices.hexagon import child, processes, vendor
from torch_npu_backend._devices.hexagon.provider import Provider
from torch_npu_backend._devices.hexagon.scratch import scratch_folder
from torch_npu_backend._devices.hexagon.session import Session

X = np.arange(8, dtype=np.float16).reshape(1, 8)

_findings: dict[str, str | None] = {}


def why_broken(provider: Provider, identity: str, cache: Cache) -> str | None:
    """Found once in a process. A failure is never stored: the user may yet repair its cause."""
    key = cache_key(identity, "probe", repr(provider))
    if key not in _findings:
        try:
            _probe(provider, key, cache)
            _findings[key] = None
        except (Rejected, Declined, DeviceError, OSError) as error:
            _findings[key] = f"adding two float16 tensors fails: {error}"
    return _findings[key]


def _probe(provider: Provider, key: str, cache: Cache) -> None:
    if not (artifact := cache.get(key)):
        artifact = Artifact({}, _build(provider))
        _check(child.run_once(artifact.files, provider, ["y"], {"x": X}))
        cache.put(key, artifact)
    # It has run in a child without a crash. The driver or our rights may have changed since.
    _check(Session(artifact.files, provider).run(["y"], {"x": X}))


def _check(results: list[np.ndarray]) -> None:
    if not np.array_equal(results[0], X + X):
        raise DeviceError("the sum is wrong")


def _build(provider: Provider) -> dict[str, Data]:
    processes.start_early(provider)
    from npu_codegen.formats.onnx import Port, Writer  # onnx takes a second to import

    x, y = (Port(name, X.dtype.name, X.shape) for name in "xy")
    with scratch_folder() as folder:
        path = folder / vendor.MODEL
        writer = Writer(path)
        writer.output(writer.node("Add", ["x", "x"], {}), y)
        writer.save([x], [y])
        try:
            return child.compiled(path, provider)
        except Rejected as rejected:
            if not rejected.lasting:
                raise
            raise DeviceError(f"{rejected}. Chips with Hexagon v68 have no float16") from None
