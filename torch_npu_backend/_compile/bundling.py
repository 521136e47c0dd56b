"""From the examples of a model's methods to their plans, which share one bundle."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.report import PLACES
from torch_npu_backend._base.torch_private import pytree
from torch_npu_backend._compile.buckets import Buckets, NeedsExactSizes
from torch_npu_backend._compile.dividing import Division, ExampleCall, divide, divide_bucket
from torch_npu_backend._compile.job import Job
from torch_npu_backend._compile.planning import Bundle, make_plan
from torch_npu_backend._compile.weight_store import Store
from torch_npu_backend._frontend.example import Example
from torch_npu_backend._frontend.freeze import mark_weights
from torch_npu_backend._frontend.naming import Site, name_modules, refusing_listed_in_control_flow
from torch_npu_backend._frontend.symbols import examples_of
from torch_npu_backend._frontend.trace import Traced, trace
from torch_npu_backend._frontend.variants import Fixed, small_sizes, trace_variant
from torch_npu_backend._run.arguments import Signature
from torch_npu_backend._run.manifest import FORWARD, Bucket, Method, Trace, Variant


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
    with refusing_listed_in_control_flow(example.module, job.options.cpu_modules):
        general = trace(example)
    if job.device.target.fixed_sizes:
        _require_few(job, general.signature, _buckets(job, general))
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
    job.dump_graph(traced.module)
    name_modules(traced.module, Site(traced.example.module, True), job.options.cpu_modules)
    steady = [at for at, (_, tensor) in traced.weights.items() if not bundle.store.is_state(tensor)]
    mark_weights(traced.module, steady, state=traced.weights.keys() - steady)
    buckets = []
    for sizes, division in _divisions(job, traced, steady):
        plan = make_plan(division, job.guarded_inputs, bundle, traced.weights)
        counts = division.placement.counts()
        ops = {place: counts[place] for place in PLACES}
        buckets.append(Bucket(sizes, plan, division.regions, ops, division.fallbacks))
        job.record.placed |= division.placement.by_module()
        job.record.add_fallbacks(division.fallbacks)
    return Trace(_within_buckets(job, traced.signature), buckets)


def _divisions(
    job: Job, traced: Traced, steady: list[int]
) -> list[tuple[list[list[int]] | None, Division]]:
    """One for all sizes, or else one for each bucket, with the range of each symbol."""
    module, sources = traced.module, traced.sources
    if not job.device.target.fixed_sizes:
        return [(None, divide(job, module, sources=sources))]
    frozen = {at: traced.weights[at][1] for at in job.baked_weights(module, steady)}
    buckets, call = _buckets(job, traced), _example_call(traced)
    while True:  # again for as long as some size turns out to need exact values
        _require_few(job, traced.signature, buckets)
        found: list[tuple[list[list[int]] | None, Division]] = []
        for bucket in buckets.every():
            if not (bucket.holds(call.sizes) or buckets.has_sizes(bucket)):
                continue
            try:
                division = divide_bucket(job, module, sources, frozen, buckets, bucket, call)
            except NeedsExactSizes as error:
                buckets.stop_padding(error, bucket)
                break
            found.append(([bucket.ends(symbol) for symbol in sources], division))
        else:
            return found


def _buckets(job: Job, traced: Traced) -> Buckets:
    signature = _within_buckets(job, traced.signature)
    limits = {
        s: (signature.symbols[s.name].min, signature.symbols[s.name].max) for s in traced.sources
    }
    buckets = Buckets.of(traced.module, traced.sources, job.options)
    return replace(buckets, limits=limits, conditions=signature.conditions)


def _within_buckets(job: Job, signature: Signature) -> Signature:
    """A package takes no size beyond the buckets that the user has named."""
    given = job.options.buckets
    if not (given and job.device.target.fixed_sizes and job.options.shapes != "strict"):
        return signature
    symbols = {
        name: replace(symbol, max=max(min(symbol.max or given[-1], given[-1]), symbol.min))
        for name, symbol in signature.symbols.items()
    }
    return replace(signature, symbols=symbols)


def _example_call(traced: Traced) -> ExampleCall:
    arguments = {position: tensor for position, (_, tensor) in traced.weights.items()}
    count = len(traced.module.graph.find_nodes(op="placeholder"))
    positions = (position for position in range(count) if position not in traced.weights)
    leaves = pytree.tree_leaves((traced.example.args, traced.example.kwargs))
    arguments |= dict(zip(positions, leaves, strict=True))
    return ExampleCall(examples_of(traced.sources), arguments)


def _require_few(job: Job, signature: Signature, buckets: Buckets) -> None:
    if (count := buckets.count()) <= job.options.max_programs:
        return
    device, symbols = job.record.device, signature.symbols
    labels = {name: repr(signature.inputs[symbol.input].label) for name, symbol in symbols.items()}
    if count == math.inf:
        unbounded = (labels[s.name] for s, (_, most) in buckets.limits.items() if most is None)
        raise UnsupportedError(
            f"{device} needs fixed sizes, and dynamic_shapes sets no limit for "
            f"{' and '.join(dict.fromkeys(unbounded))}. Give each Dim a max, or name the buckets"
        )
    why = "".join(f" Each size needs its own, since {why}." for why in set(buckets.exact.values()))
    raise UnsupportedError(
        f"{device} needs {count} programs for the sizes of "
        f"{' and '.join(dict.fromkeys(labels.values()))}, more than "
        f"max_programs={job.options.max_programs}.{why} Narrow the Dims, name fewer buckets, or "
        "raise max_programs"
    )
