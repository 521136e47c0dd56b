"""A trial that a package carries. It has no CPU copy of its regions, so it keeps the recipes of
seeded inputs, and a sample of PyTorch's answers to them."""

import hashlib
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.layout import Layout
from torch_npu_backend._base.tracing import rehearsal
from torch_npu_backend._devices.contract import Declined, Device, Executable, Fault, Rejected
from torch_npu_backend._run.agreement import Tolerance, magnitudes
from torch_npu_backend._run.noise import Noise
from torch_npu_backend._run.padding import with_padding
from torch_npu_backend._run.typed_json import from_json

SAMPLED, LEAST_SAMPLED = 4096, 32  # values of all the answers together, and of each


@dataclass(frozen=True)
class Replay:
    inputs: list[Noise]
    # The shape and strides of each input and then each output, and the sizes that those have.
    layouts: list[list[list[int]]]
    sizes: list[int]
    answers: list[list[float]]
    scales: list[float]
    tolerance: Tolerance


def record_replay(
    inputs: list[Noise],
    layouts: Sequence[Layout],
    sizes: list[int],
    answers: Sequence[torch.Tensor],
    tolerance: Tolerance,
) -> Replay:
    count = max(SAMPLED // max(len(answers), 1), LEAST_SAMPLED)
    scales = [magnitudes(x.float()).max().item() if x.numel() else 0 for x in answers]
    stored = [[list(layout.shape), list(layout.strides)] for layout in layouts]
    return Replay(
        inputs, stored, sizes, [_numbers(_sample(x, count)) for x in answers], scales, tolerance
    )


def _numbers(values: torch.Tensor) -> list[float]:
    """Nine digits hold any float32, in little more than half the text of a float64."""
    if not values.is_floating_point() or values.dtype is torch.float64:
        return values.tolist()
    return [float(f"{value:.9g}") for value in values.tolist()]


def _sample(answer: torch.Tensor, count: int) -> torch.Tensor:
    if answer.numel() <= count:
        return answer.flatten()
    return answer.flatten()[np.random.RandomState(0).randint(0, answer.numel(), count, np.int64)]


def copied(inputs: Sequence[torch.Tensor], written: Sequence[int]) -> list[torch.Tensor]:
    """With a copy, in the same strides, of each that will be written to."""
    return [
        Layout.like(x).allocate().copy_(x) if position in written else x
        for position, x in enumerate(inputs)
    ]


def answers_of(
    program: Executable,
    inputs: Sequence[torch.Tensor],
    layouts: Sequence[Layout],
    sizes: Sequence[int],
    written: Sequence[int],
) -> list[torch.Tensor]:
    """The outputs, and then copies of the inputs that it has written to."""
    copies, outputs = copied(inputs, written), [layout.allocate() for layout in layouts]
    program(copies, outputs, sizes)
    return [*outputs, *(copies[position] for position in written)]


def tried_here(device: Device, artifact: Artifact) -> Executable:
    """A package's program. A verdict stands only for the chip and the tools that it was made on."""
    manifest = artifact.manifest
    if "replay" not in manifest or manifest.get("passed_on") == device.identity():
        return _loaded(device, artifact)
    digests = [hashlib.sha256(data).hexdigest() for data in artifact.files.values()]
    key = cache_key(device.identity(), "trial", json.dumps(manifest["replay"]), *digests)
    has_passed = device.options.cache.get(key)
    return _loaded(device, artifact) if has_passed else Untried(device, artifact, key)


def _loaded(device: Device, artifact: Artifact) -> Executable:
    return with_padding(device.load(artifact), artifact.manifest)


class Untried:
    """Repeats the trial at the first call, and loads the program into this process if it passes."""

    def __init__(self, device: Device, artifact: Artifact, key: str) -> None:
        self._device, self._artifact, self._key = device, artifact, key
        self._replay = from_json(Replay, artifact.manifest["replay"])
        self._apart = with_padding(device.load_apart(artifact), artifact.manifest)
        self._program: Executable | None = None
        self._lock = threading.Lock()

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self._apart.workspace_bytes(sizes)

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        if self._program is None:
            with self._lock:
                self._program = self._program or self._tried(inputs, outputs)
        self._program(inputs, outputs, sizes)

    def _tried(self, like: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Executable:
        device, replay = self._device, self._replay
        layouts = [
            Layout(tuple(shape), tuple(strides), x.dtype)
            for (shape, strides), x in zip(replay.layouts, (*like, *outputs), strict=True)
        ]
        inputs = [recipe.tensor(layouts[at], seed=at) for at, recipe in enumerate(replay.inputs)]
        written = self._artifact.manifest["updates"]
        try:
            with rehearsal():
                answers = answers_of(
                    self._apart, inputs, layouts[len(like) :], replay.sizes, written
                )
            problem = self._breach(answers)
        except (Declined, Fault, Rejected) as error:
            problem = str(error)
        if problem:
            raise DeviceError(
                f"a program of the package fails its trial on this {device.info().name}: "
                f"{problem}. Export the model here, with no soc, so that the trial finds the op"
            )
        device.options.cache.put(self._key, Artifact({}, {}))
        if device.loads_apart:
            self._apart = _loaded(device, self._artifact)
        return self._apart

    def _breach(self, answers: Sequence[torch.Tensor]) -> str:
        replay = self._replay
        for got, values, scale in zip(answers, replay.answers, replay.scales, strict=True):
            want = torch.tensor(values, dtype=got.dtype, device="cpu")
            if breach := replay.tolerance.breach(_sample(got, len(values)), want, scale):
                return f"it gave a wrong answer, {breach}"
        return ""
