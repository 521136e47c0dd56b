"""The pipeline, from the top down: divide a graph, make its plan, and run that."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.report import GraphRecord, records
from torch_npu_backend._base.resetting import add_record
from torch_npu_backend._compile.dividing import Job, divide
from torch_npu_backend._compile.page import render_page
from torch_npu_backend._compile.planning import make_plan
from torch_npu_backend._compile.region import RegionRunner
from torch_npu_backend._compile.specialize import Specializer
from torch_npu_backend._compile.trial import Trials
from torch_npu_backend._devices import choose_device
from torch_npu_backend._frontend.capture import AtenGraph
from torch_npu_backend._frontend.freeze import mark_weights
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._run.plan import Launch
from torch_npu_backend._run.runner import Compiled, Launcher, plan_function

NEEDS_GRADIENTS = "its graph needs gradients, and the device runs inference: use torch.no_grad()"


def compile_graph(graph: AtenGraph, options: Options, tried: bool = True) -> Compiled:
    """Unless `tried`, an NPU's programs are used as they are, so that their faults show."""
    device = choose_device(options)
    info, dump = device.info(), Dump(options.dump_dir).part(graph.role)
    dump.write("aten.txt", lambda: graph.module.print_readable(False, include_stride=True))
    job = Job(device, options, GraphRecord(info.name, info.mode), dump, graph.role != "backward")
    target = device.target
    if target.inference_only and graph.role != "inference":
        return _compile_elsewhere(job, graph.module, NEEDS_GRADIENTS)
    weights = graph.weights if graph.role == "inference" else frozenset()
    mark_weights(graph.module, weights)
    if not target.fixed_sizes:
        return compile_module(job, graph.module, info.reason)
    tried = tried and target.needs_trial
    too_many = f"its graph has met more sizes than max_programs={options.max_programs}"
    on_cpu = on_first_call(lambda: _compile_elsewhere(job, graph.module, too_many))

    def compile_fixed(module: fx.GraphModule, arguments: Sequence[Any]) -> Compiled:
        trials = Trials(Samples(module, dict(enumerate(arguments)))) if tried else None
        return compile_module(job, module, trials=trials)

    baked = job.baked_weights(graph.module, weights)
    return Specializer(graph.module, baked, options.max_programs, compile_fixed, on_cpu)


def compile_module(
    job: Job, module: fx.GraphModule, refusal: str | None = None, trials: Trials | None = None
) -> Compiled:
    """`refusal` is a reason that keeps the whole graph off the device."""
    start = time.perf_counter()
    division = divide(job, module, refusal, trials=trials)
    placement, parts = division.placement, list(division.parts.values())

    def launcher_of(launch: Launch) -> Launcher:
        assert launch.program is not None
        return RegionRunner(parts[launch.program], launch).launcher()

    compiled = plan_function(make_plan(division, job.guarded_inputs), {}, launcher_of)

    record = job.record
    if record not in records:
        record.regions, record.ops = division.regions, placement.counts()
        add_record(record)
    record.add_fallbacks(division.fallbacks)
    job.dump.write("page.html", functools.partial(render_page, placement, record))
    record.compile_seconds += time.perf_counter() - start
    return compiled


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
