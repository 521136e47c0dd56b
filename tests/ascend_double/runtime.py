"""ACL's functions. Each takes its arguments as machine words, and raises for any misuse."""

import ctypes
import functools
import itertools
import threading
import traceback
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from ascend_double.instructions import Violation
from ascend_double.interpreter import POISON, Kernel
from ascend_double.library import Library
from ascend_double.machine import Machine, Span, Stream, read_words, store
from ascend_double.operators import OPERATORS, require

FAILURE, NO_CONTEXT, INVALID_PARAMETER = 507899, 107002, 161002
CONTEXT = 0xC0  # the first card's; each further card has the next number
VECTOR_MAGIC, HOST_TO_DEVICE, DEVICE_TO_HOST = 0x41415246, 1, 2
SATURATION, INF_NAN = 0, 1
RETURN_HANDLES = ("aclCreateTensor", "aclCreateTensorList", "aclCreateIntArray", "aclCreateScalar")
RELEASES = ("Destroy", "Free", "UnLoad")
NEED_NO_CONTEXT = ("aclInit", "aclFinalize", "aclrtGetDeviceCount", "aclrtResetDevice")
NEED_NO_CONTEXT += ("aclrtSetDevice", "aclrtSetCurrentContext", "aclGetRecentErrMsg")
NEED_NO_CONTEXT += ("aclrtGetCurrentContext",)

parse_kernel = functools.cache(Kernel)


@dataclass
class Event:
    recorded: Counter | None = None


