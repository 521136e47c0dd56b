"""A loaded program: one native call, with the GIL released, runs all of its tasks."""

import _ctypes
import ctypes
import functools
import struct
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

from torch_npu_backend.artifacts.format import Artifact
from torch_npu_backend.devices.contract import Fault
from torch_npu_backend.devices.host import arenas
from torch_npu_backend.errors import DeviceError

# As in native/scalar.h and native/runtime.h.
FAULTS: dict[int, tuple[type[Exception], str]] = {
    1: (IndexError, "an index is out of range"),
    2: (RuntimeError, "ZeroDivisionError: integer division by zero"),
    3: (RuntimeError, "an ATen kernel failed"),
}
SCRATCH_BYTES = 4 << 20

_CALL = struct.Struct("PqPP")  # npu::Call
_address_of = torch.Tensor.data_ptr


@functools.cache
def _torch_library() -> ctypes.CDLL:
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))


def _open_library(code: bytes) -> ctypes.CDLL:
    """Loads a private copy, so what runs is what was checksummed, whatever befalls the cache."""
    try:
        with tempfile.NamedTemporaryFile(prefix="npu-", suffix=".so") as file:
            file.write(code)
            file.flush()
            return ctypes.CDLL(file.name)
    except OSError as error:
        raise DeviceError(
            f"can't load a program from {tempfile.gettempdir()}: {error}. "
            "Set TMPDIR to a folder with free space, on a file system that allows execution"
        ) from error


class HostExecutable:
    def __init__(self, artifact: Artifact) -> None:
        library = _open_library(artifact.files["program.so"])
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        # The idle arenas may have grown for this program. The others will map what they need.
        weakref.finalize(self, arenas.release)
        if hasattr(library, "npu_bind_aten"):
            library.npu_bind_aten.restype = None
            library.npu_bind_aten(ctypes.c_void_p(_torch_library()._handle))
        self._run, self._workspace_bytes = library.npu_run, library.npu_workspace_bytes
        self._run.restype = self._workspace_bytes.restype = ctypes.c_int64
        self._parallel_for = ctypes.cast(_torch_library().torch_parallel_for, ctypes.c_void_p).value

        manifest = artifact.manifest
        self._constants = [
            torch.frombuffer(bytearray(artifact.files[name]), dtype=torch.uint8).clone()
            for name in manifest["constants"]
        ]
        self._table = struct.Struct(f"{manifest['arguments'] + len(self._constants)}P")
        self._sizes = struct.Struct(f"{manifest['symbols']}q")

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self._workspace_bytes(self._sizes.pack(*sizes))

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        table = self._table.pack(*map(_address_of, (*inputs, *outputs, *self._constants)))
        values, threads = self._sizes.pack(*sizes), torch.get_num_threads()
        scratch = threads * SCRATCH_BYTES
        arena = arenas.take(scratch + self._workspace_bytes(values))
        call = _CALL.pack(self._parallel_for, threads, arena.address, arena.address + scratch)
        try:
            status = self._run(call, table, values)
        except SystemError as wrapper:
            # Under a dispatch mode, as on every first call, ATen's kernels raise through Python.
            raise (wrapper.__cause__ or wrapper) from None
        finally:
            arenas.give_back(arena)
        if status:
            eager_type, message = FAULTS[status & 0xFF]
            raise Fault(f"{message} in task {status >> 8}", eager_type)
