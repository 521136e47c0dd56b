"""A QNN context model that Qualcomm's tools built: an ONNX file of `EPContext` nodes."""

import mmap
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch

from torch_npu_backend._base.errors import DeviceError, PackageError
from torch_npu_backend._devices.hexagon import loading, vendor
from torch_npu_backend._devices.hexagon.provider import Provider

# The type of a node as protobuf writes it: field 4, of 9 bytes.
CONTEXT_NODE = b"\x22\x09EPContext"


def is_context_model(path: Path) -> bool:
    """Needs none of the vendor's libraries. An ONNX file starts with its version, field 1."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data[:1] == b"\x08" and data.find(CONTEXT_NODE) >= 0


class ContextModel:
    """Takes tensors in the model's order or by its names. Returns one tensor, or a tuple."""

    def __init__(self, path: Path, provider: Provider) -> None:
        _require_same_process()
        self._path, self._provider = path.absolute(), provider
        self._dtypes, binaries = _read_model(self._path)
        self._stamps = {file: _stamp(file) for file in (self._path, *binaries)}
        try:
            self._session = self._open()
        except DeviceError as error:
            raise PackageError(f"Qualcomm's runtime rejects the context model: {error}") from error
        self._shapes = {port.name: port.shape for port in self._session.get_inputs()}

    def __call__(self, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        names = list(self._shapes)
        if len(args) > len(names) or sorted([*names[: len(args)], *kwargs]) != sorted(names):
            raise TypeError(
                f"the model takes the arguments {names}, "
                f"but got {len(args)} by position and {list(kwargs)} by name"
            )
        given = dict(zip(names, args, strict=False)) | kwargs
        feeds = {name: self._array(name, tensor) for name, tensor in given.items()}
        _require_same_process()
        try:
            results = tuple(map(torch.from_numpy, self._run(feeds)))
        except Exception as error:  # ONNX Runtime's errors have no narrower base
            raise DeviceError(f"hexagon can't run the context model: {error}") from error
        return results[0] if len(results) == 1 else results

    def _open(self) -> Any:
        kind, settings = self._provider.kind, self._provider.settings
        return loading.load(lambda: vendor.open_session(self._path, kind, settings))

    def _run(self, feeds: dict[str, np.ndarray]) -> Any:
        try:
            return self._session.run(None, feeds)
        except Exception:
            if any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
                raise  # the files may hold another model now
        self._session = self._open()  # after the NPU has restarted, only a new session works
        return self._session.run(None, feeds)

    def _array(self, name: str, tensor: Any) -> np.ndarray:
        dtype, shape = self._dtypes[name], self._shapes[name]
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"argument {name!r} must be a tensor, not {type(tensor).__name__}")
        if str(tensor.dtype) != dtype:
            raise TypeError(f"argument {name!r} must have the dtype {dtype}, not {tensor.dtype}")
        if list(tensor.shape) != shape:
            raise ValueError(
                f"argument {name!r} must have the shape {shape}, not {list(tensor.shape)}"
            )
        return tensor.contiguous().numpy(force=True)


def _require_same_process() -> None:
    if loading.is_forked():
        raise DeviceError(f"hexagon can't run a context model: {loading.FORKED}")


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_model(path: Path) -> tuple[dict[str, str], list[Path]]:
    """Each input's dtype, and the binaries. Raises for what the vendor would explain badly."""
    import onnx

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:  # protobuf is the dependency of onnx, not ours
        raise PackageError(f"the context model is truncated or damaged ({error})") from error
    binaries = []
    for node in model.graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        embedded = "embed_mode" not in attributes or attributes["embed_mode"].i
        if node.op_type == "EPContext" and not embedded and "ep_cache_context" in attributes:
            name = attributes["ep_cache_context"].s.decode(errors="replace")
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise PackageError(f"it names the path {name!r}, which leaves its folder")
            if name and not (path.parent / name).is_file():
                raise PackageError(f"its context binary {name} is missing")
            binaries += [path.parent / name] if name else []
    types = {port.name: port.type.tensor_type.elem_type for port in model.graph.input}
    dtypes = {name: f"torch.{onnx.helper.tensor_dtype_to_np_dtype(t)}" for name, t in types.items()}
    return dtypes, binaries
