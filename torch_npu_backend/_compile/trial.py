"""The trial of a new NPU program: its answers must be PyTorch's before any of them is used.

A table of a vendor's faults is never complete, so this knows none of them, and no device by name.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import fx

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.layout import Layout
from torch_npu_backend._base.quantized_ops import QUANTIZE
from torch_npu_backend._base.tracing import rehearsal
from torch_npu_backend._devices.contract import Declined, Device, Executable, Fault, Rejected
from torch_npu_backend._frontend import digits
from torch_npu_backend._frontend.expressions import spec_of
from torch_npu_backend._frontend.lower import SCALAR_DTYPES
from torch_npu_backend._frontend.nodes import TORCH_DTYPES, tensors_of, value_of
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement
from torch_npu_backend._frontend.regions import run_eagerly, written_inputs
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._run import agreement, noise
from torch_npu_backend._run.replay import Replay, answers_of, copied, record_replay

Tensors = Sequence[torch.Tensor]


class Wrong(Rejected):
    """A program gave a wrong answer, or crashed, in its trial."""


class Undecided(Exception):
    """For every input that was tried, the device declined or eager raised."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(message)
        self.origin = origin  # of the op whose values left the device's range


@dataclass(frozen=True)
class Trials:
    """How the programs of one ATen graph are tried."""

    samples: Samples
    runs: bool = True  # whether this machine can run them
    needs_replay: bool = False  # whether another machine must be able to repeat each trial


@dataclass
class Trial:
    region: Region
    placement: Placement
    device: Device
    trials: Trials
    loaded: Executable | None = None  # the program that passed, if it was tried in this process

    def is_settled(self, artifact: Artifact) -> bool:
        return ("replay" if self.trials.needs_replay else "passed_on") in artifact.manifest

    def verdict(self, artifact: Artifact) -> dict[str, Any]:
        """What to add to the manifest. Raises `Wrong` or `Undecided` unless the program passes."""
        with _as_traced(), rehearsal():
            program = self.device.load_apart(artifact) if self.trials.runs else None
            replay = self._decide(program)
        self.loaded = None if self.device.loads_apart else program
        passed = {"passed_on": self.device.identity()} if program else {}
        return passed | ({"replay": asdict(replay)} if replay else {})

    def _decide(self, program: Executable | None) -> Replay | None:
        given = list(map(self._given, self.region.inputs))
        little = list(map(noise.proves_little, given))
        first: Undecided | None = None
        try:
            self._compare(program, given)
        except Undecided as undecided:
            first = undecided
        is_proven = program is not None and not first and not any(little)
        if is_proven and not self.trials.needs_replay:
            return None
        # Noise replaces every input if the call decided nothing, or if a replay is needed.
        replaced = [True] * len(given) if first or self.trials.needs_replay else little
        for attempt in range(noise.ATTEMPTS):
            recipes = [noise.noise_like(x, attempt) for x in given]
            inputs = [
                recipes[at].tensor(Layout.like(x), seed=at) if replaced[at] else x
                for at, x in enumerate(given)
            ]
            try:
                answers = self._compare(program, inputs)
            except Undecided as undecided:
                last = undecided
            except Wrong as wrong:
                if not is_proven:
                    raise
                last = Undecided(str(wrong))  # noise may be harder on a model than its own data
            else:
                if not self.trials.needs_replay:
                    return None
                return record_replay(recipes, answers, self._tolerance())
        if first or self.trials.needs_replay or all(little):
            raise first or last
        return None

    def _given(self, node: fx.Node) -> torch.Tensor:
        """The call's own value, or else zeros, which noise then replaces."""
        value = self.trials.samples.value(node)
        if dtype := SCALAR_DTYPES.get(type(value_of(node))):
            return torch.tensor(value or 0, dtype=TORCH_DTYPES[dtype], device="cpu")
        layout = spec_of(value_of(node)).layout({})
        fits = isinstance(value, torch.Tensor) and value.shape == layout.shape
        zeros = torch.zeros((), dtype=layout.dtype, device="cpu").expand(layout.shape)
        return layout.conform(value.detach() if fits else zeros)

    def _compare(self, program: Executable | None, inputs: Tensors) -> list[torch.Tensor]:
        """Eager's outputs, and then the inputs that it has written to."""
        written = written_inputs(self.region)
        copies = copied(inputs, written)
        try:
            outputs = run_eagerly(self.region, self.placement, copies, {}, writes=True)
        except (IndexError, RuntimeError) as error:
            raise Undecided(f"PyTorch raised {type(error).__name__}") from error
        wanted = [*outputs, *(copies[position] for position in written)]
        if program is None:
            return wanted
        layouts = [spec_of(value_of(node)).layout({}) for node in self.region.outputs]
        try:
            answers = answers_of(program, inputs, layouts, written)
        except Declined as declined:
            raise Undecided(str(declined), declined.origin) from None
        except Fault as fault:
            raise Wrong(f"in its trial {fault}, where eager raises nothing") from None
        except Rejected as rejected:
            raise Wrong(f"in its trial {rejected}", rejected.lasting) from None
        tolerance = self._tolerance()
        for got, want in zip(answers, wanted, strict=True):
            if breach := tolerance.breach(got, want):
                raise Wrong(f"in its trial the device gave a wrong answer, {breach}")
        return wanted

    def _tolerance(self) -> agreement.Tolerance:
        nodes = self.region.nodes
        types = {t.dtype for node in (*nodes, *self.region.inputs) for t in tensors_of(node)}
        if torch.bfloat16 in types or any(node.target is QUANTIZE for node in nodes):
            share = agreement.COARSE_TOLERANCE
        elif torch.float16 in types or self.device.narrows():
            share = agreement.HALF_TOLERANCE
        else:
            share = agreement.FULL_TOLERANCE
        return agreement.Tolerance(share, any(map(digits.is_step, nodes)))


@contextlib.contextmanager
def _as_traced() -> Iterator[None]:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield
