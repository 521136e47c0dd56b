"""Values that are prepared from weights once, and again when a weight has changed."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_npu_backend._base.refresh import holders
from torch_npu_backend._base.watcher import Watch, picker
from torch_npu_backend._devices.host import arenas

ALIGNMENT = 128


@dataclass(frozen=True)
class Value:
    arena: arenas.Arena
    address: int


@dataclass(frozen=True)
class Instance:
    """What was prepared from one model's weights."""

    watch: Watch
    values: list[Value]
    addresses: list[int]
    owners: list[weakref.ref[torch.UntypedStorage]]


# Programs for other sizes of the same model find their packed weights here.
_shared: "weakref.WeakValueDictionary[Hashable, Value]" = weakref.WeakValueDictionary()


class FrozenWeights:
    def __init__(self, described: dict[str, Any], prepare: Callable[[list[int]], None]) -> None:
        """`prepare` takes the addresses of the weights, and then those of the values to write."""
        self._positions, self._described = described["positions"], described["values"]
        self._pick, self._prepare = picker(self._positions), prepare
        # Instances of a model share a program, and are told apart by where their weights are.
        self._instances: dict[tuple[int, ...], Instance] = {}
        self._lock = threading.Lock()
        holders.add(self)

    def forget(self) -> None:
        self._instances.clear()
        _shared.clear()

    def instance(self, inputs: Sequence[torch.Tensor], addresses: list[int]) -> Instance:
        key = self._pick(addresses)
        if found := self._current(key, inputs):
            return found
        with self._lock:
            return self._current(key, inputs) or self._make(key, inputs)

    def _current(self, key: tuple[int, ...], inputs: Sequence[torch.Tensor]) -> Instance | None:
        found = self._instances.get(key)
        return found if found and found.watch.is_quiet(inputs) else None

    def _make(self, key: tuple[int, ...], inputs: Sequence[torch.Tensor]) -> Instance:
        instances, watch = self._instances, Watch(inputs, self._positions)
        contents = watch.contents
        names = [(v["digest"], *map(contents.__getitem__, v["sources"])) for v in self._described]
        found = [_shared.get(name) for name in names]
        instances.pop(key, None)  # before its successor takes as much memory again
        values = self._completed(found, key)
        _shared.update(zip(names, values, strict=True))
        storages = [weight.untyped_storage() for weight in self._pick(inputs)]
        owners = [weakref.ref(storage, lambda _: instances.pop(key, 0)) for storage in storages]
        addresses = [value.address for value in values]
        instances[key] = instance = Instance(watch, values, addresses, owners)
        return instance

    def _completed(self, found: list[Value | None], weights: tuple[int, ...]) -> list[Value]:
        if all(found):
            return [value for value in found if value]
        # The program writes them all. Those that exist already go to memory that is then dropped.
        pairs = list(zip(self._described, found, strict=True))
        new, spare = (
            iter(_allocate([d["nbytes"] for d, old in pairs if bool(old) is is_spare]))
            for is_spare in (False, True)
        )
        targets = [next(spare if old else new) for old in found]
        self._prepare([*weights, *(target.address for target in targets)])
        arenas.release()  # its workspace may be as large as a weight
        return [old or target for old, target in zip(found, targets, strict=True)]


def _allocate(sizes: list[int]) -> list[Value]:
    """In one piece, so that small values share huge pages."""
    sizes = [size + -size % ALIGNMENT for size in sizes]
    arena = arenas.new(sum(sizes))
    values, address = [], arena.address
    for size in sizes:
        values.append(Value(arena, address))
        address += size
    return values
