"""Whether a program gives eager's answers at one set of sizes."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from torch import fx

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.layout import Layout
from torch_npu_backend._compile.padding import Lowered
from torch_npu_backend._compile.reference import EagerRefuses, Reference, Tensors
from torch_npu_backend._devices.contract import Declined, Executable, Fault, Rejected
from torch_npu_backend._frontend.regions import written_inputs
from torch_npu_backend._run import agreement, noise
from torch_npu_backend._run.replay import Replay, answers_of, record_replay


class Wrong(Rejected):
    """A program gave a wrong answer, or crashed, in its trial."""


class Off(Wrong):
    """A wrong answer, with the largest `error` of any result."""

    def __init__(self, breach: str, error: float) -> None:
        super().__init__(f"in its trial the device gave a wrong answer, {breach}")
        self.error = error


class Undecided(Exception):
    """For every input that was tried, the device declined, or eager raised."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(message)
        self.origin = origin  # of the op whose values left the device's range


class NeedsHeadroom(Exception):
    """A value overflowed that a rescaled program might hold."""

    def __init__(self, origin: Origin | None) -> None:
        self.origin = origin


class NeedsCare(Exception):
    """The values are beyond what one of the program's shortcuts computes well."""

    def __init__(self, message: str, shortcut: str) -> None:
        super().__init__(message)
        self.shortcut = shortcut


@dataclass
class Judge:
    program: Executable | None  # None if it can't run here, and only a replay is wanted
    lowered: Lowered
    strictness: float  # the share of the usual tolerance that the program gets
    excused: float = 0  # its largest error on inputs where rounding moves eager's answer as far

    def decide(
        self, reference: Reference, needs_replay: bool, proven: Container[fx.Node] = ()
    ) -> Replay | None:
        """On the call's own inputs, and on noise if they prove too little or a replay is needed."""
        pairs = zip(reference.region.inputs, reference.given, strict=True)
        little = [node not in proven and noise.proves_little(x) for node, x in pairs]
        undecided = self._on_given(reference)
        is_proven = self.program is not None and not undecided and not any(little)
        if is_proven and not needs_replay:
            return None
        needs_noise = bool(undecided or needs_replay or all(little))
        replaced = [needs_noise or is_little for is_little in little]
        for attempt in range(noise.ATTEMPTS):
            try:
                return self.on_noise(reference, replaced, attempt, needs_replay)
            except (EagerRefuses, Undecided) as error:
                last = error
            except Wrong as wrong:
                if not is_proven:
                    raise
                last = Undecided(str(wrong))  # noise may be harder on a model than its own data
        if needs_noise:
            raise undecided or last
        return None

    def on_noise(
        self, reference: Reference, replaced: Sequence[bool], attempt: int, needs_replay: bool
    ) -> Replay | None:
        recipes, inputs, wanted = reference.calm_noise(replaced, attempt, needs_replay)
        wanted = self._compare(reference, inputs, wanted)
        if not needs_replay:
            return None
        layouts = [*map(Layout.like, inputs), *reference.layouts(reference.region.outputs)]
        sizes = self.lowered.sizes_at(reference.samples.sizes)
        return record_replay(recipes, layouts, sizes, wanted, reference.tolerance)

    def _on_given(self, reference: Reference) -> Exception | None:
        """Why the call's own inputs decide nothing, if they don't."""
        try:
            given, wanted = reference.given, reference.wanted
            self._compare(reference, given, wanted)
        except (EagerRefuses, Undecided) as undecided:
            return undecided
        except Off as off:
            is_excusable = self.strictness == 1 and off.error <= agreement.COARSE_TOLERANCE
            if not (is_excusable and off.error <= reference.sway(given, wanted) < math.inf):
                raise
            self.excused = max(self.excused, off.error)
            return Undecided(str(off))
        return None

    def _compare(self, reference: Reference, inputs: Tensors, wanted: Tensors) -> Tensors:
        """Returns `wanted`, as it is once eager has followed the device between near ties."""
        if self.program is None:
            return wanted
        region, sizes = reference.region, self.lowered.sizes_at(reference.samples.sizes)
        layouts, written = reference.layouts(region.outputs), written_inputs(region)
        try:
            answers = answers_of(self.program, inputs, layouts, sizes, written)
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
        tolerance = replace(reference.tolerance, share=reference.tolerance.share * self.strictness)
        if any(not answers[at].equal(wanted[at]) for at in reference.choosers.values()):
            wanted = reference.answers(inputs, answers)
        for got, want in zip(answers, wanted, strict=True):
            if breach := tolerance.breach(got, want):
                raise Off(breach, max(map(tolerance.error, answers, wanted)))
        return wanted
