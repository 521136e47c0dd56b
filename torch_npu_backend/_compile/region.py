"""Runs one region, choosing or making a program for the sizes of each call."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch

from npu_codegen.errors import Unsupported
from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.errors import DeviceError, UnsupportedError
from torch_npu_backend._base.float_status import note_overflow
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.report import Fallback
from torch_npu_backend._compile.binding import Launch, Watched, layout_of
from torch_npu_backend._compile.programs import Programs
from torch_npu_backend._devices.contract import Declined, Executable, Fault
from torch_npu_backend._frontend.nodes import is_random, mutates, origin_of, value_of
from torch_npu_backend._frontend.overflow import Watch
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import ON_DEVICE, Place, Placement
from torch_npu_backend._frontend.regions import (
    computes_nothing,
    lower_region,
    region_symbols,
    run_eagerly,
)
from torch_npu_backend._frontend.symbols import Sizes, evaluate

Symbols = Mapping[sympy.Symbol, int]
Runner = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]

MAX_LAUNCHES = 1024


@dataclass(frozen=True)
class Variant:
    """A program, and the expression of each of its size symbols."""

    executable: Executable | None
    sizes: list[sympy.Expr]


class RegionRunner:
    def __init__(
        self, region: Region, placement: Placement, programs: Programs, guarded_inputs: bool
    ) -> None:
        self._region, self._placement, self._programs = region, placement, programs
        self._symbols = region_symbols(region, placement)
        self._unguarded = [
            (position, node)
            for position, node in enumerate(region.inputs)
            if isinstance(value_of(node), torch.Tensor)
            and not (node.op == "placeholder" and guarded_inputs)
            and placement.places.get(node) not in ON_DEVICE
        ]
        self._lock = threading.Lock()
        self._launches: dict[tuple[int, ...], Runner] = {}
        # By the symbols that a program fixes; least recently chosen first.
        self._variants: dict[frozenset[tuple[sympy.Symbol, int]], Variant] = {}
        self._unchanged: dict[sympy.Symbol, int] | None = None
        self._symbolic = programs.options.shapes != "strict"

    @property
    def is_static(self) -> bool:
        return not self._symbols

    def function(self) -> Callable[[tuple[int, ...], Sequence[torch.Tensor]], list[torch.Tensor]]:
        launches = self._launches

        def run_region(
            sizes: tuple[int, ...], inputs: Sequence[torch.Tensor]
        ) -> list[torch.Tensor]:
            try:
                return (launches.get(sizes) or self._prepare_timed(sizes))(inputs)
            except Declined as declined:
                return self._take_over(self._named(sizes), inputs, declined)
            except Fault as fault:
                message, eager_type = str(fault), fault.eager_type
            # Eager meets the same data and raises its own error, of its own type.
            run_eagerly(self._region, self._placement, inputs, self._named(sizes), writes=False)
            if any(is_random(node) or mutates(node) for node in self._region.nodes):
                raise eager_type(message)  # the replay met other draws, or inputs already written
            raise DeviceError(f"{message}, where eager raises nothing")

        return run_region

    def prepare(self, sizes: tuple[int, ...]) -> Runner:
        with self._lock:
            if sizes not in self._launches:
                if len(self._launches) >= MAX_LAUNCHES:
                    del self._launches[next(iter(self._launches))]
                self._launches[sizes] = self._launch(self._named(sizes))
            return self._launches[sizes]

    def _prepare_timed(self, sizes: tuple[int, ...]) -> Runner:
        start = time.perf_counter()
        launch = self.prepare(sizes)
        self._programs.record.compile_seconds += time.perf_counter() - start
        return launch

    def _named(self, sizes: tuple[int, ...]) -> Symbols:
        return dict(zip(self._symbols, sizes, strict=True))

    def _launch(self, symbols: Symbols) -> Runner:
        try:
            variant = self._choose(symbols)
        except Unsupported as unsupported:
            return self._fall_back(symbols, str(unsupported))
        return Launch(
            variant.executable,
            [int(evaluate(expr, symbols)) for expr in variant.sizes],
            [layout_of(node, symbols) for node in self._region.outputs],
            [(position, node, layout_of(node, symbols)) for position, node in self._unguarded],
        )

    def _choose(self, symbols: Symbols) -> Variant:
        if self._unchanged is None:
            self._unchanged = {} if self._programs.options.shapes == "full" else dict(symbols)
        self._unchanged = {s: n for s, n in self._unchanged.items() if symbols[s] == n}
        if self._symbolic and self._unchanged != symbols:
            try:
                return self._variant(self._unchanged, symbols)
            except Unsupported:
                self._symbolic = False  # some op's lowering needs plain numbers
        return self._variant(symbols, symbols)

    def _variant(self, fixed: Symbols, symbols: Symbols) -> Variant:
        key = frozenset(fixed.items())
        variant = self._variants.pop(key, None) or self._build(fixed, symbols)
        self._variants[key] = variant
        if len(self._variants) > self._programs.options.max_programs:
            oldest = self._variants.pop(next(iter(self._variants)))
            self._launches.clear()
            if oldest.executable:
                self._programs.forget(getattr(oldest.executable, "program", oldest.executable))
        return variant

    def _build(self, fixed: Symbols, symbols: Symbols) -> Variant:
        sizes = Sizes(fixed)
        device = self._programs.device
        adds_checks = self._programs.options.check_overflow and not device.target.finds_overflow
        watch = Watch() if adds_checks else None
        graph = lower_region(self._region, self._placement, device, sizes, watch)
        if computes_nothing(graph):
            return Variant(None, [])
        values = [int(evaluate(expr, symbols)) for expr in sizes.symbols]
        trial = self._programs.trial_of(self._region, self._placement)
        program = self._programs.obtain(graph, values, trial)
        return Variant(Watched(program, watch.origins) if watch else program, list(sizes.symbols))

    def _fall_back(self, symbols: Symbols, reason: str) -> Runner:
        """Placement tried the first call's sizes; these ones an op refuses."""
        self._note_fallback(f"its region can't run with the sizes {[*symbols.values()]}: {reason}")
        return lambda inputs: run_eagerly(
            self._region, self._placement, inputs, symbols, writes=True
        )

    def _take_over(
        self, symbols: Symbols, inputs: Sequence[torch.Tensor], declined: Declined
    ) -> list[torch.Tensor]:
        """PyTorch runs a call whose values the device can't hold."""
        if declined.origin:
            note_overflow(declined.origin)
        # A huge index is eager's error, and comes before ours.
        writes = self._programs.options.fallback
        outputs = run_eagerly(self._region, self._placement, inputs, symbols, writes)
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
