"""The pipeline, from the top down: divide a graph, make its plan, and run that."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._base.report import records
from torch_npu_backend._base.resetting import add_record
from torch_npu_backend._compile.buckets import Bucket, Buckets
from torch_npu_backend._compile.dividing import Division, ExampleCall, divide, divide_bucket
from torch_npu_backend._compile.job import Job, Purpose
from torch_npu_backend._compile.page import render_page
from torch_npu_backend._compile.parts import Part
from torch_npu_backend._compile.plan_cache import Outline, PlanCache, StoredGraph
from torch_npu_backend._compile.planning import make_plan
from torch_npu_backend._compile.region_runner import RegionRunner
from torch_npu_backend._compile.specialize import Specializer
from torch_npu_backend._devices import choose_device
from torch_npu_backend._devices.contract import Device
from torch_npu_backend._frontend.capture import AtenGraph
from torch_npu_backend._frontend.freeze import mark_weights
from torch_npu_backend._frontend.symbols import find_sources
from torch_npu_backend._run.plan import Launch
from torch_npu_backend._run.runner import Compiled, Launcher, plan_function

NEEDS_GRADIENTS = "its graph needs gradients, and the device runs inference: use torch.no_grad()"


def compile_graph(graph: AtenGraph, options: Options, purpose: Purpose = Purpose.run) -> Compiled:
    return _compile_on(choose_device(options), graph, purpose)


def compile_stored(stored: StoredGraph, options: Options) -> Compiled:
    """The default device's plans are cached too. An NPU's depend on the weights and the trial."""
    device = choose_device(options)
    info, start = device.info(), time.perf_counter()
    if info.name != DEFAULT or not info.available or options.dump_dir:
        return _compile_on(device, stored.read(), Purpose.run)
    job = Job.start(device, Purpose.run, "inference")
    plans = PlanCache(job, stored)
    if recalled := plans.recall():
        return _runnable(job, *recalled, start)
    graph = stored.read()
    mark_weights(graph.module, graph.weights)
    return _compile(job, lambda: divide(job, graph.module), plans)


def _compile_on(device: Device, graph: AtenGraph, purpose: Purpose) -> Compiled:
    job = Job.start(device, purpose, graph.role, guarded_inputs=graph.role != "backward")
    job.dump_graph(module := graph.module)
    if device.target.inference_only and graph.role != "inference":
        return _compile_elsewhere(job, module, NEEDS_GRADIENTS)
    weights = graph.weights if graph.role == "inference" else frozenset()
    mark_weights(module, weights)
    if not device.target.fixed_sizes:
        return _compile(job, lambda: divide(job, module, device.info().reason))
    return _compile_by_buckets(job, graph, job.baked_weights(module, weights))


def _compile_by_buckets(job: Job, graph: AtenGraph, baked: list[int]) -> Compiled:
    """Each bucket of sizes, and each set of the `baked` weights, is compiled when a call has it."""
    module, options = graph.module, job.options
    sources = find_sources(module.graph)
    buckets = Buckets.of(module, sources, options)

    def compile_bucket(
        frozen: Mapping[int, torch.Tensor], bucket: Bucket, call: ExampleCall
    ) -> Compiled:
        return _compile(
            job, lambda: divide_bucket(job, module, sources, frozen, buckets, bucket, call)
        )

    too_many = f"its graph has met more sizes than max_programs={options.max_programs}"
    on_cpu = on_first_call(lambda: _compile_elsewhere(job, module, too_many))

    def take_over(arguments: list[Any]) -> Any:
        job.record.taken_over += 1
        return on_cpu(arguments)

    pads_all = options.shapes == "full" or not graph.is_all_dynamic
    return Specializer(module, baked, buckets, pads_all, compile_bucket, take_over)


def divide_to_estimate(graph: AtenGraph, arguments: list[Any], device: Device) -> Division:
    """As a first call would divide it, if all trials passed. Nothing is loaded or reported."""
    job = Job.start(device, Purpose.estimate, "estimate")
    job.dump_graph(module := graph.module)
    mark_weights(module, graph.weights)
    frozen = {at: arguments[at].detach() for at in job.baked_weights(module, graph.weights)}
    sources = find_sources(module.graph)
    given = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    sizes = {symbol: source.read(given[source.node]) for symbol, source in sources.items()}
    buckets = Buckets.of(module, sources, job.options)
    call = ExampleCall(sizes, dict(enumerate(arguments)))
    return divide_bucket(job, module, sources, frozen, buckets, Bucket(sizes, {}), call)


def _compile(
    job: Job, make_division: Callable[[], Division], plans: PlanCache | None = None
) -> Compiled:
    start = time.perf_counter()
    division = make_division()
    outline = Outline.of(division, make_plan(division, job.guarded_inputs))
    parts = plans.keep(division, outline) if plans else list(division.parts.values())
    compiled = _runnable(job, outline, parts, start)
    job.dump.write("page.html", functools.partial(render_page, division.placement, job.record))
    return compiled


def _runnable(job: Job, outline: Outline, parts: list[Part], start: float) -> Compiled:
    def launcher_of(launch: Launch) -> Launcher:
        assert launch.program is not None
        return RegionRunner(parts[launch.program], launch).launcher()

    compiled = plan_function(outline.plan, {}, launcher_of)

    record = job.record
    # Each count is the largest of any bucket, so that no op on the CPU goes unseen.
    record.regions = max(record.regions, outline.regions)
    record.ops |= Counter(outline.ops)
    record.placed |= outline.by_module()
    if job.purpose is Purpose.run and record not in records:
        add_record(record)
    record.add_fallbacks(outline.fallbacks)
    record.compile_seconds += time.perf_counter() - start
    return compiled


def _compile_elsewhere(job: Job, module: fx.GraphModule, reason: str) -> Compiled:
    compiled = _compile(job, lambda: divide(job, module, reason))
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
