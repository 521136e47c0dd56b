"""Tells whether weights still hold the bytes that were frozen, whatever may have written to them.

A flag on each storage says cheaply that nothing has. Some readers clear it too, so a digest then
decides. Memory that can be written without PyTorch is compared with a copy on every call.
"""

import ctypes
import functools
import hashlib
import operator
import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torch_npu_backend._base import storages
from torch_npu_backend._base.memory import addresses_of

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]

_version = operator.attrgetter("_version")


@dataclass(eq=False)
class Content:
    """What a weight holds. All watches get the same object for as long as its bytes stay."""

    digest: bytes | None
    copy: bytearray | None = None  # if its storage has no flag
    checked_at: int = 0  # its storage's count of alarms


Stamp = tuple[Content, int]  # differs after anything may have written to the weight


class Record:
    """All that is known of one storage. Its watches share it, as they share the flag."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._keeps_fields = StorageWeakRef(storage)
        self.fields = storages.fields_of(storage)
        self.flagged: bytes | None = None  # the fields while the flag stands; None without a flag
        # How often it may have been written. This tells a watch that another set the flag again.
        self.alarms = ctypes.c_int64()
        self.is_ours = False
        self._versions: dict[int, int] = {}
        self.contents: weakref.WeakValueDictionary[range, Content] = weakref.WeakValueDictionary()

    def update(
        self, storage: torch.UntypedStorage, tensors: Sequence[torch.Tensor], versioned: bool = True
    ) -> None:
        """Count an alarm if there was one, and set the flag again. `tensors` lie in `storage`."""
        versions = {id(x): x._version for x in tensors if versioned and not x.is_inference()}
        counted = any(self._versions.get(key, n) != n for key, n in versions.items())
        if counted or self.flagged is None or self.flagged != bytes(self.fields):
            self.alarms.value += 1
            self.flagged = storages.set_flag(storage) if self._can_flag(storage, tensors) else None
            self._versions.clear()
        self._versions |= versions

    def _can_flag(self, storage: torch.UntypedStorage, tensors: Sequence[torch.Tensor]) -> bool:
        if not storages.has_known_layout():
            return False
        known = {id(y) for x in tensors for y in (x, x._base) if y is not None}
        return self.is_ours or (
            storages.is_private(storage) and not storages.may_have_numpy_view(storage, len(known))
        )

    def content(self, weight: torch.Tensor, needs_digest: bool) -> Content:
        span = addresses_of(weight)
        old = self.contents.get(span)
        if old and old.checked_at == self.alarms.value and (old.digest or not needs_digest):
            return old
        memory = (ctypes.c_char * len(span)).from_address(span.start)
        if old and not self.flagged and old.copy == memory:
            old.checked_at = self.alarms.value
            return old
        copy = None if self.flagged else bytearray(memory)
        # Most weights never raise an alarm, so the first look at one reads none of it.
        is_read = old or needs_digest or not self.flagged
        digest = hashlib.sha256(copy or memory).digest() if is_read else None
        content = self.contents[span] = old if old and old.digest == digest else Content(digest)
        content.copy, content.checked_at = copy, self.alarms.value
        return content


class WeightWatch:
    """The weights among a call's arguments, as they were when it was made. It holds none alive.

    The caller checks that a later call's weights have the same addresses and layouts.
    """

    def __init__(
        self, arguments: Sequence[Any], positions: Sequence[int], needs_digests: bool = False
    ) -> None:
        # A write that another thread has begun cleared the flag already. Its version comes later.
        self._counted = picker([at for at in positions if not arguments[at].is_inference()])
        self._versions = list(map(_version, self._counted(arguments)))
        self._views: list[Any] = []
        self._compared: dict[int, Content] = {}  # by position
        with _lock:
            found = _look(arguments, positions, needs_digests)
            self.contents = [content for _, content in found]
            self.stamps: list[Stamp] = [(content, content.checked_at) for content in self.contents]
            expected = []
            for position, (record, content) in zip(positions, found, strict=True):
                if record.flagged:
                    self._views += [record.fields, record.alarms]
                    expected += [record.flagged, bytes(record.alarms)]
                else:
                    self._compared[position] = content
        self._expected = b"".join(expected)
        self._records = [record for record, _ in found]  # they keep the views valid

    def is_quiet(self, arguments: Sequence[Any]) -> bool:
        """True if no weight has changed. If False, a new watch's contents tell which have."""
        return (
            b"".join(self._views) == self._expected
            and list(map(_version, self._counted(arguments))) == self._versions
            and (not self._compared or self._compares_equal(arguments))
        )

    def _compares_equal(self, arguments: Sequence[Any]) -> bool:
        with _lock:
            found = _look(arguments, list(self._compared), needs_digests=False)
        return all(
            new is old and not record.flagged  # one whose NumPy view has gone is flagged again
            for (record, new), old in zip(found, self._compared.values(), strict=True)
        )


_records: dict[int, Record] = {}
_lock = threading.Lock()


def _look(
    arguments: Sequence[Any], positions: Sequence[int], needs_digests: bool
) -> list[tuple[Record, Content]]:
    weights = [arguments[position] for position in positions]
    owners = [weight.untyped_storage() for weight in weights]
    sharing = defaultdict(list)
    for storage, weight in zip(owners, weights, strict=True):
        sharing[storage].append(weight)
    for storage, tensors in sharing.items():
        _record_of(storage).update(storage, tensors)
    return [
        (record, record.content(weight, needs_digests))
        for record, weight in zip(map(_record_of, owners), weights, strict=True)
    ]


def _record_of(storage: torch.UntypedStorage) -> Record:
    if storage._cdata not in _records:
        _records[storage._cdata] = Record(storage)
        weakref.finalize(storage, _records.pop, storage._cdata).atexit = False
    return _records[storage._cdata]


def exposed(arguments: Sequence[Any], positions: Sequence[int]) -> list[int]:
    """The weights that may be written to with no alarm. That is any which something else views,
    since PyTorch doesn't say whether a view is another library's, through DLPack."""
    known: defaultdict[torch.UntypedStorage, dict[int, Any]] = defaultdict(dict)
    for x in arguments:
        known[x.untyped_storage()] |= {id(y): y for y in (x, x._base) if y is not None}

    @functools.cache
    def is_alone(storage: torch.UntypedStorage) -> bool:
        tensors = known[storage]
        views = Counter(id(x._base) for x in tensors.values())  # each holds its base once
        return (
            storages.is_private(storage)
            and storages.tensors_on(storage) <= len(tensors)
            and all(x._use_count() == 1 + views[key] for key, x in tensors.items())
        )

    can_flag = storages.has_known_layout()
    return [at for at in positions if not (can_flag and is_alone(arguments[at].untyped_storage()))]


def stamp_of(state: torch.Tensor) -> int | None:
    """A number that stays the same until `state` may have been written to. None if nothing can
    tell. Versions don't count here, since PyTorch raises them around each call that writes."""
    with _lock:
        record = _record_of(storage := state.untyped_storage())
        record.update(storage, [state], versioned=False)
        return record.alarms.value if record.flagged else None


def mark_as_ours(weight: torch.Tensor) -> None:
    """Promise that only PyTorch writes to a weight whose memory it did not allocate."""
    with _lock:
        _record_of(weight.untyped_storage()).is_ours = True


def forget_contents() -> None:
    with _lock:
        for record in list(_records.values()):
            record.alarms.value += 1
            record.contents.clear()


def picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: tuple(items[position] for position in positions)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
