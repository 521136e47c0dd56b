"""For a device whose programs fix sizes and weights: compiles a graph again for each new set."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from torch_npu_backend._frontend.capture import AtenGraph
from torch_npu_backend._frontend.freeze import freezable, freeze
from torch_npu_backend._frontend.symbols import find_sources
from torch_npu_backend._options import Options
from torch_npu_backend._runtime.refresh import glance, holders

Compiled = Callable[[list[Any]], Any]
Stamps = list[tuple[int, int, bytes]]

# A weight that has changed this often is state, and is passed on each call from then on.
MAX_CHANGES = 3


@dataclass
class Instance:
    """One model's weights as they were frozen, and its function for each set of sizes."""

    watchers: list[weakref.ref[torch.Tensor]]
    changes: Counter[int] = field(default_factory=Counter)  # by position among the arguments
    # Aliases: they keep a freed address from being reused, but not the model alive.
    frozen: dict[int, torch.Tensor] = field(default_factory=dict)
    stamps: Stamps = field(default_factory=list)
    functions: dict[tuple[int, ...], Compiled] = field(default_factory=dict)


class Specializer:
    def __init__(
        self,
        graph: AtenGraph,
        options: Options,
        compile_fixed: Callable[[fx.GraphModule], Compiled],
        overflow: Compiled,
    ) -> None:
        """`overflow` takes the calls whose sizes come after the first `max_programs`."""
        self._module, self._limit = graph.module, options.max_programs
        self._compile_fixed, self._overflow = compile_fixed, overflow
        self._weights = [] if options.freeze is False else freezable(graph.module, graph.weights)
        self._sources = find_sources(graph.module.graph)
        inputs = graph.module.graph.find_nodes(op="placeholder")
        self._readers = [(inputs.index(s.node), s.method, s.axis) for s in self._sources.values()]
        # Instances of a model share one graph, and are told apart by their weights' identities.
        self._instances: dict[tuple[int, ...], Instance] = {}
        self._lock = threading.Lock()
        holders.add(self)

    def __call__(self, arguments: list[Any]) -> Any:
        sizes = tuple(
            getattr(arguments[position], method)(axis) if method else arguments[position]
            for position, method, axis in self._readers
        )
        with self._lock:
            function = self._function(self._instance(arguments), sizes)
        return function(arguments)

    def forget(self) -> None:
        self._instances.clear()

    def _function(self, instance: Instance, sizes: tuple[int, ...]) -> Compiled:
        if sizes not in instance.functions:
            if len(instance.functions) >= self._limit:
                return self._overflow
            symbols = dict(zip(self._sources, sizes, strict=True))
            module = freeze(self._module, symbols, instance.frozen)
            instance.functions[sizes] = self._compile_fixed(module)
        return instance.functions[sizes]

    def _instance(self, arguments: Sequence[Any]) -> Instance:
        weights = [arguments[position] for position in self._weights]
        key, instances = tuple(map(id, weights)), self._instances
        if (instance := instances.get(key)) is None:
            watchers = [weakref.ref(weight, lambda _: instances.pop(key, 0)) for weight in weights]
            instance = instances[key] = Instance(watchers)
        elif (stamps := _stamps(arguments, instance.frozen)) == instance.stamps:
            return instance
        else:
            compared = zip(instance.frozen, instance.stamps, stamps, strict=True)
            instance.changes.update(position for position, old, new in compared if old != new)
        steady = [at for at in self._weights if instance.changes[at] < MAX_CHANGES]
        instance.frozen = {position: arguments[position].detach() for position in steady}
        instance.stamps = _stamps(arguments, instance.frozen)
        instance.functions.clear()
        return instance


def _stamps(arguments: Sequence[Any], frozen: dict[int, torch.Tensor]) -> Stamps:
    weights = map(arguments.__getitem__, frozen)
    # A tensor made under inference_mode counts no versions.
    return [
        (w.data_ptr(), 0 if w.is_inference() else w._version, bytes(glance(w))) for w in weights
    ]
