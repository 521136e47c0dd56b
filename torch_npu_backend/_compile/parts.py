"""Builds regions: those of a graph side by side, and one for the sizes of a later call."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy
import torch
from torch import fx

from npu_codegen.errors import Unsupported
from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.notices import progress
from torch_npu_backend._base.threads import side_by_side
from torch_npu_backend._compile.buckets import NeedsExactSizes
from torch_npu_backend._compile.culprits import ops_to_move
from torch_npu_backend._compile.padding import Lowered, lower_padded
from torch_npu_backend._compile.programs import OpsMustMove, Program, Programs
from torch_npu_backend._compile.trial import Trials
from torch_npu_backend._frontend.expressions import expression_of
from torch_npu_backend._frontend.nodes import origin_of
from torch_npu_backend._frontend.overflow import OverflowFinder
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement
from torch_npu_backend._frontend.regions import (
    computes_nothing,
    lower_region,
    needing_fixed_sizes,
    region_symbols,
)
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._frontend.symbols import Sizes, Symbols, examples_of
from torch_npu_backend._run.expressions import Expr


@dataclass(frozen=True)
class Built:
    program: Program | None  # None if there is nothing to compute
    sizes: list[Expr]  # of the program's size symbols
    overflow_origins: Sequence[Origin] | None = None  # the ops that it checks for overflow


@dataclass(eq=False)
class Part:
    """A region, and all that is needed to build it."""

    region: Region
    placement: Placement
    programs: Programs
    built: Built | None = None  # for all its sizes. None if that waits for a call
    in_place: frozenset[int] = frozenset()  # the inputs that are not to be frozen after all

    @functools.cached_property
    def symbols(self) -> list[sympy.Symbol]:
        return region_symbols(self.region, self.placement)

    def build(self, fixed: Symbols, example: Symbols) -> Built:
        """A program in which the symbols in `fixed` are plain numbers."""
        programs, device = self.programs, self.programs.device
        adds_checks = programs.options.check_overflow and not device.target.finds_overflow
        finder = OverflowFinder() if adds_checks else None
        if programs.bucket:
            lowered = lower_padded(self.region, self.placement, device, programs.bucket, finder)
        else:
            sizes = Sizes(fixed)
            graph = lower_region(self.region, self.placement, device.refusal, sizes, finder)
            lowered = Lowered(graph, list(map(expression_of, sizes.symbols)), {})
        if computes_nothing(lowered.graph):
            return Built(None, [])
        trial = programs.trial_of(self.region, self.placement, lowered)
        first_sizes = lowered.sizes_at(example)
        program = programs.obtain(lowered.graph, first_sizes, trial, lowered.notes, self.in_place)
        return Built(program, lowered.sizes, finder.origins if finder else None)

    def improve(self, symbols: Symbols, inputs: Sequence[torch.Tensor]) -> None:
        """Tries the program on inputs that it has declined, so that a better one replaces it."""
        samples = Samples.known(dict(zip(self.region.inputs, inputs, strict=True)), symbols)
        programs = replace(self.programs, trials=Trials([samples], declined=True), _shared={})
        with contextlib.suppress(OpsMustMove, NeedsExactSizes):
            old, self.built = self.built, replace(self, programs=programs).build({}, symbols)
            if old and old.program:
                self.programs.forget(old.program)


def build_parts(parts: Sequence[Part], programs: Programs) -> dict[fx.Node, str]:
    """Builds those that can't wait for a call, and returns the ops that prevent that."""
    static = [part for part in parts if programs.bucket or not part.symbols]
    jobs = [functools.partial(_build_for_all_sizes, part) for part in static]
    try:
        if len(jobs) > 1:
            with progress("building regions", len(jobs)) as bar:
                moved = side_by_side(jobs, (os.cpu_count() or 1) + 1, bar.update)
        else:
            moved = [job() for job in jobs]
    except NeedsExactSizes:
        programs.withdraw()
        raise
    moved += [_build_for_all_sizes(p) for p in parts if programs.exports and p not in static]
    if any(moved):
        programs.withdraw()
    else:
        programs.settle()
    return {node: why for more in moved for node, why in more.items()}


def _build_for_all_sizes(part: Part) -> dict[fx.Node, str]:
    example = examples_of(part.placement.sources)
    try:
        part.built = part.build({}, example)
    except OpsMustMove as error:
        return ops_to_move(error, part.region, part.placement, part.programs)
    except Unsupported as error:
        if part.programs.exports:  # otherwise a call meets it again, and PyTorch runs the region
            return _needing_fixed_sizes(part, error)
    return {}


def _needing_fixed_sizes(part: Part, error: Unsupported) -> dict[fx.Node, str]:
    """Placement tried the example's sizes, and a package can't build again for others."""
    found = needing_fixed_sizes(part.region, part.placement, part.programs.device.refusal, {})
    if not found:
        origin = origin_of(part.region.nodes[0])
        raise UnsupportedError(
            f"the region that starts with {origin.op} at {origin.source} can't be exported: {error}"
        )
    return found
