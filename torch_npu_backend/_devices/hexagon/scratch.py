"""Qualcomm's libraries take their models, and leave their results, as files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch_npu_backend._base.errors import DeviceError


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Trouble with its files, such as a full disk, is a `DeviceError`, and so blames no op."""
    try:
        with tempfile.TemporaryDirectory(prefix="npu-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
    except OSError as error:
        raise DeviceError(f"hexagon can't write its temporary files: {error}") from error
