"""A loaded context binary, and the casts and checks at its boundary."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from npu_codegen.render.onnx.ranges import LARGEST_HALF, Limits, clamp_mask, has_subnormals
from npu_codegen.render.onnx.support import SMALLEST_NORMAL
from torch_npu_backend._artifacts.format import Artifact
from torch_npu_backend._devices.contract import Declined, Fault, declining
from torch_npu_backend._devices.hexagon.session import Session
from torch_npu_backend._devices.hexagon.target import Target
from torch_npu_backend._runtime import tracing


class HexagonExecutable:
    def __init__(self, artifact: Artifact, target: Target) -> None:
        manifest = artifact.manifest
        self._inputs = [
            (position, port, Limits(**port["limits"]))
            for position, port in enumerate(manifest["inputs"])
            if port
        ]
        self._results, self._checks = manifest["results"], manifest["checks"]
        self._updates = manifest["updates"]
        mode = "hardware" if target.kind == "NPU" else "emulator"
        self._span = functools.partial(
            tracing.span, "aicore", "qnn_graph", manifest["origins"], mode=mode
        )
        self._session = Session(artifact.files, target)

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return 0  # the vendor's runtime plans its own, and doesn't say how much

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        with tracing.span("copy", "inputs", bytes_moved=sum(x.nbytes for x in inputs)):
            feeds = {
                port["name"]: _admitted(inputs[position], limits, port)
                for position, port, limits in self._inputs
            }
        with self._span():
            arrays = self._session.run(self._results + self._checks, feeds)
        results = [torch.from_numpy(array) for array in arrays[: len(self._results)]]
        if any(excess.any() for excess in arrays[len(results) :]):
            raise Fault("an index is out of range", IndexError)
        targets = [*outputs, *(inputs[position] for position in self._updates)]
        with tracing.span("copy", "outputs", bytes_moved=sum(x.nbytes for x in targets)):
            for position, result in enumerate(results if declining.get() else ()):
                if result.is_floating_point() and not _largest(result) < LARGEST_HALF:
                    raise Declined("a result is NaN or beyond float16's range", position)
            for target, result in zip(targets, results, strict=True):
                target.detach().copy_(result.view(target.shape))


def _admitted(tensor: torch.Tensor, limits: Limits, port: dict[str, Any]) -> np.ndarray:
    """`tensor` as the NPU takes it. Raises `Declined` if that would change its meaning."""
    tensor = tensor.detach()
    if tensor.is_floating_point() and limits.is_mask:
        tensor = torch.from_numpy(clamp_mask(tensor.float().numpy()))
    if declining.get():
        _require_in_range(tensor, limits)
    narrowed = tensor.to(getattr(torch, port["dtype"]), memory_format=torch.contiguous_format)
    return narrowed.contiguous().view(port["shape"]).numpy()


def _require_in_range(tensor: torch.Tensor, limits: Limits) -> None:
    if tensor.is_floating_point():
        largest = _largest(tensor)
        if not largest <= limits.largest:
            raise Declined("an input is NaN or beyond float16's range")
        if tensor.dtype is not torch.float16 and (
            0 < largest < SMALLEST_NORMAL
            or (limits.is_divisor and has_subnormals(tensor.float().numpy()))
        ):
            raise Declined("an input is too small for float16")
    elif tensor.dtype is not torch.bool and _largest(tensor) > limits.largest:
        raise Declined("an integer input is too large for the NPU's int32 and float16 arithmetic")


def _largest(tensor: torch.Tensor) -> float:
    """In magnitude; NaN if there is one."""
    low, high = torch.aminmax(tensor)
    return max(high.item(), -low.item())
