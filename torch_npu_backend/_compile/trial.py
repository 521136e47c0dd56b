"""The trial of a new NPU program: its answers must be PyTorch's before any of them is used.

A table of a vendor's faults is never complete, so this knows none of them, and no device by name.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.tracing import rehearsal
from torch_npu_backend._compile.buckets import NeedsExactSizes
from torch_npu_backend._compile.judge import Judge, Undecided, Wrong
from torch_npu_backend._compile.padding import Lowered
from torch_npu_backend._compile.reference import EagerRefuses, Reference
from torch_npu_backend._devices.contract import (
    MAY_RESCALE,
    SHORTCUTS,
    STRICTNESS,
    Device,
    Executable,
)
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._frontend.symbols import symbols_of
from torch_npu_backend._run import noise
from torch_npu_backend._run.padding import with_padding
from torch_npu_backend._run.replay import Replay

EXCUSED = "excused"  # in a manifest: how far off it was, on inputs that magnify rounding


@dataclass(frozen=True)
class Trials:
    """How the programs of one ATen graph are tried."""

    samples: list[Samples]  # at the first sizes, and then at the largest of the bucket
    runs: bool = True  # whether this machine can run them
    needs_replay: bool = False  # whether another machine must be able to repeat each trial
    smaller: Sequence[Samples] = ()  # to try in turn if eager raises for `samples`
    declined: bool = False  # whether a program has declined these samples, and another might not


@dataclass
class Trial:
    region: Region
    placement: Placement
    lowered: Lowered
    device: Device
    trials: Trials
    loaded: Executable | None = None  # the program that passed, if it was tried in this process
    _references: dict[Samples, Reference] = field(default_factory=dict)

    def is_settled(self, artifact: Artifact) -> bool:
        # A package can't be built again later, and the last export may have had another example.
        may_change = artifact.manifest.get(MAY_RESCALE) or artifact.manifest.get(SHORTCUTS)
        if may_change and (self.trials.declined or self.trials.needs_replay):
            return False
        return ("replay" if self.trials.needs_replay else "passed_on") in artifact.manifest

    def foresee(self) -> dict[str, str]:
        """The shortcuts that would fail, and why. Imitating one in eager saves a build."""
        reference, failing = self._reference(self.trials.samples[0]), {}
        for name, imitation in self.device.shortcuts().items():
            ops = [node for node in self.region.nodes if imitation and node.target is imitation.of]
            if not (imitation and ops):
                continue
            with _as_traced(), contextlib.suppress(EagerRefuses):
                stand_ins = dict.fromkeys(ops, imitation.op)
                error = reference.moved(reference.given, reference.wanted, stand_ins)
                if imitation.strictness * reference.tolerance.share < error < math.inf:
                    failing[name] = f"the answer would be about {error:.0%} off"
        return failing

    def verdict(self, artifact: Artifact) -> dict[str, Any]:
        """What to add to the manifest. Raises `Wrong` or `Undecided` unless the program passes."""
        with _as_traced(), rehearsal():
            program = self.device.load_apart(artifact) if self.trials.runs else None
            program = program and with_padding(program, artifact.manifest | self.lowered.notes)
            judge = Judge(program, self.lowered, artifact.manifest.get(STRICTNESS, 1))
            replay = self._decide(judge)
        self.loaded = None if self.device.loads_apart else program
        notes: dict[str, Any] = {"passed_on": self.device.identity()} if program else {}
        notes |= {EXCUSED: judge.excused} if judge.excused else {}
        return notes | ({"replay": asdict(replay)} if replay else {})

    def _reference(self, samples: Samples) -> Reference:
        new = Reference(self.region, self.placement, samples, self.device.narrows())
        return self._references.setdefault(samples, new)

    def _decide(self, judge: Judge) -> Replay | None:
        try:
            return self._decide_for_bucket(judge)
        except EagerRefuses as refusal:
            # A bucket may reach past what the model takes, such as the end of its cache.
            for samples in self.trials.smaller:
                with contextlib.suppress(EagerRefuses):
                    return judge.decide(self._reference(samples), self.trials.needs_replay)
            raise Undecided(str(refusal)) from refusal

    def _decide_for_bucket(self, judge: Judge) -> Replay | None:
        first, *largest = map(self._reference, self.trials.samples)
        needs_replay = self.trials.needs_replay
        if not (largest and self.lowered.notes):
            return judge.decide(first, needs_replay)
        try:  # one run mostly settles the largest sizes, at which a run is slowest
            replaced = [needs_replay or noise.proves_little(x) for x in largest[0].given]
            replay = judge.on_noise(largest[0], replaced, 0, needs_replay)
        except (EagerRefuses, Undecided, Wrong):
            replay = judge.decide(largest[0], needs_replay)
        try:
            if judge.program:
                # Noise has just reached the inputs of fixed size, such as a new cache.
                fixed = [node for node in self.region.inputs if not symbols_of(node)]
                judge.decide(first, needs_replay=False, proven=fixed)
        except Undecided as undecided:
            raise NeedsExactSizes(f"once its region is padded, {undecided}", set()) from None
        return replay


@contextlib.contextmanager
def _as_traced() -> Iterator[None]:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield
