"""The disk cache. Trouble with it costs a warning and a rebuild, never a result.

It takes no locks. An entry appears by an atomic rename, so racing processes at worst build the same
program twice, and a killed one leaves only a partial file that is later removed.

An entry's weights are in packs, which entries share (see `pool`). Nothing counts a pack's users. It
is marked as used whenever one of them is, so it is evicted after them all. If it is gone all the
same, they are built again.
"""

import contextlib
import logging
import os
import re
import secrets
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_npu_backend._base import pool
from torch_npu_backend._base.artifact import (
    BINARY,
    CONSTANTS,
    Artifact,
    Damaged,
    Data,
    pack,
    unpack,
)
from torch_npu_backend._base.atomic import atomically
from torch_npu_backend._base.notices import warn_once

log = logging.getLogger(__name__)

FOLDER = "artifacts"
ENTRY = re.compile(r"[0-9a-f]{64}\.npu")
PACK = re.compile(r"[0-9a-f]{64}\.pack")
STORED = re.compile(f"{ENTRY.pattern}|{PACK.pattern}")
PARTIAL = re.compile(r"[0-9a-f]{64}\..*\.partial")
ABANDONED_SECONDS = 3600
POOLED = "pooled"  # in an entry's manifest and among its files, for the weights that are in packs
LEAST_POOLED_BYTES = 2**17
ENTRIES_PER_SKIPPED_LOOK = 100

# Entries from `torch.compiler.load_cache_artifacts`. Each moves into the first cache that lacks it.
carried: dict[str, bytes] = {}


@dataclass
class _Estimate:
    """A folder's size at this process's last look, plus what the process has written since."""

    size: int
    writes_left: int  # before it looks again, for what other processes have written


_estimates: dict[Path, _Estimate] = {}


@dataclass(frozen=True)
class Cache:
    root: Path | None  # None turns the cache off
    max_bytes: int

    def get(self, key: str) -> Artifact | None:
        if self.root is None:
            return None
        data, artifact = carried.pop(key, None), self._read(key)
        if data and not artifact:
            with contextlib.suppress(Damaged):
                self.put(key, artifact := unpack(data, key))
        return artifact

    def _read(self, key: str) -> Artifact | None:
        try:
            path = self._folder() / f"{key}.npu"
            artifact, packs = _with_weights(unpack(path.read_bytes(), key), path.parent)
        except FileNotFoundError:
            return None
        except Damaged as damage:
            log.info("rebuilding the cache entry %s: %s", key, damage)
            return None
        except OSError as error:
            self._give_up(error)
            return None
        _mark_as_used([path, *packs])
        return artifact

    def put(self, key: str, artifact: Artifact) -> None:
        if self.root is None:
            return
        new: dict[str, Sequence[Data]] = {}  # the files to write, in pieces
        try:
            folder = self._folder()
            entry, reused = self._without_weights(artifact, new)
            new[f"{key}.npu"] = [pack(entry, key)]
            needed = sum(len(piece) for pieces in new.values() for piece in pieces)
            if needed + sum(reused.values()) <= self.max_bytes:
                _write(folder, new)
                _mark_as_used([*(folder / name for name in reversed(new)), *reused])
            if self._may_be_full(folder, needed):
                self._evict(folder)
        except OSError as error:
            self._give_up(error)

    def entries(self, pattern: re.Pattern[str] = STORED) -> dict[Path, int]:
        """The size of each entry and pack. Other files in the folder are not ours."""
        sizes = {}
        for path in (self.root / FOLDER).glob("*") if self.root else ():
            with contextlib.suppress(FileNotFoundError):  # another process may be evicting
                status = path.lstat()
                if pattern.fullmatch(path.name) and stat.S_ISREG(status.st_mode):
                    sizes[path] = status.st_size
        return sizes

    def clear(self) -> dict[Path, int]:
        """Removes and returns the entries and packs. A write under way is left to finish."""
        entries = self.entries()
        for path in entries:
            path.unlink(missing_ok=True)
        for path in self.entries(PARTIAL):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()
        return entries

    def _without_weights(
        self, artifact: Artifact, new: dict[str, Sequence[Data]]
    ) -> tuple[Artifact, dict[Path, int]]:
        """The entry, and the sizes of the packs that it reuses. Adds its own pack to `new`."""
        files = dict(artifact.files)
        names = [name for name in files if name.startswith(CONSTANTS) or name.endswith(BINARY)]
        if sum(len(files[name]) for name in names) < LEAST_POOLED_BYTES:
            return artifact, {}
        sizes = self.entries(PACK)
        pooled = pool.split({name: files.pop(name) for name in names}, sizes)
        if pooled.new_pack:
            new[f"{secrets.token_hex(32)}.pack"] = pooled.new_pack
        note = {"packs": [*(path.name for path in pooled.reused), *new], **pooled.contents}
        note["names"] = list(artifact.files)
        entry = Artifact(artifact.manifest | {POOLED: note}, files | {POOLED: pooled.order})
        return entry, {path: sizes[path] for path in pooled.reused}

    def _folder(self) -> Path:
        """A folder of our own, since `root` may be shared and entries hold code that we run."""
        assert self.root
        folder = self.root / FOLDER
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
        if hasattr(os, "getuid") and (
            status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        ):
            raise PermissionError(f"other users can write to {folder}")
        return folder

    def _may_be_full(self, folder: Path, added: int) -> bool:
        """To look at every entry after each write would make a large cache slow."""
        estimate = _estimates.setdefault(folder, _Estimate(0, 0))
        estimate.size += added
        estimate.writes_left -= 1
        return estimate.size > self.max_bytes or estimate.writes_left < 0

    def _evict(self, folder: Path) -> None:
        entries = []
        for file in os.scandir(folder):
            with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
                status = file.stat()
                if STORED.fullmatch(file.name):
                    entries.append((status.st_mtime_ns, status.st_size, file.path))
                elif (
                    PARTIAL.fullmatch(file.name)
                    and time.time() - status.st_mtime > ABANDONED_SECONDS
                ):
                    os.unlink(file.path)
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.max_bytes:
                Path(path).unlink(missing_ok=True)
        _estimates[folder] = _Estimate(total, len(entries) // ENTRIES_PER_SKIPPED_LOOK)

    def _give_up(self, error: OSError) -> None:
        warn_once(
            f"cache {self.root}",
            f"can't use the cache folder {self.root} ({error}), so programs will be rebuilt in "
            "each process. Set the option cache_dir to another folder, or to None",
        )


def _with_weights(entry: Artifact, folder: Path) -> tuple[Artifact, list[Path]]:
    """The artifact as it was given to `put`, and the packs that its weights were read from."""
    if not (note := entry.manifest.pop(POOLED, None)):
        return entry, []
    packs = [folder / name for name in note["packs"]]
    files = {**entry.files, **pool.join(packs, entry.files[POOLED], note)}
    return Artifact(entry.manifest, {name: files[name] for name in note["names"]}), packs


def _write(folder: Path, files: Mapping[str, Sequence[Data]]) -> None:
    with atomically() as create:
        for name, pieces in files.items():
            partial = folder / f"{name}.{secrets.token_hex(8)}.partial"
            with create(folder / name, partial, 0o600) as file:
                file.writelines(pieces)


def _mark_as_used(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(path)
