"""The pipeline: capture, place, partition, build, stitch."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import fx

from torch_npu_backend import notices
from torch_npu_backend.devices import choose_device
from torch_npu_backend.devices.contract import DeviceInfo
from torch_npu_backend.dump import Dump
from torch_npu_backend.errors import UnsupportedError
from torch_npu_backend.frontend.capture import AtenGraph, capture
from torch_npu_backend.frontend.nodes import origin_of
from torch_npu_backend.frontend.partition import Region, format_partition, partition
from torch_npu_backend.frontend.placement import Placement, place
from torch_npu_backend.frontend.stitch import stitch
from torch_npu_backend.options import Options, read_options
from torch_npu_backend.report import Fallback, GraphRecord, records
from torch_npu_backend.runtime.programs import Programs
from torch_npu_backend.runtime.region import RegionRunner

Compiled = Callable[[list[Any]], Any]


def compile_graph(graph: AtenGraph, options: Options) -> Compiled:
    start = time.perf_counter()
    device = choose_device(options)
    dump = Dump(options.dump_dir).part(graph.role)
    dump.write("aten.txt", lambda: graph.module.print_readable(False, include_stride=True))

    placement = place(graph.module, device, options, refusal=device.info().reason)
    steps = partition(placement, options.min_region_size or device.min_region_size)
    dump.write("partition.txt", lambda: format_partition(placement, steps))
    regions = {at: step for at, step in enumerate(steps) if isinstance(step, Region)}
    record = _record(placement, len(regions), device.info(), options)

    programs = Programs(device, options, record, dump)
    runners = {
        at: RegionRunner(region, placement, programs, guarded_inputs=graph.role != "backward")
        for at, region in regions.items()
    }
    _build_now([runner for runner in runners.values() if runner.is_static])
    compiled = stitch(placement, steps, {at: runner.function() for at, runner in runners.items()})

    record.compile_seconds = time.perf_counter() - start
    records.append(record)
    return compiled


def _record(
    placement: Placement, regions: int, device: DeviceInfo, options: Options
) -> GraphRecord:
    """The account of where each op runs. Raises if one leaves the device and may not."""
    origins = {node: origin_of(node) for node in placement.reasons}
    fallbacks = [Fallback(o.op, placement.reasons[node], o.source) for node, o in origins.items()]
    if fallbacks and not options.fallback:
        listed = "".join(f"\n  {f.op} at {f.source}: {f.reason}" for f in fallbacks[:10])
        raise UnsupportedError(
            f"fallback=False, but {len(fallbacks)} op(s) can't run on {device.name}:{listed}"
        )
    if fallbacks and not device.available:
        notices.warn_once(device.name, f"PyTorch will run everything, because {device.reason}")
    return GraphRecord(device.name, device.mode, regions, placement.counts(), fallbacks)


def _build_now(runners: Sequence[RegionRunner]) -> None:
    if len(runners) == 1:
        runners[0].prepare(())
    elif runners:
        bar = notices.progress("building regions", len(runners))
        with bar, ThreadPoolExecutor((os.cpu_count() or 1) + 1) as pool:
            for _ in pool.map(lambda runner: runner.prepare(()), runners):
                bar.update()


def _on_first_call(make: Callable[[], Compiled]) -> Compiled:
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


class Backend:
    """What `torch.compile(backend="npu")` calls."""

    __name__ = "npu"

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        def compile_later(graph: AtenGraph) -> Compiled:
            return _on_first_call(lambda: compile_graph(graph, read_options(options, mode)))

        return capture(module, example_inputs, compile_later)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        records.clear()
        notices.forget_warnings()


backend = Backend()
