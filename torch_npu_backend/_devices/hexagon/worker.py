"""The script that a child process runs: it compiles or runs models until it is no longer needed.

A request is a line of JSON on stdin. Replies are marked lines among the libraries' own output.
Of ours it imports only `vendor`, so that it starts without loading PyTorch.
"""

import contextlib
import ctypes
import json
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

MARK = "torch-npu-backend reply: "
PR_SET_PDEATHSIG = 1
M_PERTURB = -6
SOIL = 0xA3  # glibc fills fresh memory with its complement, which is 279 as a float16


def serve(idle_seconds: float) -> None:
    _set_up_signals()
    vendor = runpy.run_path(str(Path(__file__).with_name("vendor.py")))
    vendor["provider_devices"]("CPU")  # loads the libraries while the parent writes the model
    actions = {
        "compile": vendor["compile_model"],
        "compile_together": vendor["compile_together"],
        "compile_to_estimate": vendor["estimate_model"],
        "load_together": vendor["load_together"],
        "run": _in_soiled_memory(vendor["run_saved"]),
    }
    while request := _next_request(idle_seconds):
        _reply(started=True)
        _reply(error=_attempt(actions[request["action"]], request), peak_bytes=_peak_bytes())
    os._exit(0)  # the libraries' own clean-up is slow, and has nothing to save


def _set_up_signals() -> None:
    """The exit status then tells the parent what happened, and native code can't delay it."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform == "linux":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _in_soiled_memory(action: Callable[..., None]) -> Callable[..., None]:
    """A program that reads memory which it never wrote could pass its trial on a fresh process's
    zeros, or on an earlier run's results."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is None:
        return action

    def run(**arguments: Any) -> None:
        mallopt(M_PERTURB, SOIL)
        try:
            action(**arguments)
        finally:
            mallopt(M_PERTURB, 0)

    return run


def _next_request(idle_seconds: float) -> dict[str, Any] | None:
    timer = threading.Timer(idle_seconds, os._exit, (0,))
    timer.start()
    line = sys.stdin.readline()
    timer.cancel()
    timer.join()
    return json.loads(line) if line else None


def _attempt(action: Callable[..., None], request: dict[str, Any]) -> str | None:
    # On Windows the provider mangles a path that isn't ASCII, so it is given relative ones.
    try:
        with contextlib.chdir(request["folder"]):
            action(**request["arguments"])
    except Exception as error:  # ONNX Runtime's errors have no narrower base
        return f"{type(error).__name__} : {error}"
    return None


def _peak_bytes() -> int:
    """0 where the system doesn't say. `getrusage` would count the parent's memory too."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0])
    return 0


def _reply(**fields: Any) -> None:
    os.write(1, f"\n{MARK}{json.dumps(fields)}\n".encode())


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    serve(float(sys.argv[1]))
