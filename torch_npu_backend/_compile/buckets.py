"""Which sizes share a program on a device that needs fixed ones. Compiling and exporting agree."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_npu_backend._base.options import Options
from torch_npu_backend._frontend.expressions import conditions_on
from torch_npu_backend._frontend.nodes import tensors_of, value_of
from torch_npu_backend._frontend.symbols import Source, Symbols, by_name
from torch_npu_backend._run.expressions import Expr, evaluate

# An NPU takes about as long for this many rows as for one, since both read all the weights.
SMALLEST_LENGTH = 32
MOST_GUESSES = 4096  # at sizes that meet all that tracing assumed


@dataclass(frozen=True)
class Bucket:
    exact: Symbols
    padded: Mapping[sympy.Symbol, range]  # the values that each takes

    def ends(self, symbol: sympy.Symbol) -> list[int]:
        """The least and the greatest value."""
        values = self.padded.get(symbol) or [self.exact[symbol]]
        return [values[0], values[-1]]

    @property
    def key(self) -> Hashable:
        return frozenset({**self.exact, **self.padded}.items())

    def holds(self, sizes: Symbols) -> bool:
        return all(sizes[symbol] == size for symbol, size in self.exact.items()) and all(
            sizes[symbol] in values for symbol, values in self.padded.items()
        )


class NeedsExactSizes(Exception):
    """These symbols can't be padded."""

    def __init__(self, reason: str, symbols: set[sympy.Symbol]) -> None:
        super().__init__(reason)
        self.symbols = symbols


@dataclass
class Buckets:
    """Those of one ATen graph."""

    options: Options
    limits: dict[sympy.Symbol, tuple[int, int | None]]  # each symbol's least and greatest value
    conditions: list[Expr]  # what tracing assumed of them, beyond that
    batches: set[sympy.Symbol]
    exact: dict[sympy.Symbol, str] = field(default_factory=dict)  # why each can't be padded

    @staticmethod
    def of(
        module: fx.GraphModule, sources: Mapping[sympy.Symbol, Source], options: Options
    ) -> "Buckets":
        buckets = Buckets(options, {}, [], _batches(module.graph))
        if options.shapes == "strict":
            buckets.exact = dict.fromkeys(sources, 'shapes is "strict"')
        if sources:
            environment = _environment(next(iter(sources.values())))
            for symbol in sources:
                known = environment.var_to_range[symbol]
                least, most = (
                    n if isinstance(n, sympy.Integer) else None for n in (known.lower, known.upper)
                )
                buckets.limits[symbol] = (
                    max(int(least or 0), 0),
                    None if most is None else int(most),
                )
            buckets.conditions = conditions_on(sources.keys(), environment)
        return buckets

    def stop_padding(self, error: NeedsExactSizes, bucket: Bucket) -> None:
        symbols = (error.symbols & bucket.padded.keys()) or bucket.padded.keys()
        self.exact |= dict.fromkeys(symbols, str(error))

    def holding(self, sizes: Symbols, steady: Symbols) -> Bucket:
        """The bucket for a call. The `steady` symbols have had only one value so far."""
        exact = {s: n for s, n in sizes.items() if s in self.exact or s in steady or n < 1}
        return Bucket(exact, {s: self._around(s, n) for s, n in sizes.items() if s not in exact})

    def count(self) -> float:
        return math.prod(
            math.inf
            if most is None
            else most - least + 1
            if s in self.exact
            else len(self._ranges(s))
            for s, (least, most) in self.limits.items()
        )

    def every(self) -> Iterator[Bucket]:
        """All that a call can meet, from the smallest up. Each symbol needs a greatest value."""
        for chosen in itertools.product(*map(self._ranges, self.limits)):
            ranges = dict(zip(self.limits, chosen, strict=True))
            exact = {symbol: values[0] for symbol, values in ranges.items() if len(values) == 1}
            yield Bucket(exact, {s: values for s, values in ranges.items() if s not in exact})

    def has_sizes(self, bucket: Bucket) -> bool:
        return any(self.sizes_in(bucket, largest) is not None for largest in (True, False))

    def sizes_in(self, bucket: Bucket, largest: bool) -> Symbols | None:
        """The largest or the smallest sizes that the graph was traced for, if some are found."""
        share = int(MOST_GUESSES ** (1 / max(len(bucket.padded), 1)))
        guesses = (values[:: -1 if largest else 1][:share] for values in bucket.padded.values())
        for chosen in itertools.product(*guesses):
            sizes = {**bucket.exact, **dict(zip(bucket.padded, chosen, strict=True))}
            try:
                if all(evaluate(self.conditions, by_name(sizes))):
                    return sizes
            except ZeroDivisionError:
                continue
        return None

    def _ranges(self, symbol: sympy.Symbol) -> list[range]:
        (least, most), found = self.limits[symbol], []
        assert most is not None
        if symbol in self.exact:
            return [range(size, size + 1) for size in range(least, most + 1)]
        while least <= most:
            found.append(self._around(symbol, least))
            least = found[-1].stop
        return found

    def _around(self, symbol: sympy.Symbol, size: int) -> range:
        """The user's buckets, and beyond them powers of two."""
        given, (least, most) = self.options.buckets, self.limits[symbol]
        first = 2 if symbol in self.batches else SMALLEST_LENGTH
        powers = (first << doublings for doublings in itertools.count())
        for top in itertools.chain(given, (n for n in powers if n > max(given, default=0))):
            if top >= size:
                break
            least = max(least, top + 1)
        return range(min(least, size), max(min(top, most or top), size) + 1)


def _batches(graph: fx.Graph) -> set[sympy.Symbol]:
    """The symbols that count whole sequences or images, so that each unit of padding is costly."""
    firsts: Iterator[Any] = (
        t.shape[0] for node in graph.nodes for t in tensors_of(node) if t.dim() >= 3
    )
    return {size.node.expr for size in firsts if isinstance(size, torch.SymInt)}


def _environment(source: Source) -> ShapeEnv:
    return source.read(value_of(source.node)).node.shape_env
