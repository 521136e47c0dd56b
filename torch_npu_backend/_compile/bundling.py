"""From the examples of a model's methods to their plans, which share one bundle."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence

from torch import fx

from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.report import PLACES
from torch_npu_backend._base.torch_private import pytree
from torch_npu_backend._compile.dividing import Division, Job, divide
from torch_npu_backend._compile.planning import Bundle, make_plan
from torch_npu_backend._compile.trial import Trials
from torch_npu_backend._frontend.example import Example
from torch_npu_backend._frontend.freeze import freeze, mark_weights
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._frontend.trace import Traced, trace
from torch_npu_backend._frontend.variants import Fixed, small_sizes, trace_variant
from torch_npu_backend._run.arguments import Signature
from torch_npu_backend._run.expressions import evaluate
from torch_npu_backend._run.manifest import FORWARD, Bucket, Method, Trace, Variant
from torch_npu_backend._run.weights import Store


def build_methods(job: Job, examples: Mapping[str, Example]) -> tuple[dict[str, Method], Bundle]:
    """All are traced before any is built: a buffer that one trace writes to is frozen in none."""
    traced = {}
    for name, example in examples.items():
        with _naming(name):
            traced[name] = _trace_all_sizes(job, example)
    _require_kept_state({name: general for name, (general, _) in traced.items()})
    traces = [t for general, small in traced.values() for t in (general, *(t for _, t in small))]
    written = (tensor for t in traces if isinstance(t, Traced) for tensor in t.written)
    bundle, methods = Bundle(Store({tensor.untyped_storage() for tensor in written})), {}
    start = time.perf_counter()
    for name, (general, small) in traced.items():
        with _naming(name):
            first = _build(job, general, bundle)
            methods[name] = Method(first, [_variant(job, *each, bundle) for each in small])
    job.record.compile_seconds = time.perf_counter() - start
    return methods, bundle


def _require_kept_state(traces: Mapping[str, Traced]) -> None:
    for (name, writer), (other, reader) in itertools.product(traces.items(), repeat=2):
        for path, old in writer.replaced.items():
            if reader.reads(old):
                raise UnsupportedError(
                    f"{name} replaces the tensor {path!r}, which {other} reads. A package keeps "
                    "state only in the exported module's buffers, whose shapes and dtypes must "
                    "stay as they are"
                )


@contextlib.contextmanager
def _naming(method: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, TypeError) as error:
        if method != FORWARD:
            error.args = (f"in the method {method!r}: {error}",)
        raise


def _trace_all_sizes(job: Job, example: Example) -> tuple[Traced, list[tuple[Fixed, Traced | str]]]:
    """The general trace, and for each set of small sizes its trace, or why there is none."""
    general = trace(example)
    if job.device.target.fixed_sizes:
        _require_few_sizes(job, general.signature)
    small: list[tuple[Fixed, Traced | str]] = []
    for fixed in small_sizes(general, job.options.max_programs):
        try:
            small.append((fixed, trace_variant(general, fixed)))
        except UnsupportedError as error:  # mostly because eager refuses these sizes too
            small.append((fixed, str(error).partition("\n")[0]))
    return general, small


def _variant(job: Job, fixed: Fixed, traced: Traced | str, bundle: Bundle) -> Variant:
    if isinstance(traced, str):
        return Variant(dict(fixed), None, traced)
    try:
        return Variant(dict(fixed), _build(job, traced, bundle), None)
    except UnsupportedError as error:
        warn_once(str(error), f"the package will refuse a dynamic size of 1, because there {error}")
        return Variant(dict(fixed), None, str(error))


def _build(job: Job, traced: Traced, bundle: Bundle) -> Trace:
    job.dump.write("aten.txt", lambda: traced.module.print_readable(False, include_stride=True))
    steady = [at for at, (_, tensor) in traced.weights.items() if not bundle.store.is_state(tensor)]
    mark_weights(traced.module, steady, state=traced.weights.keys() - steady)
    buckets = []
    for sizes, division in _divisions(job, traced, steady):
        plan = make_plan(division, job.guarded_inputs, bundle, traced.weights)
        counts = division.placement.counts()
        ops = {place: counts[place] for place in PLACES}
        buckets.append(Bucket(sizes, plan, division.regions, ops, division.fallbacks))
        job.record.add_fallbacks(division.fallbacks)
    return Trace(traced.signature, buckets)


def _divisions(
    job: Job, traced: Traced, steady: list[int]
) -> Iterator[tuple[list[int] | None, Division]]:
    """One for all sizes, or else one for each value of the symbols."""
    if not job.device.target.fixed_sizes:
        yield None, divide(job, traced.module, sources=traced.sources)
        return
    frozen = {at: traced.weights[at][1] for at in job.baked_weights(traced.module, steady)}
    for sizes in _all_sizes(job, traced):
        module = freeze(traced.module, dict(zip(traced.sources, sizes, strict=True)), frozen)
        trials = _trials(job, traced, module, sizes) if job.device.target.needs_trial else None
        yield list(sizes), divide(job, module, sources={}, trials=trials)


def _trials(job: Job, traced: Traced, module: fx.GraphModule, sizes: Sequence[int]) -> Trials:
    """The example serves at its own sizes. At others, the trial has only seeded inputs."""
    arguments = {position: tensor for position, (_, tensor) in traced.weights.items()}
    if list(sizes) == [source.example for source in traced.sources.values()]:
        count = len(module.graph.find_nodes(op="placeholder"))
        positions = (position for position in range(count) if position not in traced.weights)
        leaves = pytree.tree_leaves((traced.example.args, traced.example.kwargs))
        arguments |= dict(zip(positions, leaves, strict=True))
    info = job.device.info()
    # A chip that is named may be another than this machine's.
    runs = info.available and not (info.mode == "hardware" and job.options.soc)
    return Trials(Samples(module, arguments), runs, needs_replay=True)


def _require_few_sizes(job: Job, signature: Signature) -> None:
    symbols, limit = signature.symbols.values(), job.options.max_programs
    if math.prod(math.inf if s.max is None else s.max - s.smallest + 1 for s in symbols) > limit:
        labels = dict.fromkeys(repr(signature.inputs[symbol.input].label) for symbol in symbols)
        raise UnsupportedError(
            f"{job.record.device} needs a program for each set of sizes, and dynamic_shapes gives "
            f"{' and '.join(labels)} more than max_programs={limit}. Give each Dim a min and max"
        )


def _all_sizes(job: Job, traced: Traced) -> list[tuple[int, ...]]:
    _require_few_sizes(job, traced.signature)
    symbols, conditions = traced.signature.symbols, traced.signature.conditions
    every = itertools.product(*(range(s.min, (s.max or 0) + 1) for s in symbols.values()))
    return [
        sizes
        for sizes in every
        if all(evaluate(conditions, dict(zip(symbols, sizes, strict=True))))
    ]
