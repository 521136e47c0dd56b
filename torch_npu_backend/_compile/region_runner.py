"""Runs one region, choosing or making a program for the sizes of each call."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy
import torch

from npu_codegen.errors import Unsupported
from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.errors import DeviceError, UnsupportedError
from torch_npu_backend._base.float_status import note_overflow
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.report import Fallback
from torch_npu_backend._compile.parts import Built, Part
from torch_npu_backend._compile.rescaling import STEPS
from torch_npu_backend._devices.contract import Declined, Executable, Fault, ReadInPlace
from torch_npu_backend._frontend.nodes import NAME, is_random, mutates, origin_of
from torch_npu_backend._frontend.overflow import NO_OVERFLOW
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Place, Placement
from torch_npu_backend._frontend.regions import run_eagerly
from torch_npu_backend._frontend.symbols import Symbols
from torch_npu_backend._run.launch import MAX_BINDINGS, bind
from torch_npu_backend._run.plan import Launch
from torch_npu_backend._run.runner import Launcher

Runner = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
MAX_IMPROVEMENTS = len(STEPS) + 1  # for more headroom, and to give up a shortcut


@dataclass(frozen=True)
class NotingOverflow:
    """Runs a program whose last output is the position in `origins` of the first op to overflow."""

    program: Executable
    origins: Sequence[Origin]

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        first = torch.empty((), dtype=torch.int32, device="cpu")
        self.program(inputs, [*outputs, first], sizes)
        if first != NO_OVERFLOW:
            note_overflow(self.origins[int(first)])

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self.program.workspace_bytes(sizes)


class RegionRunner:
    def __init__(self, part: Part, launch: Launch) -> None:
        self._part, self._launch = part, launch
        self._programs, self._symbols = part.programs, part.symbols
        self._lock = threading.Lock()
        self._runners: dict[tuple[int, ...], Runner] = {}
        # By the symbols that a program fixes; least recently chosen first.
        self._built: dict[frozenset[tuple[sympy.Symbol, int]], Built] = {}
        self._improvements = 0
        self._unchanged: dict[sympy.Symbol, int] | None = None
        self._symbolic = part.programs.options.shapes != "strict"

    # On a warm start, asking for either reads the ATen graph.
    @property
    def _region(self) -> Region:
        return self._part.region

    @property
    def _placement(self) -> Placement:
        return self._part.placement

    def launcher(self) -> Launcher:
        runners, part = self._runners, self._part

        def run_region(
            sizes: tuple[int, ...], inputs: Sequence[torch.Tensor]
        ) -> list[torch.Tensor]:
            built = part.built
            try:
                return (runners.get(sizes) or self._prepare(sizes))(inputs)
            except ReadInPlace as wish:
                self._read_in_place(wish, len(inputs))
                return run_region(sizes, inputs)
            except Declined as declined:
                may_improve = declined.rescalable or declined.shortcut
                if may_improve and self._improved(sizes, inputs, built):
                    return run_region(sizes, inputs)
                return self._take_over(self._named(sizes), inputs, declined)
            except Fault as fault:
                message, eager_type = str(fault), fault.eager_type
            # Eager meets the same data and raises its own error, of its own type.
            try:
                run_eagerly(self._region, inputs, self._named(sizes), writes=False)
            except (IndexError, RuntimeError) as error:
                if eager_type is IndexError and self._launch.bad_index_hint:
                    error.add_note(self._launch.bad_index_hint)
                raise
            if any(is_random(node) or mutates(node) for node in self._region.nodes):
                raise eager_type(message)  # the replay met other draws, or inputs already written
            raise DeviceError(f"{message}, where eager raises nothing")

        return run_region

    def _prepare(self, sizes: tuple[int, ...]) -> Runner:
        start = time.perf_counter()
        with self._lock:
            if sizes not in self._runners:
                if len(self._runners) >= MAX_BINDINGS:
                    del self._runners[next(iter(self._runners))]
                self._runners[sizes] = self._runner(sizes)
            self._programs.record.compile_seconds += time.perf_counter() - start
            return self._runners[sizes]

    def _read_in_place(self, wish: ReadInPlace, inputs: int) -> None:
        """Drops the region's programs. A second wish is granted for all inputs, to bound builds."""
        # A wish names no weight if what is prepared needs none, such as a mask.
        part, positions = self._part, wish.positions or range(inputs)
        with self._lock:
            if part.in_place.issuperset(positions):  # another thread came first
                return
            for built in (part.built, *self._built.values()):
                if built and built.program:
                    self._programs.forget(built.program)
            self._built.clear()
            self._runners.clear()
            part.built = None
            part.in_place = frozenset(range(inputs) if part.in_place else positions)
            reason = f"weights are not packed, since {wish}"
            if wish.positions:
                first, more = self._region.inputs[positions[0]], len(positions) - 1
                reason += f": {first.meta.get(NAME, first.name)}"
                reason += f" and {more} more" if more else ""
            self._programs.record.in_place.append(reason)

    def _improved(
        self, sizes: tuple[int, ...], inputs: Sequence[torch.Tensor], declining: Built | None
    ) -> bool:
        """Whether another program has replaced `declining`."""
        start = time.perf_counter()
        with self._lock:
            if self._part.built is declining and self._improvements < MAX_IMPROVEMENTS:
                self._improvements += 1
                self._part.improve(self._named(sizes), inputs)
                self._runners.clear()
                self._programs.record.compile_seconds += time.perf_counter() - start
            return self._part.built is not declining

    def _named(self, sizes: tuple[int, ...]) -> Symbols:
        return dict(zip(self._symbols, sizes, strict=True))

    def _runner(self, sizes: tuple[int, ...]) -> Runner:
        try:
            built = self._part.built or self._choose(self._named(sizes))
        except Unsupported as unsupported:
            return self._fall_back(self._named(sizes), str(unsupported))
        executable = built.program.executable if built.program else None
        if executable and built.overflow_origins is not None:
            executable = NotingOverflow(executable, built.overflow_origins)
        return bind(self._launch, sizes, executable, built.sizes)

    def _choose(self, symbols: Symbols) -> Built:
        """The program keeps as plain numbers the symbols that have had only one value so far."""
        if self._unchanged is None:
            self._unchanged = {} if self._programs.options.shapes == "full" else dict(symbols)
        self._unchanged = {s: n for s, n in self._unchanged.items() if symbols[s] == n}
        if self._symbolic and self._unchanged != symbols:
            try:
                return self._fixing(self._unchanged, symbols)
            except Unsupported:
                self._symbolic = False  # some op's lowering needs plain numbers
        return self._fixing(symbols, symbols)

    def _fixing(self, fixed: Symbols, symbols: Symbols) -> Built:
        key = frozenset(fixed.items())
        built = self._built.pop(key, None) or self._part.build(fixed, symbols)
        self._built[key] = built
        if len(self._built) > self._programs.options.max_programs:
            oldest = self._built.pop(next(iter(self._built)))
            self._runners.clear()
            if oldest.program:
                self._programs.forget(oldest.program)
        return built

    def _fall_back(self, symbols: Symbols, reason: str) -> Runner:
        """Placement tried the first call's sizes, and the device refuses an op at these."""
        self._note_fallback(f"its region can't run with the sizes {[*symbols.values()]}: {reason}")
        return lambda inputs: run_eagerly(self._region, inputs, symbols, writes=True)

    def _take_over(
        self, symbols: Symbols, inputs: Sequence[torch.Tensor], declined: Declined
    ) -> list[torch.Tensor]:
        """PyTorch runs a call whose values the device can't hold."""
        if declined.origin:
            note_overflow(declined.origin)
        # A huge index is eager's error, and comes before ours.
        writes = self._programs.options.fallback
        outputs = run_eagerly(self._region, inputs, symbols, writes)
        reason = f"its region ran on the CPU in a call where {declined}"
        self._note_fallback(reason, declined.origin)
        self._programs.record.taken_over += 1
        warn_once(str(declined), f"PyTorch runs a region in the calls where {declined}")
        return outputs

    def _note_fallback(self, reason: str, origin: Origin | None = None) -> None:
        first = next(n for n in self._region.nodes if self._placement.places[n] is not Place.free)
        origin = origin or origin_of(first)
        if not self._programs.options.fallback:
            raise UnsupportedError(
                f"{origin.op} at {origin.source} can't run on the device: {reason}"
            )
        self._programs.record.add_fallbacks([Fallback.of(origin, reason)])
