"""Places, partitions and builds a traced graph as the backend does, but for every size that the
package will take, and keeping the programs as artifacts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import sympy
from torch import fx

from npu_codegen.errors import Unsupported
from torch_npu_backend.artifacts.format import Artifact
from torch_npu_backend.backend import Job, list_fallbacks
from torch_npu_backend.devices import DEFAULT, open_device
from torch_npu_backend.devices.contract import Device
from torch_npu_backend.errors import UnsupportedError
from torch_npu_backend.frontend import offload
from torch_npu_backend.frontend.lower import Lowering
from torch_npu_backend.frontend.nodes import is_item, origin_of
from torch_npu_backend.frontend.partition import Region, format_partition, partition
from torch_npu_backend.frontend.placement import Placement, place
from torch_npu_backend.frontend.regions import lower_region
from torch_npu_backend.frontend.symbols import Sizes, Source, evaluate
from torch_npu_backend.report import Fallback, GraphRecord
from torch_npu_backend.runtime.culprits import blame
from torch_npu_backend.runtime.programs import Programs, Unbuildable


@dataclass(frozen=True, eq=False)
class Kept:
    """A program in place of its executable: it may be for a chip that this machine can't run."""

    device: str
    artifact: Artifact

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return 0


@dataclass(frozen=True)
class Keeper:
    """A device that builds, and doesn't load."""

    device: Device

    def load(self, artifact: Artifact) -> Kept:
        return Kept(self.device.info().name, artifact)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.device, name)


@dataclass(frozen=True)
class Built:
    program: Kept | None  # None if there is nothing to compute
    sizes: list[sympy.Expr]
    example_sizes: list[int]


@dataclass(frozen=True)
class Division:
    placement: Placement
    steps: Sequence[Region | fx.Node]
    built: dict[Region, Built]
    regions: int  # on the chosen device
    fallbacks: list[Fallback]


def divide_and_build(
    job: Job, module: fx.GraphModule, sources: dict[sympy.Symbol, Source]
) -> Division:
    device, options = job.device, job.options
    programs = _programs(device, job, job.record)
    divide = offload.partition_for_offload if device.specializes else partition
    refused: dict[fx.Node, str] = {}
    while True:  # again for as long as building blames some ops
        placement = place(module, device, options, None, sources, refused)
        steps = divide(placement, options.min_region_size or device.min_region_size)
        fallbacks = list_fallbacks(placement, job)
        built, blamed = _build([s for s in steps if isinstance(s, Region)], placement, programs)
        if not blamed:
            break
        refused |= blamed
    job.dump.write("partition.txt", lambda: format_partition(placement, steps))
    regions = len(built)
    if device.specializes and fallbacks:
        helper = open_device(DEFAULT, options)
        leftovers = offload.place_leftovers(placement, helper, options)
        steps = offload.group_leftovers(steps, leftovers)
        record = GraphRecord(DEFAULT, "cpu", programs=job.record.helper_programs)
        helped = [step for step in steps if isinstance(step, Region) and step not in built]
        built |= _build(helped, leftovers, _programs(helper, job, record))[0]
    return Division(placement, steps, built, regions, fallbacks)


def _programs(device: Device, job: Job, record: GraphRecord) -> Programs:
    return Programs(cast(Device, Keeper(device)), job.options, record, job.dump)


def _build(
    regions: Sequence[Region], placement: Placement, programs: Programs
) -> tuple[dict[Region, Built], dict[fx.Node, str]]:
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
    if all(0 in result.shape for result in graph.results) and not any(
        node.op in ("library", "custom") for node in graph.nodes
    ):
        return Built(None, [], [])
    values = [int(evaluate(expr, examples)) for expr in sizes.symbols]
    return Built(cast(Kept, programs.obtain(graph, values)), list(sizes.symbols), values)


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
