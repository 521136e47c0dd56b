"""A program that is loaded in this process."""

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from torch_npu_backend._devices.hexagon import vendor
from torch_npu_backend._devices.hexagon.target import Target
from torch_npu_backend._errors import DeviceError

NOISE = re.compile(rb"^.*LIBNATIVE.*\n?", re.MULTILINE)
_redirecting = threading.Lock()


class Session:
    def __init__(self, files: Mapping[str, bytes], target: Target) -> None:
        with (
            vendor_errors("load a program"),
            tempfile.TemporaryDirectory(prefix="npu-", ignore_cleanup_errors=True) as folder,
            without_noise(),
        ):
            vendor.write_files(files, Path(folder))
            self._session = vendor.open_program(Path(folder), target.kind, target.settings)

    def run(self, names: Sequence[str], feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        with vendor_errors("run a program"):
            return list(self._session.run(names, feeds))


@contextlib.contextmanager
def vendor_errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no narrower base
        raise DeviceError(f"hexagon can't {action}: {error}") from error


@contextlib.contextmanager
def without_noise() -> Iterator[None]:
    """The library prints to descriptor 1 whatever its log level. Other threads' output is kept."""
    with _redirecting, tempfile.TemporaryFile() as held:
        try:
            stdout = os.dup(1)
        except OSError:  # there is no stdout to keep clean
            yield
            return
        os.dup2(held.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout, 1)
            held.seek(0)
            with open(stdout, "wb") as restored:
                restored.write(NOISE.sub(b"", held.read()))
