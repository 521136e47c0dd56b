"""For a device whose programs fix sizes and weights: compiles a graph again for each new set."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base.memory import const_data_ptr
from torch_npu_backend._base.refresh import holders
from torch_npu_backend._base.storages import borrow
from torch_npu_backend._base.watcher import WeightWatch
from torch_npu_backend._compile.buckets import Bucket, Buckets, NeedsExactSizes, Symbols
from torch_npu_backend._compile.fixing import Call
from torch_npu_backend._frontend.symbols import find_sources
from torch_npu_backend._run.launch import MAX_BINDINGS
from torch_npu_backend._run.runner import Compiled

Key = tuple[tuple[int, int], ...]

# A weight that has changed this often is state, and is passed on each call from then on.
MAX_CHANGES = 3
MAX_HISTORIES = 64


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


@dataclass
class History:
    """Of one model's weights, by position. It outlives a `FrozenModel`, as after `.data = x`."""

    digests: dict[int, bytes | None] = field(default_factory=dict)
    changes: Counter[int] = field(default_factory=Counter)

    def note(self, digests: dict[int, bytes | None]) -> None:
        self.changes.update(at for at, new in digests.items() if self.digests.get(at, new) != new)
        self.digests = digests


class Specializer:
    def __init__(
        self,
        module: fx.GraphModule,
        weights: list[int],
        buckets: Buckets,
        pads_all: bool,
        compile_bucket: Callable[[Mapping[int, torch.Tensor], Bucket, Call], Compiled],
        on_cpu: Compiled,
    ) -> None:
        """`weights` are the positions of the inputs to bake in. Unless it `pads_all`, a size is
        exact until it has changed. `on_cpu` takes the calls that need more than `max_programs`."""
        self._weights, self._buckets = weights, buckets
        self._compile_bucket, self._on_cpu = compile_bucket, on_cpu
        self._steady: Symbols | None = {} if pads_all else None
        self._sources = find_sources(module.graph)
        inputs = module.graph.find_nodes(op="placeholder")
        self._readers = [(inputs.index(s.node), s.method, s.axis) for s in self._sources.values()]
        # Instances of a model share one graph, and are told apart by their weights' identities.
        self._instances: dict[Key, FrozenModel] = {}
        self._histories: dict[Key, History] = {}  # least recently used first
        self._lock = threading.Lock()
        holders.add(self)

    def __call__(self, arguments: list[Any]) -> Any:
        sizes = tuple(
            getattr(arguments[position], method)(axis) if method else arguments[position]
            for position, method, axis in self._readers
        )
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
                call = Call(symbols, dict(enumerate(arguments)))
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
        steady = [at for at in self._weights if history.changes[at] < MAX_CHANGES]
        watch = WeightWatch(arguments, steady, needs_digests=True)
        history.note({at: c.digest for at, c in zip(steady, watch.contents, strict=True)})
        if old and old.watch.contents == watch.contents:  # they were only read
            old.watch = watch
            return old
        self._instances.pop(key, None)
        steady = [at for at in steady if history.changes[at] < MAX_CHANGES]
        # With nothing frozen, nothing tells when the model is freed. All such share their programs.
        key = key if steady else ()
        if key not in self._instances:
            self._instances[key] = self._freeze(key, arguments, steady)
        return self._instances[key]

    def _freeze(self, key: Key, arguments: Sequence[Any], positions: list[int]) -> FrozenModel:
        instances, watch = self._instances, WeightWatch(arguments, positions, needs_digests=True)
        storages = [arguments[position].untyped_storage() for position in positions]
        return FrozenModel(
            {position: borrow(arguments[position]) for position in positions},
            watch,
            [weakref.ref(storage, lambda _: instances.pop(key, 0)) for storage in storages],
        )


def _is_in_place(frozen: dict[int, torch.Tensor], arguments: Sequence[Any]) -> bool:
    return all(const_data_ptr(arguments[at]) == const_data_ptr(x) for at, x in frozen.items())
