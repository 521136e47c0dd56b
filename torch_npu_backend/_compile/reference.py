"""Eager's side of a trial: a region's inputs at one set of sizes, and PyTorch's answers to them."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from torch_npu_backend._base.layout import Layout
from torch_npu_backend._base.quantized_ops import QUANTIZE
from torch_npu_backend._compile import chaos
from torch_npu_backend._frontend import choices, digits
from torch_npu_backend._frontend.expressions import layout_at
from torch_npu_backend._frontend.lower import SCALAR_DTYPES
from torch_npu_backend._frontend.nodes import TORCH_DTYPES, tensors_of, value_of
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement
from torch_npu_backend._frontend.regions import run_eagerly, written_inputs
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._run import agreement, noise
from torch_npu_backend._run.replay import copied

Tensors = Sequence[torch.Tensor]


class EagerRefuses(Exception):
    """So the inputs are at fault, and not the device."""


@dataclass(frozen=True)
class Reference:
    region: Region
    placement: Placement
    samples: Samples
    narrows: bool  # whether the device's float32 results have only float16's digits

    @functools.cached_property
    def tolerance(self) -> agreement.Tolerance:
        nodes = self.region.nodes
        types = {t.dtype for node in (*nodes, *self.region.inputs) for t in tensors_of(node)}
        if torch.bfloat16 in types or any(node.target is QUANTIZE for node in nodes):
            share = agreement.COARSE_TOLERANCE
        elif torch.float16 in types or self.narrows:
            share = agreement.HALF_TOLERANCE
        else:
            share = agreement.FULL_TOLERANCE
        return agreement.Tolerance(share, any(map(digits.is_step, nodes)))

    @functools.cached_property
    def given(self) -> Tensors:
        """The call's own values, or else zeros, which noise then replaces."""

        def given(node: fx.Node) -> torch.Tensor:
            value = self.samples.value(node)
            if dtype := SCALAR_DTYPES.get(type(value_of(node))):
                return torch.tensor(value or 0, dtype=TORCH_DTYPES[dtype], device="cpu")
            (layout,) = self.layouts([node])
            fits = isinstance(value, torch.Tensor) and value.shape == layout.shape
            zeros = torch.zeros((), dtype=layout.dtype, device="cpu").expand(layout.shape)
            return layout.conform(value.detach() if fits else zeros)

        return list(map(given, self.region.inputs))

    @functools.cached_property
    def wanted(self) -> Tensors:
        """The answers to `given`. Every lowering of the region is judged by the same."""
        return self.answers(self.given)

    @functools.cached_property
    def choosers(self) -> dict[fx.Node, int]:
        """The ops that may tip, and where their indices are among the outputs."""
        found = (choices.chooser_of(node, self.placement) for node in self.region.outputs)
        return {node: at for at, node in enumerate(found) if node}

    def layouts(self, nodes: Sequence[fx.Node]) -> list[Layout]:
        return [layout_at(value_of(node), self.samples.sizes) for node in nodes]

    def answers(
        self, inputs: Tensors, devices: Tensors = (), stand_ins: chaos.StandIns | None = None
    ) -> list[torch.Tensor]:
        """The outputs, and then the inputs that were written to. Given the device's answers, eager
        chooses between near ties as that did."""
        region, written = self.region, written_inputs(self.region)
        chosen = {node: devices[at] if devices else None for node, at in self.choosers.items()}
        stand_ins = {**choices.following(chosen, self.tolerance.share), **(stand_ins or {})}
        copies, sizes = copied(inputs, written), self.samples.sizes
        try:
            outputs = run_eagerly(region, copies, sizes, True, stand_ins)
        except (IndexError, RuntimeError) as error:
            raise EagerRefuses(f"PyTorch raised {type(error).__name__}") from error
        return [*outputs, *(copies[position] for position in written)]

    def moved(self, inputs: Tensors, wanted: Tensors, stand_ins: chaos.StandIns) -> float:
        """How far the floats among the `wanted` answers move when some ops are replaced."""
        try:
            pairs = zip(self.answers(inputs, stand_ins=stand_ins), wanted, strict=True)
        except EagerRefuses:
            return math.inf
        errors = (self.tolerance.error(*pair) for pair in pairs if pair[1].is_floating_point())
        return max(errors, default=0)

    def sway(self, inputs: Tensors, wanted: Tensors) -> float:
        """How far rounding alone moves the answers."""
        heavy = self.placement.heavy.intersection(self.region.nodes)
        if len(heavy) < 2:
            return 0
        return self.moved(inputs, wanted, chaos.nudging(heavy, self.tolerance.share))

    def calm_noise(
        self, replaced: Sequence[bool], first: int, keeps_tables: bool
    ) -> tuple[list[noise.Noise], Tensors, Tensors]:
        """Recipes, the inputs with noise for those `replaced`, and their answers. Noise on which
        rounding alone spoils the answer would blame a right program, so tamer noise is tried."""

        def drawn(attempt: int) -> tuple[list[noise.Noise], Tensors, Tensors]:
            recipes = self._recipes(attempt, keeps_tables and attempt < noise.TAMED_FROM)
            inputs = [
                recipes[at].tensor(Layout.like(x), seed=at) if replaced[at] else x
                for at, x in enumerate(self.given)
            ]
            return recipes, inputs, self.answers(inputs)

        for attempt in range(first, noise.ATTEMPTS):
            with contextlib.suppress(EagerRefuses):
                recipes, inputs, wanted = drawn(attempt)
                if self.sway(inputs, wanted) <= chaos.CHAOTIC * self.tolerance.share:
                    return recipes, inputs, wanted
        return drawn(first)

    def _recipes(self, attempt: int, keeps_tables: bool) -> list[noise.Noise]:
        return [
            (noise.first_rows_of(x) if keeps_tables and self.samples.is_table(node) else None)
            or noise.noise_like(x, attempt)
            for node, x in zip(self.region.inputs, self.given, strict=True)
        ]
