"""Divides a graph between a device and the CPU, and builds the regions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx

from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._base.report import Fallback, GraphRecord
from torch_npu_backend._compile.buckets import Bucket, Buckets
from torch_npu_backend._compile.job import Job, Purpose
from torch_npu_backend._compile.parts import Part, build_parts
from torch_npu_backend._compile.programs import Programs
from torch_npu_backend._compile.trial import Trials
from torch_npu_backend._devices import open_device
from torch_npu_backend._frontend import choices, offload
from torch_npu_backend._frontend.empties import drop_empty_parts
from torch_npu_backend._frontend.fallbacks import list_fallbacks
from torch_npu_backend._frontend.freeze import freeze
from torch_npu_backend._frontend.partition import Region, format_partition, partition
from torch_npu_backend._frontend.placement import Placement, place
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._frontend.state import leaves_state_to_aten, separate_state
from torch_npu_backend._frontend.symbols import Source, Symbols


@dataclass(frozen=True)
class ExampleCall:
    """A call of the graph, which trials start from."""

    sizes: Symbols
    arguments: Mapping[int, Any]  # by position


@dataclass(frozen=True)
class Division:
    placement: Placement
    steps: Sequence[Region | fx.Node]
    parts: dict[Region, Part]
    regions: int  # on the chosen device
    fallbacks: list[Fallback]


def divide(
    job: Job,
    module: fx.GraphModule,
    refusal: str | None = None,
    sources: dict[sympy.Symbol, Source] | None = None,
    trials: Trials | None = None,
    bucket: Bucket | None = None,
) -> Division:
    """Place each op, group the device's into regions, and build those."""
    device, options = job.device, job.options
    programs = Programs(device, options, job.record, job.dump, job.exports, trials, bucket)
    refused: dict[fx.Node, str] = {}
    if device.target.few_regions:
        drop_empty_parts(module)
    while True:  # again for as long as building moves some ops off the device
        placement = _place(job, module, refusal, sources, refused)
        steps = _partition(job, placement)
        fallbacks = list_fallbacks(placement, device.info(), options.fallback)
        parts = {s: Part(s, placement, programs) for s in steps if isinstance(s, Region)}
        if not (moved := build_parts(list(parts.values()), programs)):
            break
        refused |= moved
    division = Division(placement, steps, parts, len(parts), fallbacks)
    leaves_work = fallbacks or (job.exports and leaves_state_to_aten(placement))
    if device.target.few_regions and leaves_work and job.purpose is not Purpose.estimate:
        return _with_leftovers_compiled(job, division)
    return division


def divide_bucket(
    job: Job,
    module: fx.GraphModule,
    sources: Mapping[sympy.Symbol, Source],
    weights: Mapping[int, torch.Tensor],
    buckets: Buckets,
    bucket: Bucket,
    call: ExampleCall,
) -> Division:
    """For one bucket of sizes and one set of weights. Raises `NeedsExactSizes`."""
    least, most = (buckets.sizes_in(bucket, largest) for largest in (False, True))
    # Small sizes show whether the padding is hidden, and the largest reach every element.
    first = call.sizes if bucket.holds(call.sizes) else most if least is None else least
    assert first is not None
    frozen = freeze(module, bucket.exact, weights)
    inputs = frozen.graph.find_nodes(op="placeholder")
    renamed = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    kept = {s: replace(x, node=renamed[x.node], example=first[s]) for s, x in sources.items()}
    trials = None
    if job.needs_trial:
        trials = _trials(job, frozen, call, least or first, first, most or first)
    return divide(job, frozen, sources=kept if bucket.padded else {}, trials=trials, bucket=bucket)


def _trials(
    job: Job,
    module: fx.GraphModule,
    call: ExampleCall,
    least: Symbols,
    first: Symbols,
    most: Symbols,
) -> Trials:
    points = [first] if first == most else [first, most]
    samples = [Samples(module, call.arguments, sizes) for sizes in points]
    smaller = samples[:-1] + ([] if least == first else [Samples(module, call.arguments, least)])
    info = job.device.info()
    # A chip that an export names may be another than this machine's.
    is_elsewhere = not info.available or (info.mode == "hardware" and job.options.soc)
    return Trials(samples, not (job.exports and is_elsewhere), job.exports, smaller)


def _place(
    job: Job,
    module: fx.GraphModule,
    refusal: str | None,
    sources: dict[sympy.Symbol, Source] | None,
    refused: dict[fx.Node, str],
) -> Placement:
    """For an NPU this may change `module`, and add to `refused`."""
    target = job.device.target
    while True:
        placement = place(module, job.device, job.options, refusal, sources, refused, job.exports)
        has_own_memory = target.few_regions and not refusal
        if has_own_memory and separate_state(placement, target.computes_in_float16):
            continue
        tipping = [node for node in placement.rewritten if choices.may_tip(node, placement)]
        if not (tipping and job.exports and job.options.fallback):
            return placement
        refused |= dict.fromkeys(tipping, choices.IN_A_PACKAGE)


def _partition(job: Job, placement: Placement) -> list[Region | fx.Node]:
    smallest = job.options.min_region_size or 1
    if job.device.target.few_regions:
        steps = offload.partition_for_offload(placement, job.device, smallest)
    else:
        steps = partition(placement, smallest)
    job.dump.write("partition.txt", lambda: format_partition(placement, steps))
    return steps


def _with_leftovers_compiled(job: Job, division: Division) -> Division:
    """The default device compiles what an NPU leaves, so far as it can take it."""
    helper = open_device(DEFAULT, job.options)
    record = GraphRecord(DEFAULT, "cpu", programs=job.record.helper_programs)
    # One program serves all buckets, and a package has no other kind.
    programs = Programs(helper, replace(job.options, shapes="full"), record, job.dump, job.exports)
    refused: dict[fx.Node, str] = {}
    while True:
        leftovers = offload.place_leftovers(division.placement, helper, refused, job.exports)
        steps = offload.group_leftovers(division.steps, leftovers)
        regions = (s for s in steps if isinstance(s, Region) and s not in division.parts)
        parts = {region: Part(region, leftovers, programs) for region in regions}
        if not (moved := build_parts(list(parts.values()), programs)):
            return replace(division, steps=steps, parts=division.parts | parts)
        refused |= moved
