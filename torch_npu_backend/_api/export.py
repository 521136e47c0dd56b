"""`npu.export`: from a model to a package."""

import dataclasses
import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.errors import OptionError, PackageError, UnsupportedError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.options import one_of, read_options
from torch_npu_backend._base.report import GraphRecord
from torch_npu_backend._base.resetting import add_record
from torch_npu_backend._base.version import versions
from torch_npu_backend._compile.keeping import Built, build_regions
from torch_npu_backend._compile.pipeline import Division, Job, divide
from torch_npu_backend._compile.plan import Parts, describe_plan
from torch_npu_backend._compile.trial import Trials
from torch_npu_backend._devices import choose_device
from torch_npu_backend._frontend.example import Example
from torch_npu_backend._frontend.freeze import freezable, freeze, mark_weights
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._frontend.trace import Traced, as_module, trace
from torch_npu_backend._frontend.variants import Fixed, small_sizes, trace_variant
from torch_npu_backend._run import files
from torch_npu_backend._run.expressions import Json, decode
from torch_npu_backend._run.settings import KEPT_OPTIONS
from torch_npu_backend._run.staging import require_replaceable


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    weights: str = "internal",
    options: Mapping[str, Any] | None = None,
) -> Path:
    """Compile `model(*args, **kwargs)` for inference, write it to `path`, and return that path.

    `dynamic_shapes` is as for `torch.export.export`. `weights` is "internal", "combined" (one file
    beside the package) or "individual" (a file each). `options` are those of `torch.compile`.
    """
    path, mode = Path(path).expanduser(), _check_arguments(model, args, kwargs, weights)
    require_replaceable(path)
    job = _job(options)
    traced = trace(Example.of(as_module(model), args, kwargs or {}, dynamic_shapes))
    if job.device.target.fixed_sizes:
        _require_few_sizes(job, traced.signature, lowest="smallest")
    small, refused = _trace_small_sizes(job, traced)
    written = [tensor for each in (traced, *(t for _, t in small)) for tensor in each.written]

    start, parts = time.perf_counter(), Parts()
    plans = _plans(job, traced, written, parts)
    variants = [_variant(job, fixed, each, written, parts) for fixed, each in small]
    manifest = {
        "made_with": versions(),
        "device": job.record.device,
        "options": {name: getattr(job.options, name) for name in KEPT_OPTIONS},
        "signature": traced.signature,
        "plans": plans,
        "variants": variants + refused,
        "programs": [
            {
                "device": kept.device,
                "example_sizes": sizes,
                "files": list(kept.artifact.files),
                "manifest": kept.artifact.manifest,
            }
            for kept, sizes in parts.programs.items()
        ],
    }
    artifacts = [kept.artifact for kept in parts.programs]
    try:
        files.write(path, manifest, artifacts, parts.store.tensors, mode)
    except OSError as error:
        raise PackageError(f"can't write {path}: {error}") from error
    job.record.regions, job.record.ops = plans[0]["regions"], Counter(plans[0]["ops"])
    job.record.compile_seconds = time.perf_counter() - start
    add_record(job.record)
    return path


def _check_arguments(model: Any, args: Any, kwargs: Any, weights: Any) -> str:
    if isinstance(model, torch.export.ExportedProgram):
        raise TypeError("model is an ExportedProgram: give its .module(), and dynamic_shapes again")
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (x,), not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    try:
        return one_of(weights, files.MODES)
    except ValueError as error:
        raise OptionError(f"bad value {weights!r} for weights: {error}") from None


def _job(given: Mapping[str, Any] | None) -> Job:
    options = read_options(given)
    if options.check_overflow:
        warn_once("package check_overflow", "a package ignores the option 'check_overflow'")
        options = dataclasses.replace(options, check_overflow=False)
    device = choose_device(options, to_export=True)
    info = device.info()
    dump = Dump(options.dump_dir).part("package")
    return Job(device, options, GraphRecord(info.name, info.mode), dump, guarded_inputs=True)


def _trace_small_sizes(job: Job, general: Traced) -> tuple[list[tuple[Fixed, Traced]], list[Json]]:
    traces, refused = [], []
    for fixed in small_sizes(general, job.options.max_programs):
        try:
            traces.append((fixed, trace_variant(general, fixed)))
        except UnsupportedError as error:  # mostly because eager refuses these sizes too
            refused.append({"fixed": fixed, "refusal": str(error).partition("\n")[0]})
    return traces, refused


