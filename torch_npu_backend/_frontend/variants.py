"""Traces of a model for the calls in which some dynamic axes have size 1.

PyTorch traces as if no dynamic size were below 2, and keeps no note of where that mattered: in a
branch, a slice, a squeeze or a broadcast. So each combination of such axes is traced by itself.
"""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch.export import Dim

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._frontend.symbols import by_name, examples_of
from torch_npu_backend._frontend.trace import Traced, trace
from torch_npu_backend._run.expressions import evaluate, symbols_in

Fixed = Mapping[str, int]  # the symbols that are too small for the first trace, with their values


def small_sizes(traced: Traced, limit: int) -> list[Fixed]:
    """With the first trace they number at most `limit`. The likeliest come first."""
    small = {
        name: range(symbol.smallest, symbol.min)
        for name, symbol in traced.signature.symbols.items()
        if symbol.smallest < symbol.min
    }
    if (needed := math.prod(len(values) + 1 for values in small.values())) > limit:
        warn_once(
            f"package variants {needed}",
            f"the package will refuse some calls in which dynamic axes have size 1: taking them "
            f"all needs {needed} traces, and max_programs is {limit}. Raise it, or give min=2 to "
            "the Dims that are never 1",
        )
    counts = sorted(range(1, len(small) + 1), key=lambda count: count not in (1, len(small)))
    every = (
        dict(zip(names, values, strict=True))
        for count in counts
        for names in itertools.combinations(small, count)
        for values in itertools.product(*map(small.__getitem__, names))
    )
    return list(itertools.islice(every, limit - 1))


def trace_variant(general: Traced, fixed: Fixed) -> Traced:
    """Raises `UnsupportedError` if the model can't be traced with those sizes."""
    inputs = general.signature.inputs
    values = {**by_name(examples_of(general.sources)), **fixed}
    shapes = [entry.tensor.shape if entry.tensor else [] for entry in inputs]
    sizes = [
        evaluate(shape if entry.tensor else entry.value if entry.is_size else None, values)
        for entry, shape in zip(inputs, shapes, strict=True)
    ]

    def as_given(position: int | None, axis: int | None, dim: Any) -> Any:
        kept = position is None or axis is None or symbols_in(shapes[position][axis]) - fixed.keys()
        return dim if kept else Dim.STATIC

    def relaxed(position: int | None, axis: int | None, dim: Any) -> Any:
        if as_given(position, axis, dim) == Dim.STATIC:
            return Dim.STATIC
        return Dim.AUTO(max=dim.max if isinstance(dim.max, int) else None)

    example = general.example
    with _without_logs():
        try:
            return trace(example.resized(sizes, as_given))
        except UnsupportedError:
            if len(fixed) == len(values) and not any(entry.is_size for entry in inputs):
                raise
        # The path for these sizes may assume more of the others than their Dims allow.
        return trace(example.resized(sizes, relaxed))


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Many models refuse a size of 1, and PyTorch would print each refusal as a failure."""
    logger = logging.getLogger(torch_private.fake_tensor.__name__)

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
