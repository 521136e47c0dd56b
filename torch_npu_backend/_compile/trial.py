"""The trial of a new NPU program: its answers must be PyTorch's before any of them is used.

A table of a vendor's faults is never complete, so this knows none of them, and no device by name.
"""

import contextlib
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import fx

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.layout import Layout
from torch_npu_backend._base.quantized_ops import QUANTIZE
from torch_npu_backend._base.tracing import rehearsal
from torch_npu_backend._compile import chaos
from torch_npu_backend._compile.buckets import NeedsExactSizes
from torch_npu_backend._compile.padding import Lowered
from torch_npu_backend._devices.contract import (
    MAY_RESCALE,
    SHORTCUTS,
    STRICTNESS,
    Declined,
    Device,
    Executable,
    Fault,
    Rejected,
)
from torch_npu_backend._frontend import choices, digits
from torch_npu_backend._frontend.expressions import spec_of
from torch_npu_backend._frontend.lower import SCALAR_DTYPES
from torch_npu_backend._frontend.nodes import TORCH_DTYPES, tensors_of, value_of
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement
from torch_npu_backend._frontend.regions import run_eagerly, written_inputs
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._frontend.symbols import symbols_of
from torch_npu_backend._run import agreement, noise
from torch_npu_backend._run.padding import with_padding
from torch_npu_backend._run.replay import Replay, answers_of, copied, record_replay

Tensors = Sequence[torch.Tensor]


class Wrong(Rejected):
    """A program gave a wrong answer, or crashed, in its trial."""


class Off(Wrong):
    """A wrong answer, with the largest `error` of any result."""

    def __init__(self, breach: str, error: float) -> None:
        super().__init__(f"in its trial the device gave a wrong answer, {breach}")
        self.error = error


