"""Runs a `.ms` file on Huawei's CPU runtime. A call takes the steps of `native/driver.cpp`."""

import ctypes
import functools
import os
import tempfile
import threading
import weakref
from array import array
from collections.abc import Sequence
from pathlib import Path

import torch

import npu_codegen
from npu_codegen.ir.graph import Origin
from torch_npu_backend._base import tracing
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._devices import toolchain
from torch_npu_backend._devices.contract import Declined, Fault, Rejected
from torch_npu_backend._devices.driver import BAD_INDEX
from torch_npu_backend._devices.rows import RowWriter, Tensors

MODEL, HOME, LIBRARY = "model.ms", "MINDSPORE_LITE_HOME", "lib/libmindspore_converter.so"
NATIVE = Path(npu_codegen.__file__).parent / "targets/harmony/native"


class NotBuilt(Rejected, DeviceError):
    """In a program's trial, the CPU gets the op that is to blame."""


def _home() -> Path:
    return Path(os.environ[HOME].strip()).expanduser().absolute()


def why_absent(cache: Cache) -> str | None:
    if not os.environ.get(HOME, "").strip():
        return f"{HOME} doesn't name Huawei's CPU runtime. docs/harmony.md says how to fetch it"
    if not (_home() / LIBRARY).is_file():
        return f"{HOME} is {_home()}, which has no {LIBRARY}"
    return None if toolchain.find_compiler(cache) else toolchain.why_no_compiler()


@functools.cache
def _library(home: Path, cache: Cache) -> ctypes.CDLL:
    os.environ.setdefault("GLOG_v", "4")
    flags = ["-D_GLIBCXX_USE_CXX11_ABI=0", f"-I{home}", f"-L{home}/lib", "desktop.cpp"]
    flags += ["-lmindspore_converter", "-lmindspore_core", "-Wl,--disable-new-dtags"]
    flags += ["-Xlinker", f"-rpath={home}/lib"]
    sources = {"desktop.cpp": (NATIVE / "desktop.cpp").read_bytes()}
    library = toolchain.open_library(toolchain.build_library(sources, flags, str(home), cache))
    library.npu_build.restype, library.npu_predict.restype = ctypes.c_void_p, ctypes.c_bool
    return library


class HarmonyExecutable:
    def __init__(self, artifact: Artifact, cache: Cache) -> None:
        self._manifest, self._library = artifact.manifest, _library(_home(), cache)
        self._writer, self._turn = RowWriter(artifact.manifest), threading.Lock()
        with tempfile.NamedTemporaryFile(prefix="npu-", suffix=".ms") as file:
            file.write(artifact.files[MODEL])
            file.flush()
            self._model = ctypes.c_void_p(self._library.npu_build(os.fsencode(file.name)))
        if not self._model:
            raise NotBuilt("MindSpore Lite can't build the model")
        weakref.finalize(self, self._library.npu_free, self._model).atexit = False

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return 0  # the runtime plans its own, and doesn't say how much

    @torch.no_grad()
    def __call__(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int]) -> None:
        read, types = self._manifest["read"], self._manifest["ports"]
        self._check({at: [end.item() for end in torch.aminmax(inputs[at])] for at in read})
        ports = [torch.empty(n, dtype=getattr(torch, name), device="cpu") for name, n in types]
        for port, at in zip(ports, read, strict=False):
            port.copy_(inputs[at])
        buffers = array("Q", (n for x in ports for n in (x.data_ptr(), x.nbytes))).tobytes()
        with self._turn, tracing.span("aicore", "mindspore_lite", self._manifest["origins"]):
            if not self._library.npu_predict(self._model, buffers):
                raise Declined("MindSpore Lite stopped at these values, as at a negative root")
        returned, results = self._writer.allocate(), ports[len(read) :]
        fresh, whole = [*outputs, *returned], [inputs[at] for at in self._writer.whole]
        for measured in results[len(fresh) + len(whole) :]:
            self._check(dict(enumerate(measured.view(-1, 2).tolist(), len(inputs))))
        for target, result in zip(fresh, results, strict=False):
            target.copy_(result)
        for rows in self._writer.rows(inputs, returned):
            rows.write_to(inputs[rows.position])
        for target, result in zip(whole, results[len(fresh) :], strict=False):
            target.copy_(result)

    def _check(self, ends: dict[int, list[float]]) -> None:
        for check in (check for check in self._manifest["watch"] if check["node"] in ends):
            (least, most), reason = ends[check["node"]], check["reason"]
            peak = max(most, -least)
            is_faint = peak < check["floor"] and (peak or not check["zero_passes"])
            if check["low"] <= least <= most <= check["high"] and not is_faint:
                continue
            origin = next((Origin(**self._manifest["origins"][n]) for n in check["origins"]), None)
            if status := check["status"]:
                raise Fault(reason, IndexError) if status == BAD_INDEX else Declined(reason, origin)
            if not tracing.rehearsing.get():
                where = f" ({origin.op} at {origin.source})" if origin else ""
                warn_once("harmony range", f"a phone's CPU would take this call: {reason}{where}")
