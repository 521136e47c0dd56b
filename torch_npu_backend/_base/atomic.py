"""Writing files so that each appears whole, or not at all."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

# Opens a file, given its final path, its path while it is written, and its permissions.
Create = Callable[[Path, Path, int], BinaryIO]


@contextlib.contextmanager
def atomically() -> Iterator[Create]:
    """The files get their final names in the order of their creation, or on an error never."""
    paths: dict[Path, Path] = {}

    def create(path: Path, partial: Path, mode: int) -> BinaryIO:
        paths[partial] = path
        return open(partial, "x+b", opener=lambda name, flags: os.open(name, flags, mode))

    try:
        yield create
        for partial, path in paths.items():
            path.parent.mkdir(exist_ok=True)
            os.replace(partial, path)
    finally:
        for partial in paths:
            partial.unlink(missing_ok=True)
