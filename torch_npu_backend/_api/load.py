"""`npu.load`: from a file to a callable."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch_npu_backend._base.errors import PackageError
from torch_npu_backend._base.options import Options, read_options
from torch_npu_backend._base.registry import device_names
from torch_npu_backend._devices import open_device
from torch_npu_backend._run import files, settings
from torch_npu_backend._run.format1.package import Format1Package
from torch_npu_backend._run.package import Package


def load(path: str | os.PathLike[str], *, options: Mapping[str, Any] | None = None) -> Any:
    """A callable with the inputs and outputs of the exported model, or of a vendor's compiled one.

    A package's other `methods` are attributes of it, and `reset_state()` restores its buffers.
    A package holds native code, so load only those that you would run as programs. `options` are
    for what is decided on this machine, such as `power` and `cache_dir`.
    """
    path = Path(path).expanduser()
    # First, so that a bad option isn't taken for a bad file.
    settings.warn_of_build_options(read_options(options, environment={}))
    with files.reading(path):
        if not files.is_archive(path):
            return _load_foreign(path, read_options(options))
        contents = files.read(path)
        kind = Format1Package if contents.format == 1 else Package
        return kind(contents, settings.package_options(contents.manifest, options or {}))


def _load_foreign(path: Path, options: Options) -> Any:
    for name in device_names():
        device = open_device(name, options)
        if model := device.load_foreign(path):
            settings.warn_of_ignored_options(name, device)
            return model
    raise PackageError("it is not a package that npu.export wrote, nor a model that a device knows")