class Undecided(Exception):
    """For every input that was tried, the device declined or eager raised."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(message)
        self.origin = origin  # of the op whose values left the device's range


class EagerRaises(Undecided):
    """So the inputs are at fault, and not the device."""


class NeedsHeadroom(Exception):
    """A value overflowed that a rescaled program might hold."""

    def __init__(self, origin: Origin | None) -> None:
        self.origin = origin


class NeedsCare(Exception):
    """The values are beyond what one of the program's shortcuts computes well."""

    def __init__(self, message: str, shortcut: str) -> None:
        super().__init__(message)
        self.shortcut = shortcut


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
    _strictness: float = 1

    def is_settled(self, artifact: Artifact) -> bool:
        # A package can't be built again later, and the last export may have had another example.
        may_change = artifact.manifest.get(MAY_RESCALE) or artifact.manifest.get(SHORTCUTS)
        if may_change and (self.trials.declined or self.trials.needs_replay):
            return False
        return ("replay" if self.trials.needs_replay else "passed_on") in artifact.manifest

    def verdict(self, artifact: Artifact) -> dict[str, Any]:
        """What to add to the manifest. Raises `Wrong` or `Undecided` unless the program passes."""
        self._strictness = artifact.manifest.get(STRICTNESS, 1)
        with _as_traced(), rehearsal():
            program = self.device.load_apart(artifact) if self.trials.runs else None
            program = program and with_padding(program, artifact.manifest | self.lowered.notes)
            replay = self._decide(program)
        self.loaded = None if self.device.loads_apart else program
        passed = {"passed_on": self.device.identity()} if program else {}
        return passed | ({"replay": asdict(replay)} if replay else {})

    def _decide(self, program: Executable | None) -> Replay | None:
        try:
            return self._decide_for_bucket(program)
        except EagerRaises:
            # A bucket may reach past what the model takes, such as the end of its cache.
            for samples in self.trials.smaller:
                with contextlib.suppress(EagerRaises):
                    return self._decide_at(samples, program, self.trials.needs_replay)
            raise

    def _decide_for_bucket(self, program: Executable | None) -> Replay | None:
        first, *largest = self.trials.samples
        needs_replay = self.trials.needs_replay
        if not (largest and self.lowered.notes):
            return self._decide_at(first, program, needs_replay)
        try:  # one run mostly settles the largest sizes, at which a run is slowest
            given = self._given(largest[0])
            replaced = [needs_replay or noise.proves_little(x) for x in given]
            replay = self._on_noise(largest[0], program, given, replaced, attempt=0)
        except (Undecided, Wrong):
            replay = self._decide_at(largest[0], program, needs_replay)
        try:
            if program:
                # Noise has just reached the inputs of fixed size, such as a new cache.
                fixed = [node for node in self.region.inputs if not symbols_of(node)]
                self._decide_at(first, program, needs_replay=False, proven=fixed)
        except EagerRaises:
            raise
        except Undecided as undecided:
            raise NeedsExactSizes(f"once its region is padded, {undecided}", set()) from None
        return replay if needs_replay else None

    def _decide_at(
        self,
        samples: Samples,
        program: Executable | None,
        needs_replay: bool,
        proven: Container[fx.Node] = (),
    ) -> Replay | None:
        """On the call's own inputs, and on noise if they prove too little or a replay is needed."""
        given = self._given(samples)
        little = [
            node not in proven and noise.proves_little(x)
            for node, x in zip(self.region.inputs, given, strict=True)
        ]
        undecided: Undecided | None = None
        try:
            self._compare(program, given, samples)
        except Undecided as error:
            undecided = error
        except Off as off:
            # Rounding alone moves eager's answer as far here, so other inputs must decide.
            is_excusable = self._strictness == 1 and off.error <= agreement.COARSE_TOLERANCE
            if not (is_excusable and off.error <= self._sway(given, samples) < math.inf):
                raise
            undecided = Undecided(str(off))
        is_proven = program is not None and not undecided and not any(little)
        if is_proven and not needs_replay:
            return None
        needs_noise = bool(undecided or needs_replay or all(little))
        replaced = [needs_noise or is_little for is_little in little]
        for attempt in range(noise.ATTEMPTS):
            try:
                replay = self._on_noise(samples, program, given, replaced, attempt)
                return replay if needs_replay else None
            except Undecided as error:
                last = error
            except Wrong as wrong:
                if not is_proven:
                    raise
                last = Undecided(str(wrong))  # noise may be harder on a model than its own data
        if needs_noise:
            raise undecided or last
        return None

    def _on_noise(
        self,
        samples: Samples,
        program: Executable | None,
        given: Tensors,
        replaced: Sequence[bool],
        attempt: int,
    ) -> Replay | None:
        def drawn(attempt: int) -> tuple[list[noise.Noise], Tensors]:
            recipes = self._recipes(samples, given, attempt)
            return recipes, [
                recipes[at].tensor(Layout.like(x), seed=at) if replaced[at] else x
                for at, x in enumerate(given)
            ]

        # Where rounding alone spoils the answer, a right program would be blamed.
        tamer = map(drawn, range(attempt, noise.ATTEMPTS))
        most = chaos.CHAOTIC * self._tolerance().share
        calm = (pair for pair in tamer if self._sway(pair[1], samples) <= most)
        recipes, inputs = next(calm, None) or drawn(attempt)
        answers = self._compare(program, inputs, samples)
        if not self.trials.needs_replay:
            return None
        layouts = [*map(Layout.like, inputs), *self._layouts(self.region.outputs, samples)]
        sizes = self.lowered.sizes_at(samples.sizes)
        return record_replay(recipes, layouts, sizes, answers, self._tolerance())

    def _recipes(self, samples: Samples, given: Tensors, attempt: int) -> list[noise.Noise]:
        keeps_tables = self.trials.needs_replay and attempt < noise.TAMED_FROM
        return [
            (noise.first_rows_of(x) if keeps_tables and samples.is_table(node) else None)
            or noise.noise_like(x, attempt)
            for node, x in zip(self.region.inputs, given, strict=True)
        ]

    def _sway(self, inputs: Tensors, samples: Samples) -> float:
        region, placement, written = self.region, self.placement, written_inputs(self.region)
        return chaos.sway(
            lambda stand_ins: run_eagerly(
                region, placement, copied(inputs, written), samples.sizes, True, stand_ins
            ),
            placement.heavy.intersection(region.nodes),
            self._tolerance(),
        )

    def _layouts(self, nodes: Sequence[fx.Node], samples: Samples) -> list[Layout]:
        sizes = {symbol.name: size for symbol, size in samples.sizes.items()}
        return [spec_of(value_of(node)).layout(sizes) for node in nodes]

    def _given(self, samples: Samples) -> list[torch.Tensor]:
        """The call's own values, or else zeros, which noise then replaces."""

        def given(node: fx.Node) -> torch.Tensor:
            value = samples.value(node)
            if dtype := SCALAR_DTYPES.get(type(value_of(node))):
                return torch.tensor(value or 0, dtype=TORCH_DTYPES[dtype], device="cpu")
            (layout,) = self._layouts([node], samples)
            fits = isinstance(value, torch.Tensor) and value.shape == layout.shape
            zeros = torch.zeros((), dtype=layout.dtype, device="cpu").expand(layout.shape)
            return layout.conform(value.detach() if fits else zeros)

        return list(map(given, self.region.inputs))

    def _compare(
        self, program: Executable | None, inputs: Tensors, samples: Samples
    ) -> list[torch.Tensor]:
        """Eager's outputs, and then the inputs that it has written to."""
        written = written_inputs(self.region)
        wanted = self._eager(inputs, samples)
        if program is None:
            return wanted
        layouts = self._layouts(self.region.outputs, samples)
        sizes = self.lowered.sizes_at(samples.sizes)
        try:
            answers = answers_of(program, inputs, layouts, sizes, written)
        except Declined as declined:
            if declined.shortcut:
                raise NeedsCare(str(declined), declined.shortcut) from None
            if declined.rescalable:
                raise NeedsHeadroom(declined.origin) from None
            raise Undecided(str(declined), declined.origin) from None
        except Fault as fault:
            raise Wrong(f"in its trial {fault}, where eager raises nothing") from None
        except Rejected as rejected:
            raise Wrong(f"in its trial {rejected}", rejected.lasting) from None
        tolerance = self._tolerance()
        tolerance = replace(tolerance, share=tolerance.share * self._strictness)
        if any(not answers[at].equal(wanted[at]) for at in self._choices().values()):
            wanted = self._eager(inputs, samples, answers)
        for got, want in zip(answers, wanted, strict=True):
            if breach := tolerance.breach(got, want):
                raise Off(breach, max(map(tolerance.error, answers, wanted)))
        return wanted

    def _eager(
        self, inputs: Tensors, samples: Samples, answers: Tensors = ()
    ) -> list[torch.Tensor]:
        """Given the device's `answers`, eager chooses between near ties as that did."""
        region, written = self.region, written_inputs(self.region)
        chosen = {node: answers[at] if answers else None for node, at in self._choices().items()}
        copies, stand_ins = (
            copied(inputs, written),
            choices.following(chosen, self._tolerance().share),
        )
        try:
            outputs = run_eagerly(region, self.placement, copies, samples.sizes, True, stand_ins)
        except (IndexError, RuntimeError) as error:
            raise EagerRaises(f"PyTorch raised {type(error).__name__}") from error
        return [*outputs, *(copies[position] for position in written)]

    def _choices(self) -> dict[fx.Node, int]:
        """The ops that may tip, and where their indices are among the outputs."""
        choosers = (choices.chooser_of(node, self.placement) for node in self.region.outputs)
        return {node: at for at, node in enumerate(choosers) if node}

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
