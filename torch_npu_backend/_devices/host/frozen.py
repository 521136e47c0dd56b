"""Values that are prepared from weights once, and again when a weight has changed."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_npu_backend._base.refresh import holders
from torch_npu_backend._base.watcher import WeightWatch, picker
from torch_npu_backend._devices.host import arenas
from torch_npu_backend._devices.host.choosing import Choice

ALIGNMENT = 128


@dataclass(frozen=True)
class Value:
    arena: arenas.Arena
    address: int


@dataclass
class Instance:
    """What was prepared from one model's weights."""

    watch: WeightWatch
    values: list[Value]
    addresses: list[int]
    owners: list[weakref.ref[torch.UntypedStorage]]
    calls: int = 0


# Every prepared value, by how it is made and from which weights. All programs look here first.
_shared: "weakref.WeakValueDictionary[Hashable, Value]" = weakref.WeakValueDictionary()
# One for all programs, so that two first calls at once don't each pack the same weight.
_lock = threading.Lock()


class FrozenWeights:
    def __init__(self, described: dict[str, Any], prepare: Callable[[list[int]], None]) -> None:
        """`prepare` takes the addresses of the weights, and then those of the values to write."""
        self._positions, self._described = described["positions"], described["values"]
        self._pick, self._prepare = picker(self._positions), prepare
        # Instances of a model share a program, and are told apart by where their weights are.
        self._instances: dict[tuple[int, ...], Instance] = {}
        self._choice = Choice(self._positions) if described.get("optional") else None
        holders.add(self)

    def forget(self) -> None:
        self._instances.clear()
        _shared.clear()

    def instance(self, inputs: Sequence[torch.Tensor], addresses: list[int]) -> Instance:
        key = self._pick(addresses)
        if found := self._current(key, inputs):
            found.calls += 1
            return found
        with _lock:
            return self._current(key, inputs) or self._make(key, inputs)

    def _current(self, key: tuple[int, ...], inputs: Sequence[torch.Tensor]) -> Instance | None:
        found = self._instances.get(key)
        return found if found and found.watch.is_quiet(inputs) else None

    def _make(self, key: tuple[int, ...], inputs: Sequence[torch.Tensor]) -> Instance:
        instances, choice = self._instances, self._choice

        def retire(_: object = None) -> None:
            if (old := instances.pop(key, None)) and choice:
                choice.retire(old.watch.stamps, old.calls)

        if choice:
            choice.check_holders(inputs)
        watch = WeightWatch(inputs, self._positions)
        contents = watch.contents
        names: list[Hashable] = [
            (v["digest"], *map(contents.__getitem__, v["sources"])) for v in self._described
        ]
        found = {name: value for name in names if (value := _shared.get(name))}
        retire()  # frees the stale values before new ones are allocated
        if choice:
            choice.check_changes(watch.stamps)
        found |= self._prepare_missing(names, found, key)
        _shared.update(found)
        values = [found[name] for name in names]
        storages = [weight.untyped_storage() for weight in self._pick(inputs)]
        owners = [weakref.ref(storage, retire) for storage in storages]
        addresses = [value.address for value in values]
        instances[key] = instance = Instance(watch, values, addresses, owners)
        return instance

    def _prepare_missing(
        self, names: Sequence[Hashable], found: Container[Hashable], weights: tuple[int, ...]
    ) -> dict[Hashable, Value]:
        # Tied weights give several values one name.
        missing = {name: at for at, name in enumerate(names) if name not in found}
        if not missing:
            return {}
        if self._choice:
            held = {value.arena.address: value.arena.nbytes for value in _shared.values()}
            needed = sum(self._described[at]["nbytes"] for at in missing.values())
            self._choice.check_room(needed, sum(held.values()))
        new = self._allocate(list(missing.values()))
        # The program skips a packed matrix whose address is 0. It writes the other values even if
        # they exist already, since it may read them again, so those get memory that is dropped.
        described = enumerate(self._described)
        spare = self._allocate([at for at, d in described if not (at in new or d["skippable"])])
        addresses = {at: value.address for at, value in (new | spare).items()}
        self._prepare([*weights, *(addresses.get(at, 0) for at in range(len(names)))])
        arenas.release()  # its workspace may be as large as a weight
        return {name: new[at] for name, at in missing.items()}

    def _allocate(self, positions: list[int]) -> dict[int, Value]:
        """In one piece, so that small values share huge pages."""
        sizes = [self._described[at]["nbytes"] for at in positions]
        starts = [0, *itertools.accumulate(size + -size % ALIGNMENT for size in sizes)]
        arena = arenas.new(starts.pop())
        return {
            at: Value(arena, arena.address + n) for at, n in zip(positions, starts, strict=True)
        }


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
