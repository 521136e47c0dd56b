"""The pipeline, from the top down: place, partition, build, stitch."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import sympy
from torch import fx

from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._base.report import Fallback, GraphRecord, records
from torch_npu_backend._base.resetting import add_record
from torch_npu_backend._compile.building import build_runners
from torch_npu_backend._compile.page import render_page
from torch_npu_backend._compile.programs import Programs
from torch_npu_backend._compile.specialize import Compiled, Specializer
from torch_npu_backend._compile.stitch import stitch
from torch_npu_backend._compile.trial import Trials
from torch_npu_backend._devices import choose_device, open_device
from torch_npu_backend._devices.contract import Device
from torch_npu_backend._frontend import offload
from torch_npu_backend._frontend.capture import AtenGraph
from torch_npu_backend._frontend.digits import separate_state
from torch_npu_backend._frontend.fallbacks import list_fallbacks
from torch_npu_backend._frontend.freeze import mark_weights
from torch_npu_backend._frontend.partition import Region, format_partition, partition
from torch_npu_backend._frontend.placement import Placement, place
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._frontend.symbols import Source

NEEDS_GRADIENTS = "its graph needs gradients, and the device runs inference: use torch.no_grad()"


@dataclass(frozen=True)
class Job:
    """What all compilations of one ATen graph share."""

    device: Device
    options: Options
    record: GraphRecord
    dump: Dump
    guarded_inputs: bool


T = TypeVar("T")
# Gives what it built for each region, and the ops that prevent building one, with the reasons.
Builder = Callable[
    [Sequence[Region], Placement, Programs], tuple[dict[Region, T], dict[fx.Node, str]]
]


@dataclass(frozen=True)
class Division(Generic[T]):
    placement: Placement
    steps: Sequence[Region | fx.Node]
    built: dict[Region, T]
    regions: int  # on the chosen device
    fallbacks: list[Fallback]


def compile_graph(graph: AtenGraph, options: Options, tried: bool = True) -> Compiled:
    """Unless `tried`, an NPU's programs are used as they are, so that their faults show."""
    device = choose_device(options)
    info, dump = device.info(), Dump(options.dump_dir).part(graph.role)
    dump.write("aten.txt", lambda: graph.module.print_readable(False, include_stride=True))
    job = Job(device, options, GraphRecord(info.name, info.mode), dump, graph.role != "backward")
    target = device.target
    if target.inference_only and graph.role != "inference":
        return _compile_elsewhere(job, graph.module, NEEDS_GRADIENTS)
    mark_weights(graph.module, graph.weights if graph.role == "inference" else ())
    if not target.fixed_sizes:
        return compile_module(job, graph.module, info.reason)
    if not target.bakes_weights or graph.role != "inference":
        graph = replace(graph, weights=frozenset())
    tried = tried and target.needs_trial
    too_many = f"its graph has met more sizes than max_programs={options.max_programs}"
    overflow = on_first_call(lambda: _compile_elsewhere(job, graph.module, too_many))

    def compile_fixed(module: fx.GraphModule, arguments: Sequence[Any]) -> Compiled:
        trials = Trials(Samples(module, dict(enumerate(arguments)))) if tried else None
        return compile_module(job, module, trials=trials)

    return Specializer(graph, options, compile_fixed, overflow)


def compile_module(
    job: Job, module: fx.GraphModule, refusal: str | None = None, trials: Trials | None = None
) -> Compiled:
    """`refusal` is a reason that keeps the whole graph off the device."""
    start = time.perf_counter()
    build = functools.partial(build_runners, guarded_inputs=job.guarded_inputs)
    division = divide(job, module, build, refusal, trials=trials)
    placement, steps, runners = division.placement, division.steps, division.built
    functions = {at: runners[s].function() for at, s in enumerate(steps) if isinstance(s, Region)}
    compiled = stitch(placement, steps, functions)

    record = job.record
    if record not in records:
        record.regions, record.ops = division.regions, placement.counts()
        add_record(record)
    record.add_fallbacks(division.fallbacks)
    job.dump.write("page.html", functools.partial(render_page, placement, record))
    record.compile_seconds += time.perf_counter() - start
    return compiled


def divide(
    job: Job,
    module: fx.GraphModule,
    build: Builder[T],
    refusal: str | None = None,
    sources: dict[sympy.Symbol, Source] | None = None,
    trials: Trials | None = None,
) -> Division[T]:
    """Place each op, group the device's into regions, and build those."""
    device, options = job.device, job.options
    programs = Programs(device, options, job.record, job.dump, trials=trials)
    smallest = options.min_region_size or 1
    refused: dict[fx.Node, str] = {}
    while True:  # again for as long as building blames some ops
        placement = place(module, device, options, refusal, sources, refused)
        if (
            device.target.computes_in_float16
            and not refusal
            and separate_state(module, placement.heavy)
        ):
            continue
        if device.target.few_regions:
            steps = offload.partition_for_offload(placement, device, smallest)
        else:
            steps = partition(placement, smallest)
        job.dump.write("partition.txt", functools.partial(format_partition, placement, steps))
        fallbacks = list_fallbacks(placement, device.info(), options.fallback)
        built, blamed = build([s for s in steps if isinstance(s, Region)], placement, programs)
        if not blamed:
            break
        refused |= blamed
    programs.trials = None  # it holds the first call's tensors
    regions = len(built)
    if device.target.few_regions and fallbacks:
        # The default device compiles what an NPU leaves, so far as it can take it.
        helper = open_device(DEFAULT, options)
        leftovers = offload.place_leftovers(placement, helper, options)
        steps = offload.group_leftovers(steps, leftovers)
        record = GraphRecord(DEFAULT, "cpu", programs=job.record.helper_programs)
        helped = [step for step in steps if isinstance(step, Region) and step not in built]
        built |= build(helped, leftovers, Programs(helper, options, record, job.dump))[0]
    return Division(placement, steps, built, regions, fallbacks)


def _compile_elsewhere(job: Job, module: fx.GraphModule, reason: str) -> Compiled:
    compiled = compile_module(job, module, reason)
    warn_once(reason, f"a model runs on the CPU, not on {job.record.device}: {reason}")
    return compiled


def on_first_call(make: Callable[[], Compiled]) -> Compiled:
    """Dynamo wraps whatever a backend raises while it traces. Compiling at the first call instead
    lets our errors reach the user as themselves, and lets a failed build be tried again."""
    lock = threading.Lock()
    compiled: Compiled | None = None

    def run(arguments: list[Any]) -> Any:
        nonlocal compiled
        if compiled is None:
            with lock:
                compiled = compiled or make()
        return compiled(arguments)

    return run
