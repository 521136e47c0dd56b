"""Creates a package's files, each no less private than what it replaces."""

import contextlib
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from torch_npu_backend._base.atomic import Create
from torch_npu_backend._base.errors import PackageError

ACCESS_LIST = "system.posix_acl_access"


def require_replaceable(path: Path) -> None:
    """A rename would also replace a pipe, or a device such as /dev/null."""
    if os.path.exists(path) and not os.path.isfile(path):
        kind = "a folder" if os.path.isdir(path) else "a device, a pipe or a socket"
        raise PackageError(f"can't write {path}: it is {kind}, and a package is made of files")


@contextlib.contextmanager
def staged(create: Create, package: Path, path: Path) -> Iterator[BinaryIO]:
    """The file `path` of `package`, whose permissions it gets if that exists already."""
    require_replaceable(path)
    # A missing folder is made last, so that a failed export leaves none.
    folder = path.parent if path.parent.is_dir() else package.parent
    partial = folder / f".{secrets.token_hex(8)}.partial"
    with create(path, partial, 0o600 if package.exists() or path.exists() else 0o666) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    if models := [model for model in (package, path) if model.exists()]:
        _copy_access(models, partial)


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