def _variant(
    job: Job, fixed: Fixed, traced: Traced, written: Sequence[torch.Tensor], parts: Parts
) -> Json:
    try:
        plans = _plans(job, traced, written, parts)
    except UnsupportedError as error:
        warn_once(str(error), f"the package will refuse a dynamic size of 1, because there {error}")
        return {"fixed": fixed, "refusal": str(error)}
    return {"fixed": fixed, "signature": traced.signature, "plans": plans}


def _plans(job: Job, traced: Traced, written: Sequence[torch.Tensor], parts: Parts) -> list[Json]:
    job.dump.write("aten.txt", lambda: traced.module.print_readable(False, include_stride=True))
    # A buffer that only another trace writes to must not be frozen in this one.
    changing = {tensor.untyped_storage().data_ptr() for tensor in written}
    steady = [
        position
        for position, (_, tensor) in traced.weights.items()
        if not changing or tensor.untyped_storage().data_ptr() not in changing
    ]
    mark_weights(traced.module, steady, state=traced.weights.keys() - steady)
    plans = []
    for sizes, division in _divisions(job, traced, steady):
        plans.append({"sizes": sizes} | describe_plan(division, traced, parts))
        job.record.add_fallbacks(division.fallbacks)
    return plans


def _divisions(
    job: Job, traced: Traced, steady: list[int]
) -> Iterator[tuple[list[int] | None, Division[Built]]]:
    """One for all sizes, or else one for each value of the symbols."""
    if not job.device.target.fixed_sizes:
        yield None, divide(job, traced.module, build_regions, sources=traced.sources)
        return
    bakes = job.device.target.bakes_weights and job.options.freeze is not False
    fixed = freezable(traced.module, steady) if bakes else []
    frozen = {position: traced.weights[position][1] for position in fixed}
    for sizes in _all_sizes(job, traced):
        module = freeze(traced.module, dict(zip(traced.sources, sizes, strict=True)), frozen)
        trials = _trials(job, traced, module, sizes) if job.device.target.needs_trial else None
        yield list(sizes), divide(job, module, build_regions, sources={}, trials=trials)


def _trials(job: Job, traced: Traced, module: fx.GraphModule, sizes: Sequence[int]) -> Trials:
    """The example serves at its own sizes. At others, the trial has only seeded inputs."""
    arguments = {position: tensor for position, (_, tensor) in traced.weights.items()}
    if list(sizes) == [source.example for source in traced.sources.values()]:
        count = len(module.graph.find_nodes(op="placeholder"))
        positions = (position for position in range(count) if position not in traced.weights)
        leaves = tree_leaves((traced.example.args, traced.example.kwargs))
        arguments |= dict(zip(positions, leaves, strict=True))
    info = job.device.info()
    # A chip that is named may be another than this machine's.
    runs = info.available and not (info.mode == "hardware" and job.options.soc)
    return Trials(Samples(module, arguments), runs, exports=True)


def _require_few_sizes(job: Job, signature: Json, lowest: str) -> None:
    symbols, limit = signature["symbols"], job.options.max_programs
    counts = [math.inf if s["max"] is None else s["max"] - s[lowest] + 1 for s in symbols.values()]
    if math.prod(counts) > limit:
        inputs = signature["inputs"]
        labels = dict.fromkeys(
            repr(inputs[symbol["input"]]["label"]) for symbol in symbols.values()
        )
        raise UnsupportedError(
            f"{job.record.device} needs a program for each set of sizes, and dynamic_shapes gives "
            f"{' and '.join(labels)} more than max_programs={limit}. Give each Dim a min and max"
        )


def _all_sizes(job: Job, traced: Traced) -> list[tuple[int, ...]]:
    _require_few_sizes(job, traced.signature, lowest="min")
    symbols = traced.signature["symbols"]
    conditions = list(map(decode, traced.signature["conditions"]))
    every = itertools.product(*(range(s["min"], s["max"] + 1) for s in symbols.values()))
    named = (dict(zip(symbols, sizes, strict=True)) for sizes in every)
    return [tuple(sizes.values()) for sizes in named if all(holds(sizes) for holds in conditions)]