class Runtime(Library):
    def __init__(self):
        self.chip, self.devices, self.mode = b"Ascend910B3", 1, INF_NAN
        self.machine, self.handles = Machine(), {}
        self.calls, self.violations = Counter(), []
        self.uploaded = self.downloaded = 0  # bytes
        self.kernels = []  # those that ran
        self.failing = None  # a function's name, and which of its calls from now on is to fail
        self.failing_work = False
        self.refused = set()  # the ops that turn down whatever they are given
        self._numbers, self._thread = itertools.count(0x1000), threading.local()
        self._message, self._overflow = ctypes.create_string_buffer(4096), False

    def leaks(self):
        kinds = [kind for kind, _ in self.handles.values() if kind != "function"]
        return Counter(kinds + ["memory"] * len(self.machine.allocations))

    def card(self):
        """The one that this thread's context is on, if it has a context."""
        return getattr(self._thread, "card", None)

    def serve(self, name, words):
        try:
            self.calls[name] += 1
            if not self._is_injected(name):
                return self._dispatch(name, words) or 0
            self._message.value = b"an injected failure"
            # These have had their effect even when they fail, or no caller could clean up.
            if name in (*OPERATORS, "aclrtSynchronizeStream") or any(w in name for w in RELEASES):
                self._dispatch(name, words)
        except InterruptedError as injected:
            self._message.value = str(injected).encode()
        except Exception as error:
            detail = str(error) if isinstance(error, Violation) else traceback.format_exc()
            self.violations.append(f"{name}: {detail}")
            self._message.value = detail[-4000:].encode()
        return 0 if name in RETURN_HANDLES else FAILURE

    def _is_injected(self, name):
        if not self.failing or self.failing[0] != name:
            return False
        self.failing = (name, self.failing[1] - 1) if self.failing[1] > 1 else None
        return self.failing is None

    def _dispatch(self, name, words):
        require(name in NEED_NO_CONTEXT or self.card() == 0, "the thread is not on the first card")
        if name.removesuffix("GetWorkspaceSize") in self.refused:
            return INVALID_PARAMETER
        if name.endswith("GetWorkspaceSize"):
            return self._plan(name.removesuffix("GetWorkspaceSize"), words)
        return self._launch(name, *words) if name in OPERATORS else getattr(self, name)(*words)

    def _new(self, kind, value, out=None):
        self.handles[handle := next(self._numbers)] = kind, value
        return handle if out is None else store(out, handle)

    def _get(self, kind, handle, destroy=False):
        require(self.handles.get(handle, (None,))[0] == kind, f"{handle:#x} is no live {kind}")
        return (self.handles.pop if destroy else self.handles.get)(handle)[1]

    def aclInit(self, config): ...
    def aclFinalize(self): ...
    def aclrtResetDevice(self, index): ...

    def aclGetRecentErrMsg(self):
        return ctypes.addressof(self._message)

    def aclrtGetSocName(self):
        return ctypes.cast(self.chip, ctypes.c_void_p).value

    def aclrtGetDeviceCount(self, out):
        store(out, self.devices, ctypes.c_uint32)

    def aclrtSetDevice(self, index):
        require(index < self.devices, "there is no such device")
        self._thread.card = index

    def aclrtGetCurrentContext(self, out):
        return NO_CONTEXT if self.card() is None else store(out, CONTEXT + self.card())

    def aclrtSetCurrentContext(self, context):
        require(0 <= context - CONTEXT < self.devices, "there is no such context")
        self._thread.card = context - CONTEXT

    def aclrtMalloc(self, out, size, policy):
        store(out, self.machine.allocate(size))

    def aclrtFree(self, address):
        self.machine.free(address)

    def aclrtMemcpy(self, to, room, source, count, kind):
        require(count <= room and kind in (HOST_TO_DEVICE, DEVICE_TO_HOST), "a bad copy")
        uploads = kind == HOST_TO_DEVICE
        device, host = (to, source) if uploads else (source, to)
        require(host < 1 << 56, "a device address is given as the host's")
        memory = self.machine.touch_from_host(Span(device, device + count), uploads).ctypes.data
        ctypes.memmove(*((memory, host) if uploads else (host, memory)), count)
        self.uploaded += count * uploads
        self.downloaded += count * (not uploads)

    def aclrtCreateStream(self, out):
        self._new("stream", Stream(self.mode == SATURATION), out)

    def aclrtSynchronizeStream(self, stream):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.machine.synchronize(self._get("stream", stream))

    def aclrtDestroyStream(self, stream):
        require(not self._get("stream", stream, destroy=True).queue, "the stream has work")

    def aclrtCreateEventExWithFlag(self, out, flag):
        self._new("event", Event(), out)

    def aclrtRecordEvent(self, event, stream):
        self._get("event", event).recorded = self._get("stream", stream).clock.copy()

    def aclrtStreamWaitEvent(self, stream, event):
        recorded = self._get("event", event).recorded
        require(recorded is not None, "the event has never been recorded")
        self.machine.wait(self._get("stream", stream), recorded)

    def aclrtDestroyEvent(self, event):
        self._get("event", event, destroy=True)

    def aclrtGetDeviceSatMode(self, out):
        store(out, self.mode, ctypes.c_int32)

    def aclrtSetDeviceSatMode(self, mode):
        self.mode = mode

    def aclrtSetStreamOverflowSwitch(self, stream, flag):
        self._get("stream", stream).watched = bool(flag)

    def aclrtResetOverflowStatus(self, stream):
        self.machine.enqueue(self._get("stream", stream), lambda: setattr(self, "_overflow", False))

    def aclrtGetOverflowStatus(self, address, size, stream):
        require(size == 64, "the status has 64 bytes")
        span = Span(address, address + size)

        def work():
            self.machine.bytes_of(span).view(np.uint32)[:] = [self._overflow] + [0] * 15

        self.machine.enqueue(self._get("stream", stream), work, writes=[span])

    def aclrtBinaryLoadFromData(self, data, size, options, out):
        first, count = read_words(options, 2)
        require(
            (count, read_words(first, 1)[0]) == (1, VECTOR_MAGIC << 32 | 2), "it needs its magic"
        )
        self._new("binary", parse_kernel(ctypes.string_at(data, size).decode()), out)

    def aclrtBinaryGetFunction(self, binary, name, out):
        require(self._get("binary", binary).name == ctypes.string_at(name).decode(), "no such name")
        self._new("function", binary, out)

    def aclrtBinaryUnLoad(self, binary):
        self._get("binary", binary, destroy=True)

    def aclrtLaunchKernelWithHostArgs(self, function, blocks, stream, _, arguments, size, *holders):
        binary = self._get("function", function)
        kernel = self._get("binary", binary)
        require(blocks == kernel.blocks, f"it was built for {kernel.blocks} blocks")
        require(size == 8 * len(kernel.parameters) and not any(holders), "it has other arguments")
        sizes = zip(read_words(arguments, size // 8), kernel.nbytes(), strict=True)
        spans = [Span(start, start + nbytes) for start, nbytes in sizes]

        def work():
            self.kernels.append(self._get("binary", binary))
            memories = list(map(self.machine.bytes_of, spans))
            memories[-1][:] = POISON
            *inputs, output = (x.read() for x in kernel.run(memories))
            return inputs, [output]

        self._enqueue(stream, work, spans[:-1], spans[-1:])

    def _enqueue(self, handle, work, reads, writes):
        """Overflow sets the status, but values are not saturated as they would be."""
        stream = self._get("stream", handle)
        watched = stream.saturates and stream.watched

        def finite(arrays):
            return all(
                torch.as_tensor(x.copy() if hasattr(x, "copy") else x).isfinite().all()
                for x in arrays
            )

        def run():
            if self.failing_work:
                self.failing_work = False
                raise InterruptedError("an injected failure of a queued task")
            inputs, outputs = work()
            self._overflow |= watched and finite(inputs) and not finite(outputs)

        self.machine.enqueue(stream, run, reads, writes)
