"""Values that are prepared from weights once, and again when a weight is seen to have changed."""

import ctypes
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_npu_backend._devices.host import arenas
from torch_npu_backend._runtime.refresh import glance, holders

ALIGNMENT = 128

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]

_version = operator.attrgetter("_version")
_storage_id = torch._C._storage_id  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Value:
    arena: arenas.Arena
    address: int


@dataclass(frozen=True)
class Instance:
    """What was prepared from one model's weights."""

    counted: Picker  # the inputs that have a version: those made under inference_mode don't
    versions: list[int]
    ids: list[int]  # a living weight may move, and leave its address to another
    views: list[Any]  # of memory that changes when a weight does
    seen: bytes  # in the views
    values: list[Value]
    addresses: list[int]
    watchers: list[weakref.ref[torch.UntypedStorage]]


# Programs for other sizes of the same model find their packed weights here.
_shared: "weakref.WeakValueDictionary[Hashable, Value]" = weakref.WeakValueDictionary()
# By storage, for frozen weights that have no version: how often our programs have written to it.
_writes: "weakref.WeakValueDictionary[int, ctypes.c_int64]" = weakref.WeakValueDictionary()


def count_writes(tensors: Iterable[torch.Tensor]) -> None:
    """One graph of a model may write the state that the next one has frozen."""
    for tensor in tensors if _writes else ():
        if (count := _writes.get(_storage_id(tensor))) is not None:
            count.value += 1


class FrozenWeights:
    def __init__(self, described: dict[str, Any], prepare: Callable[[list[int]], None]) -> None:
        """`prepare` takes the addresses of the weights, and then those of the values to write."""
        self._positions, self._described = described["positions"], described["values"]
        self._pick, self._prepare = _picker(self._positions), prepare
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
        if (
            found
            and list(map(id, self._pick(inputs))) == found.ids
            and list(map(_version, found.counted(inputs))) == found.versions
            and b"".join(found.views) == found.seen
        ):
            return found
        return None

    def _make(self, key: tuple[int, ...], inputs: Sequence[torch.Tensor]) -> Instance:
        instances = self._instances
        weights = [inputs[position] for position in self._positions]
        versions = [None if weight.is_inference() else weight._version for weight in weights]
        views = list(map(_views, weights))
        seen = list(map(b"".join, views))
        stamps = list(zip(key, versions, map(_storage_id, weights), seen, strict=True))
        names = [(v["digest"], *map(stamps.__getitem__, v["sources"])) for v in self._described]
        found = [_shared.get(name) for name in names]
        instances.pop(key, None)  # before its successor takes as much memory again
        values = self._completed(found, key)
        _shared.update(zip(names, values, strict=True))
        instances[key] = instance = Instance(
            _picker([at for at, n in zip(self._positions, versions, strict=True) if n is not None]),
            [n for n in versions if n is not None],
            list(map(id, weights)),
            [view for own in views for view in own],
            b"".join(seen),
            values,
            [value.address for value in values],
            # Freed memory may come back at the same address, with other weights in it.
            [weakref.ref(w.untyped_storage(), lambda _: instances.pop(key, 0)) for w in weights],
        )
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


def _views(weight: torch.Tensor) -> list[Any]:
    start = glance(weight)
    if not weight.is_inference():
        return [start]
    return [start, _writes.setdefault(_storage_id(weight), ctypes.c_int64())]


def _picker(positions: list[int]) -> Picker:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: tuple(items[position] for position in positions)


def _allocate(sizes: list[int]) -> list[Value]:
    """In one piece, so that small values share huge pages."""
    sizes = [size + -size % ALIGNMENT for size in sizes]
    arena = arenas.new(sum(sizes))
    values, address = [], arena.address
    for size in sizes:
        values.append(Value(arena, address))
        address += size
    return values
