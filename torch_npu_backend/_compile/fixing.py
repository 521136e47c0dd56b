"""Divides a graph for one bucket of sizes and one set of weights, and builds its regions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx

from torch_npu_backend._compile.buckets import Bucket, Buckets, Symbols
from torch_npu_backend._compile.dividing import Division, Job, divide
from torch_npu_backend._compile.trial import Trials
from torch_npu_backend._frontend.freeze import freeze
from torch_npu_backend._frontend.samples import Samples
from torch_npu_backend._frontend.symbols import Source


@dataclass(frozen=True)
class Call:
    """A call of the graph, which trials start from."""

    sizes: Symbols
    arguments: Mapping[int, Any]  # by position


def divide_bucket(
    job: Job,
    module: fx.GraphModule,
    sources: Mapping[sympy.Symbol, Source],
    weights: Mapping[int, torch.Tensor],
    buckets: Buckets,
    bucket: Bucket,
    call: Call,
) -> Division:
    """Raises `NeedsExactSizes`."""
    # Small sizes show whether the padding is hidden, and the largest reach every element.
    first = call.sizes if bucket.holds(call.sizes) else buckets.sizes_in(bucket, largest=False)
    last = buckets.sizes_in(bucket, largest=True) or first
    first = first or last
    assert first is not None and last is not None
    frozen = freeze(module, bucket.exact, weights)
    inputs = frozen.graph.find_nodes(op="placeholder")
    renamed = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    kept = {s: replace(x, node=renamed[x.node], example=first[s]) for s, x in sources.items()}
    trials = None
    if job.tried and job.device.target.needs_trial:
        points = [first] if first == last else [first, last]
        samples = [Samples(frozen, call.arguments, sizes) for sizes in points]
        info = job.device.info()
        # A chip that an export names may be another than this machine's.
        is_elsewhere = not info.available or (info.mode == "hardware" and job.options.soc)
        least = buckets.sizes_in(bucket, largest=False) or first
        smaller = samples[:-1] + (
            [] if least == first else [Samples(frozen, call.arguments, least)]
        )
        trials = Trials(samples, not (job.exports and is_elsewhere), job.exports, smaller)
    return divide(job, frozen, sources=kept if bucket.padded else {}, trials=trials, bucket=bucket)
