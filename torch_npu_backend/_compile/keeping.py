"""Builds a package's regions: for every size that it will take, and kept as artifacts."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import sympy
from torch import fx

from npu_codegen.errors import Unsupported
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._compile.culprits import blame
from torch_npu_backend._compile.programs import Programs, Unbuildable
from torch_npu_backend._devices.contract import Device
from torch_npu_backend._frontend.lower import Lowering
from torch_npu_backend._frontend.nodes import is_item, origin_of
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement
from torch_npu_backend._frontend.regions import computes_nothing, lower_region
from torch_npu_backend._frontend.symbols import Sizes, evaluate


@dataclass(frozen=True, eq=False)
class Kept:
    """A program in place of its executable: it may be for a chip that this machine can't run."""

    device: str
    artifact: Artifact

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return 0


@dataclass(frozen=True)
class Built:
    program: Kept | None  # None if there is nothing to compute
    sizes: list[sympy.Expr]
    example_sizes: list[int]


def build_regions(
    regions: Sequence[Region], placement: Placement, programs: Programs
) -> tuple[dict[Region, Built], dict[fx.Node, str]]:
    programs = replace(programs, load=functools.partial(Kept, programs.device.info().name))
    examples = {symbol: source.example for symbol, source in placement.sources.items()}
    built: dict[Region, Built] = {}
    blamed: dict[fx.Node, str] = {}
    for region in regions:
        try:
            built[region] = _build_region(region, placement, programs, examples)
        except Unbuildable as error:
            blamed |= blame(error, region, placement, programs)
        except Unsupported as error:
            blamed |= _needing_fixed_sizes(region, placement, programs.device, error)
    return built, blamed


def _build_region(
    region: Region, placement: Placement, programs: Programs, examples: Mapping[sympy.Symbol, int]
) -> Built:
    sizes = Sizes({})
    graph = lower_region(region, placement, programs.device, sizes)
    if computes_nothing(graph):
        return Built(None, [], [])
    values = [int(evaluate(expr, examples)) for expr in sizes.symbols]
    program = programs.obtain(graph, values, programs.trial_of(region, placement))
    return Built(cast(Kept, program), list(sizes.symbols), values)


def _needing_fixed_sizes(
    region: Region, placement: Placement, device: Device, error: Unsupported
) -> dict[fx.Node, str]:
    """Placement tried the example's sizes, and a package can't build again for others."""
    found = {}
    for node in region.nodes:
        if node.op == "get_attr" or is_item(node):
            continue
        trial = Lowering(Sizes({}), placement.is_size, device.refusal)
        for source in node.all_input_nodes:
            if not placement.is_size(source):
                trial.add_input(source)
        try:
            trial.add(node)
        except Unsupported as refusal:
            found[node] = f"its kernel needs fixed sizes: {refusal}"
    if not found:
        origin = origin_of(region.nodes[0])
        raise UnsupportedError(
            f"the region that starts with {origin.op} at {origin.source} can't be exported: {error}"
        )
    return found
