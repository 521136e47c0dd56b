"""Calling a program of `host` through its NpuDriver."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_int64, c_void_p

from torch_npu_backend._devices.driver import (
    BAD_INDEX,
    BAD_VALUE,
    DEVICE_ERROR,
    Launch,
    Problem,
    Setup,
    functions_of,
)
from torch_npu_backend._devices.host import arenas
from torch_npu_backend._devices.host.loading import address_of, torch_library

TENSOR = "P40x"  # an NpuTensor, for `struct`. This driver reads only its address

Call = c_int64 * 8  # as in host's program.h
_Probe = c_void_p * 2


class Driver:
    """For the one program of a library. Its `open` allocates nothing, so nothing closes it."""

    def __init__(
        self, library: ctypes.CDLL, arguments: int, streams: int, constants: Sequence[int]
    ) -> None:
        self._parallel_for = address_of(torch_library(), "torch_parallel_for")
        self._constants = (c_void_p * len(constants))(*constants)
        entries = (address_of(library, name) for name in ("npu_run", "npu_workspace_bytes"))
        rest = arguments, streams, len(constants), ctypes.addressof(self._constants)
        self._program = (c_int64 * 6)(*entries, *rest)  # an NpuHostProgram
        functions, self._device = functions_of(library), c_void_p()
        setup = Setup(ctypes.addressof(self._program))
        functions.open(setup, ctypes.byref(self._device), ctypes.byref(Problem()))
        measure = functools.partial(functions.workspace_bytes, self._device, 0)
        self._workspace_bytes = functools.lru_cache(measure)
        self._run = functions.run

    def run(
        self, tensors: bytes, sizes: bytes, threads: int, trace: int, tilings: int
    ) -> tuple[int, Problem]:
        nbytes = self._workspace_bytes(sizes, threads)
        arena, problem = arenas.take(nbytes if nbytes >= 0 else 2**63), Problem()
        launch = Launch(tensors, None, 0, 0, sizes, arena.address, self._parallel_for, threads)
        if trace or tilings:
            launch.probe = ctypes.addressof(probe := _Probe(trace, tilings))  # noqa: F841 (held)
        try:
            return self._run(self._device, 0, ctypes.byref(launch), ctypes.byref(problem)), problem
        finally:
            arenas.give_back(arena)


class Driverless:
    """Stands in for the driver, which the libraries in packages of format 1 lack."""

    SCRATCH_BYTES = 4 << 20
    FAULTS = (
        (0, b""),
        (BAD_INDEX, b"an index is out of range"),
        (BAD_VALUE, b"ZeroDivisionError: integer division by zero"),
        (BAD_VALUE, b"an ATen kernel failed"),
        (DEVICE_ERROR, b""),
        (BAD_VALUE, b"a number can't be converted to its dtype without overflow"),
    )

    def __init__(
        self, library: ctypes.CDLL, arguments: int, streams: int, constants: Sequence[int]
    ) -> None:
        self._library, self._streams, self._constants = library, streams, constants
        self._parallel_for = address_of(torch_library(), "torch_parallel_for")

    def run(
        self, tensors: bytes, sizes: bytes, threads: int, trace: int, tilings: int
    ) -> tuple[int, Problem]:
        addresses = [*memoryview(tensors).cast("P")[::6], *self._constants]
        scratch = threads * self._streams * self.SCRATCH_BYTES
        arena = arenas.take(scratch + self._library.npu_workspace_bytes(sizes))
        start = arena.address
        call = Call(self._parallel_for, threads, start, start + scratch, trace, 0, 0, tilings)
        try:
            fault = self._library.npu_run(call, (c_void_p * len(addresses))(*addresses), sizes)
        finally:
            arenas.give_back(arena)
        status, message = self.FAULTS[fault]
        return status, Problem(call[5], call[6], message)
