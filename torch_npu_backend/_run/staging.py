"""Writing files so that each appears whole, and no less private than what it replaces."""

import contextlib
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from torch_npu_backend._base.errors import PackageError

ACCESS_LIST = "system.posix_acl_access"


def require_replaceable(path: Path) -> None:
    """A rename would also replace a pipe, or a device such as /dev/null."""
    if os.path.exists(path) and not os.path.isfile(path):
        kind = "a folder" if os.path.isdir(path) else "a device, a pipe or a socket"
        raise PackageError(f"can't write {path}: it is {kind}, and a package is made of files")


@dataclass
class Staging:
    """Files under hidden names, until all of them are complete."""

    package: Path  # if it exists, every file gets its permissions
    targets: dict[Path, Path] = field(default_factory=dict)  # by hidden name

    @contextlib.contextmanager
    def create(self, path: Path) -> Iterator[BinaryIO]:
        require_replaceable(path)
        # A missing folder is made last, so that a failed export leaves none.
        folder = path.parent if path.parent.is_dir() else self.package.parent
        partial = folder / f".{secrets.token_hex(8)}.partial"
        replaces = self.package.exists()
        mode = 0o600 if replaces or path.exists() else 0o666
        self.targets[partial] = path
        with open(partial, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if models := [model for model in (self.package, path) if model.exists()]:
            _copy_access(models, partial)


@contextlib.contextmanager
def staging(package: Path) -> Iterator[Staging]:
    """The files get their names in the order of their creation, or on an error not at all."""
    staged = Staging(package)
    try:
        yield staged
        for partial, path in staged.targets.items():
            path.parent.mkdir(exist_ok=True)
            partial.replace(path)
    finally:
        for partial in staged.targets:
            partial.unlink(missing_ok=True)


def _copy_access(models: list[Path], path: Path) -> None:
    """Gives `path` the owner of the first model, and only the permissions that all of them give."""
    first, mode = models[0].stat(), 0o777
    if sys.platform != "win32":
        for owner, group in ((-1, first.st_gid), (first.st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(path, owner, group)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # one that came from the folder's default
            os.removexattr(path, ACCESS_LIST)
        with contextlib.suppress(OSError):  # most files have none
            os.setxattr(path, ACCESS_LIST, os.getxattr(models[0], ACCESS_LIST))
    for model in map(Path.stat, models):
        same_group = model.st_gid == path.stat().st_gid
        mode &= model.st_mode if same_group else model.st_mode & ~stat.S_IRWXG
    with contextlib.suppress(PermissionError):  # FAT has no modes
        path.chmod(mode)
