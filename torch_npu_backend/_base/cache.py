"""The disk cache. Trouble with it costs a warning and a rebuild, never a result.

It takes no locks. An entry appears by an atomic rename, so racing processes at worst build the same
program twice, and a killed one leaves only a partial file that is later removed.
"""

import contextlib
import logging
import os
import re
import secrets
import stat
import time
from dataclasses import dataclass
from pathlib import Path

from torch_npu_backend._base.artifact import Artifact, Damaged, pack, unpack
from torch_npu_backend._base.atomic import atomically
from torch_npu_backend._base.notices import warn_once

log = logging.getLogger(__name__)

FOLDER = "artifacts"
ENTRY = re.compile(r"[0-9a-f]{64}\.npu")
PARTIAL = re.compile(r"[0-9a-f]{64}\..*\.partial")
ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Cache:
    root: Path | None  # None turns the cache off
    max_bytes: int

    def get(self, key: str) -> Artifact | None:
        if self.root is None:
            return None
        try:
            path = self._folder() / f"{key}.npu"
            artifact = unpack(path.read_bytes(), key)
        except FileNotFoundError:
            return None
        except Damaged as damage:
            log.info("rebuilding the cache entry %s: %s", key, damage)
            return None
        except OSError as error:
            self._give_up(error)
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(path)
        return artifact

    def put(self, key: str, artifact: Artifact) -> None:
        if self.root is None:
            return
        data = pack(artifact, key)
        try:
            folder = self._folder()
            if len(data) <= self.max_bytes:
                partial = folder / f"{key}.{secrets.token_hex(8)}.partial"
                with atomically() as create, create(folder / f"{key}.npu", partial, 0o600) as file:
                    file.write(data)
            self._evict(folder)
        except OSError as error:
            self._give_up(error)

    def entries(self, pattern: re.Pattern[str] = ENTRY) -> dict[Path, int]:
        """The size of each entry. Other files in the folder are not ours."""
        sizes = {}
        for path in (self.root / FOLDER).glob("*") if self.root else ():
            with contextlib.suppress(FileNotFoundError):  # another process may be evicting
                status = path.lstat()
                if pattern.fullmatch(path.name) and stat.S_ISREG(status.st_mode):
                    sizes[path] = status.st_size
        return sizes

    def clear(self) -> dict[Path, int]:
        """Removes the entries, and returns them. A write that is under way is left to finish."""
        entries = self.entries()
        for path in entries:
            path.unlink(missing_ok=True)
        for path in self.entries(PARTIAL):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()
        return entries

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

    def _evict(self, folder: Path) -> None:
        entries = []
        for file in os.scandir(folder):
            with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
                status = file.stat()
                if ENTRY.fullmatch(file.name):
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

    def _give_up(self, error: OSError) -> None:
        warn_once(
            f"cache {self.root}",
            f"can't use the cache folder {self.root} ({error}), so programs will be rebuilt in "
            "each process. Set the option cache_dir to another folder, or to None",
        )
