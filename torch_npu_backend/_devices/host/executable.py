"""A loaded program: one native call, with the GIL released, runs all of its tasks."""

import _ctypes
import copy
import ctypes
import functools
import struct
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torch_npu_backend._base import torch_private, tracing
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.memory import const_data_ptr
from torch_npu_backend._devices.contract import Fault
from torch_npu_backend._devices.driver import BAD_INDEX, DEVICE_ERROR
from torch_npu_backend._devices.host import arenas
from torch_npu_backend._devices.host.draws import bind_generator
from torch_npu_backend._devices.host.driver import TENSOR, Driver, Driverless
from torch_npu_backend._devices.host.frozen import FrozenWeights
from torch_npu_backend._devices.host.loading import address_of, torch_library
from torch_npu_backend._devices.host.manifest import LIBRARY, place_of, preparation_of
from torch_npu_backend._devices.host.tuning import Tuner
from torch_npu_backend._devices.toolchain import open_library

Trace = ctypes.c_int64 * 5  # as in native/program.h

_data_ptr = torch.Tensor.data_ptr


class HostExecutable:
    def __init__(self, artifact: Artifact, tuner: Tuner | None = None) -> None:
        library = open_library(bytes(artifact.files[LIBRARY]))
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        # The idle arenas may have grown for this program. The others will map what they need.
        weakref.finalize(self, arenas.release)
        if hasattr(library, "npu_bind_aten"):
            library.npu_bind_aten.restype = None
            library.npu_bind_aten(ctypes.c_void_p(torch_library()._handle))
            bind_generator(library)
        self._costs = library.npu_costs
        self._workspace_bytes = library.npu_workspace_bytes
        self._workspace_bytes.restype = ctypes.c_int64

        self._manifest = manifest = artifact.manifest
        self._updated = manifest["updates"]
        self._tensors: list[torch.Tensor] = []
        constants = [self._constant(entry, artifact) for entry in manifest["constants"]]
        kind = Driver if hasattr(library, "npu_driver") else Driverless
        self._driver = kind(library, manifest["arguments"], manifest["streams"], constants)
        self._table = struct.Struct(TENSOR * manifest["arguments"])
        self._sizes = struct.Struct(f"{manifest['symbols']}q")
        self._tuner, self._tilings = tuner, np.zeros(len(manifest["tasks"]), np.uint8)
        self._tilings_address = self._tilings.ctypes.data if tuner else 0
        preparation = preparation_of(artifact)
        self._frozen = preparation and FrozenWeights(
            manifest["preparation"], HostExecutable(preparation)._run_on
        )

    def _constant(self, entry: dict[str, str], artifact: Artifact) -> int:
        data = artifact.files[entry["file"]]
        if "symbol" in entry:  # never unloaded: a user's code may have left threads behind
            return address_of(_custom_library(data), entry["symbol"])
        self._tensors.append(torch.frombuffer(bytearray(data), dtype=torch.uint8).clone())
        return self._tensors[-1].data_ptr()

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self._workspace_bytes(self._sizes.pack(*sizes))

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        if not self._updated:
            return self._call(inputs, outputs, sizes)
        written = [inputs[position] for position in self._updated]
        list(map(_data_ptr, written))  # tells the watcher of frozen weights
        try:
            self._call(inputs, outputs, sizes)
        finally:  # again, as another thread may have frozen them halfway
            list(map(_data_ptr, written))

    def _call(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        addresses = list(map(const_data_ptr, inputs))
        if self._frozen:
            instance = self._frozen.instance(inputs, addresses)  # held until the call is over
            addresses += instance.addresses
        values = self._sizes.pack(*sizes)
        if tuner := self._tuner:
            self._tuner = None
            trial = functools.partial(self._trial, inputs, addresses, outputs, values)
            kernels = [task["name"] for task in self._manifest["tasks"]]
            self._tilings[:] = list(tuner.tilings(kernels, sizes, trial))
        table = self._table.pack(*addresses, *map(_data_ptr, outputs))
        if not (tracing.recordings or torch_private.profiler_enabled()):
            return self._launch(table, values, 0, self._tilings_address)
        timings = np.zeros((len(self._manifest["tasks"]), 3), np.int64)
        trace = Trace(timings.ctypes.data, time.CLOCK_MONOTONIC)
        if torch_private.profiler_enabled():
            hooks = (
                address_of(torch_library(), f"aoti_record_function_{at}") for at in ("start", "end")
            )
            trace[2:] = [ctypes.addressof(self._names), *hooks]
        before = time.perf_counter_ns() - time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self._launch(table, values, ctypes.addressof(trace), self._tilings_address)
        tracing.record(functools.partial(self._spans, timings, values, before))

    def _run_on(self, addresses: list[int]) -> None:
        self._launch(self._table.pack(*addresses), b"", 0, 0)

    def _trial(
        self,
        inputs: Sequence[torch.Tensor],
        addresses: list[int],
        outputs: Sequence[torch.Tensor],
        values: bytes,
        tilings: bytes,
    ) -> tuple[list[int], list[torch.Tensor]]:
        copies = {at: copy.deepcopy(inputs[at].detach()) for at in self._updated}
        addresses = [copies[at].data_ptr() if at in copies else a for at, a in enumerate(addresses)]
        table = self._table.pack(*addresses, *map(_data_ptr, outputs))
        timings, chosen = np.zeros((len(tilings), 3), np.int64), np.frombuffer(tilings, np.uint8)
        trace = Trace(timings.ctypes.data, time.CLOCK_MONOTONIC)
        with torch.random.fork_rng(devices=[]):
            self._launch(table, values, ctypes.addressof(trace), chosen.ctypes.data)
        return timings[:, 1].tolist(), [*(output.clone() for output in outputs), *copies.values()]

    def _launch(self, table: bytes, values: bytes, trace: int, tilings: int) -> None:
        try:
            status, problem = self._driver.run(
                table, values, torch.get_num_threads(), trace, tilings
            )
        except SystemError as wrapper:
            # Under a dispatch mode, as on every first call, ATen's kernels raise through Python.
            raise (wrapper.__cause__ or wrapper) from None
        if status:
            where = place_of(self._manifest, problem.task)
            if status == DEVICE_ERROR:
                raise DeviceError(f"the custom kernel of {where} returned {problem.detail}")
            eager_type = IndexError if status == BAD_INDEX else RuntimeError
            raise Fault(f"{problem.message.decode()} in {where}", eager_type)

    def _origins(self, task: dict[str, Any]) -> list[dict[str, str]]:
        return [self._manifest["origins"][number] for number in task["origins"]]

    @functools.cached_property
    def _names(self) -> Any:
        names = [f"npu::{task['name']}".encode() for task in self._manifest["tasks"]]
        return (ctypes.c_char_p * len(names))(*names)

    def _spans(self, timings: np.ndarray, values: bytes, shift: int) -> list[tracing.Span]:
        costs = np.zeros((len(timings), 2), np.int64)
        self._costs(values, ctypes.c_void_p(costs.ctypes.data))
        rows = zip(self._manifest["tasks"], timings.tolist(), costs.tolist(), strict=True)
        return [
            tracing.Span(
                task["kind"],
                task["name"],
                start + shift,
                duration,
                self._origins(task),
                task["stream"],
                launches * flops,
                launches * moved,
            )
            for task, (start, duration, launches), (flops, moved) in rows
            if launches
        ]


_custom_library = functools.cache(open_library)
