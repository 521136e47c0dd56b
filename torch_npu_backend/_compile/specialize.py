"""For a device whose programs fix sizes and weights: compiles a graph again for each new set."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base.memory import const_data_ptr
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.refresh import holders
from torch_npu_backend._base.storages import borrow
from torch_npu_backend._base.watcher import WeightWatch
from torch_npu_backend._compile.buckets import Bucket, Buckets, NeedsExactSizes
from torch_npu_backend._compile.dividing import ExampleCall
from torch_npu_backend._frontend.symbols import Symbols, find_sources
from torch_npu_backend._run.launch import MAX_BINDINGS
from torch_npu_backend._run.runner import Compiled

Key = tuple[tuple[int, int], ...]

# A weight that has taken this many new values is passed on each call from then on.
MAX_CHANGES = 3
KEEP_CHANGING = (
    f"some weights have taken new values {MAX_CHANGES} times, so they are now sent to the device "
    "on each call, which is slower but needs no more builds. Earlier values don't count as new if "
    "they are exact: copy them back, since undoing a merge leaves rounding errors. "
    "npu.refresh_weights() has them built in again"
)
MAX_HISTORIES = 64
MAX_EARLIER = 3  # sets of values whose programs stay loaded. Others come back from the cache


@dataclass
class FrozenModel:
    """One model's weights as they were frozen, and its function for each bucket of sizes."""

    frozen: dict[int, torch.Tensor]  # by position among the arguments; borrowed from the model
    watch: WeightWatch
    # A weak reference to a weight itself would make `swap_tensors` refuse it.
    owners: list[weakref.ref[torch.UntypedStorage]]
    functions: dict[Hashable, Compiled] = field(default_factory=dict)  # by the bucket's key
    chosen: dict[tuple[int, ...], Compiled] = field(default_factory=dict)  # by a call's sizes
    building: threading.Lock = field(default_factory=threading.Lock)
    earlier: list["FrozenModel"] = field(default_factory=list)  # of the same memory, oldest first


@dataclass
class History:
    """Of one model's weights, by position. It outlives a `FrozenModel`, as after `.data = x`."""

    digests: dict[int, bytes | None] = field(default_factory=dict)
    seen: dict[int, set[bytes | None]] = field(default_factory=lambda: defaultdict(set))
    has_returned: bool = False  # to earlier values, as a model that switches adapters does

    def note(self, digests: dict[int, bytes | None]) -> None:
        changed = [at for at, new in digests.items() if self.digests.get(at) != new]
        self.has_returned |= bool(changed) and all(digests[at] in self.seen[at] for at in changed)
        for at in changed:
            self.seen[at].add(digests[at])
        self.digests = digests

    def steady(self, positions: list[int]) -> list[int]:
        return [at for at in positions if len(self.seen[at]) <= MAX_CHANGES]


