"""Notices a write into a file whose weights are mapped, which changes them under a loaded model."""

import hashlib
import mmap
import os
from dataclasses import dataclass

from torch_npu_backend._base.errors import PackageError


@dataclass
class MappedFile:
    path: str  # absolute
    status: os.stat_result  # from before its bytes were last checked
    summed_bytes: int
    sha256: str

    def require_unchanged(self) -> None:
        try:
            now = os.stat(self.path)
        except OSError:
            return  # a mapping outlives the name of its file
        if _stamp(now) == _stamp(self.status) or not os.path.samestat(now, self.status):
            return
        if now.st_size != self.status.st_size or self._checksum() != self.sha256:
            raise PackageError(
                f"{self.path} was overwritten while its weights were in use. Load it again. "
                "To replace a package that is in use, rename another over it"
            )
        self.status = now  # it was only touched

    def _checksum(self) -> str:
        with (
            open(self.path, "rb") as file,
            mmap.mmap(file.fileno(), self.summed_bytes, access=mmap.ACCESS_READ) as body,
        ):
            return hashlib.sha256(body).hexdigest()


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