class Specializer:
    def __init__(
        self,
        module: fx.GraphModule,
        weights: list[int],
        buckets: Buckets,
        pads_all: bool,
        compile_bucket: Callable[[Mapping[int, torch.Tensor], Bucket, ExampleCall], Compiled],
        on_cpu: Compiled,
    ) -> None:
        """`weights` are the positions of the inputs to bake in. Unless it `pads_all`, a size is
        exact until it has changed. `on_cpu` takes the calls that need more than `max_programs`."""
        self._weights, self._buckets = weights, buckets
        self._compile_bucket, self._on_cpu = compile_bucket, on_cpu
        self._steady: Symbols | None = {} if pads_all else None
        self._sources = find_sources(module.graph)
        inputs = module.graph.find_nodes(op="placeholder")
        self._readers = [(inputs.index(s.node), s.read) for s in self._sources.values()]
        # Instances of a model share one graph, and are told apart by their weights' identities.
        self._instances: dict[Key, FrozenModel] = {}
        self._histories: dict[Key, History] = {}  # least recently used first
        self._lock = threading.Lock()
        holders.add(self)

    def __call__(self, arguments: list[Any]) -> Any:
        sizes = tuple(read(arguments[position]) for position, read in self._readers)
        # Programs borrow the weights' memory, which another thread must not free during the call.
        _held = [arguments[position].untyped_storage() for position in self._weights]
        with self._lock:
            instance = self._instance(arguments)
        function = instance.chosen.get(sizes) or self._choose(instance, sizes, arguments)
        return function(arguments)

    def forget(self) -> None:
        self._instances.clear()
        self._histories.clear()

    def _choose(
        self, instance: FrozenModel, sizes: tuple[int, ...], arguments: Sequence[Any]
    ) -> Compiled:
        """Only a call that needs a build waits for another."""
        symbols = dict(zip(self._sources, sizes, strict=True))
        steady = symbols if self._steady is None else self._steady
        steady = self._steady = {s: size for s, size in steady.items() if symbols[s] == size}
        while not (
            function := instance.functions.get(
                (bucket := self._buckets.holding(symbols, steady)).key
            )
        ):
            with instance.building:
                if bucket.key in instance.functions:
                    continue
                if len(instance.functions) >= self._buckets.options.max_programs:
                    return self._on_cpu
                call = ExampleCall(symbols, dict(enumerate(arguments)))
                try:
                    built = self._compile_bucket(instance.frozen, bucket, call)
                    instance.functions[bucket.key] = built
                except NeedsExactSizes as error:
                    self._buckets.stop_padding(error, bucket)
        if len(instance.chosen) < MAX_BINDINGS:
            instance.chosen[sizes] = function
        return function

    def _instance(self, arguments: Sequence[Any]) -> FrozenModel:
        key = tuple((id(arguments[at]), arguments[at]._cdata) for at in self._weights)
        old = self._instances.get(key)
        if old and not _is_in_place(old.frozen, arguments):
            old = None
        if old and old.watch.is_quiet(arguments):
            return old
        history = self._histories[key] = self._histories.pop(key, History())
        if len(self._histories) > MAX_HISTORIES:
            del self._histories[next(iter(self._histories))]
        steady = history.steady(self._weights)
        watch = WeightWatch(arguments, steady, needs_digests=True)
        history.note({at: c.digest for at, c in zip(steady, watch.contents, strict=True)})
        if old and _digests(old.watch) == _digests(watch):  # they were only read
            old.watch = watch
            return old
        self._instances.pop(key, None)
        # Only a model that is known to switch back keeps its earlier programs on the device.
        earlier = [*old.earlier, old] if old and history.has_returned else []
        if (remaining := history.steady(steady)) != steady:
            warn_once("weights keep changing", KEEP_CHANGING)
            earlier = []
        # With nothing frozen, nothing tells when the model is freed. All such share their programs.
        key = key if remaining else ()
        if key not in self._instances:
            self._instances[key] = _revived(earlier, watch) or self._freeze(
                key, arguments, remaining
            )
            for other in earlier:
                other.earlier = []
            self._instances[key].earlier = earlier[-MAX_EARLIER:]
        return self._instances[key]

    def _freeze(self, key: Key, arguments: Sequence[Any], positions: list[int]) -> FrozenModel:
        instances, watch = self._instances, WeightWatch(arguments, positions, needs_digests=True)
        storages = [arguments[position].untyped_storage() for position in positions]
        return FrozenModel(
            {position: borrow(arguments[position]) for position in positions},
            watch,
            [weakref.ref(storage, lambda _: instances.pop(key, 0)) for storage in storages],
        )


def _revived(earlier: list[FrozenModel], watch: WeightWatch) -> FrozenModel | None:
    """Takes from `earlier` the one that was frozen with the values which `watch` has found."""
    for at, model in enumerate(earlier):
        if _digests(model.watch) == _digests(watch):
            model.watch = watch
            return earlier.pop(at)
    return None


def _digests(watch: WeightWatch) -> list[bytes | None]:
    return [content.digest for content in watch.contents]


def _is_in_place(frozen: dict[int, torch.Tensor], arguments: Sequence[Any]) -> bool:
    return all(const_data_ptr(arguments[at]) == const_data_ptr(x) for at, x in frozen.items())
