"""All calls into Qualcomm's libraries.

It imports nothing of ours, so that the child process starts without loading PyTorch.
"""

import functools
import os
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

MODEL, CONTEXT = "model.onnx", "context.onnx"
PROFILE = "profile.csv"
# What ONNX Runtime says when the provider leaves it a node, for whatever reason.
UNASSIGNED = "fallback to CPU EP"
SETUP_ADVICE = (
    "On Linux, check that libcdsprpc.so is installed, that you may open /dev/fastrpc-cdsp, and "
    "that ADSP_LIBRARY_PATH is unset or names the folder of onnxruntime_qnn"
)
# From v79 on an overflow would give NaN, which a maximum may skip. It is needed to load too.
SATURATE = {"enable_htp_fp16_clamp_overflow": "1"}
NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"

_registering = threading.Lock()


@functools.cache
def _libraries() -> tuple[Any, Any]:
    """Telemetry is off, unless the user has set its variable or loaded ONNX Runtime first."""
    silent = "onnxruntime" not in sys.modules and os.environ.setdefault(NO_TELEMETRY, "1") == "1"
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    if silent:
        ort.disable_telemetry_events()  # the documented way on Windows
    return ort, qnn


@functools.cache
def _register() -> None:
    ort, qnn = _libraries()
    # The user's own code may have registered it already, and twice is an error.
    if all(device.ep_name != qnn.get_ep_name() for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())


def provider_devices(kind: str) -> list[Any]:
    """The provider's devices of a kind: "NPU" for hardware, "CPU" for the emulator."""
    ort, qnn = _libraries()
    with _registering:
        _register()
    offered = (device for device in ort.get_ep_devices() if device.ep_name == qnn.get_ep_name())
    return [device for device in offered if device.device.type.name == kind]


def open_session(
    model: Path,
    kind: str,
    settings: Mapping[str, str],
    config: Mapping[str, str] | None = None,
    whole: bool = True,
) -> Any:
    """If it must be `whole`, a session in which the provider runs every node, or an exception."""
    ort, qnn = _libraries()
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1  # nothing runs on ONNX Runtime's own pool
    if whole:  # Its rewrites are for the CPU's kernels, and ours are already done.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    backend = {"backend_path": backend_path(qnn.get_qnn_htp_path())}
    options.add_provider_for_devices(provider_devices(kind)[:1], {**backend, **settings})
    return ort.InferenceSession(str(model), options, enable_fallback=False)


def backend_path(library: str) -> str:
    """On Windows the provider mangles a path that isn't ASCII, but finds a bare name beside it."""
    mangled = sys.platform == "win32" and not library.isascii()
    return PureWindowsPath(library).name if mangled else library


def compile_model(
    model: str,
    context: str,
    kind: str,
    settings: Mapping[str, str],
    config: Mapping[str, str] | None = None,
) -> Any:
    save = {
        **(config or {}),
        "ep.context_enable": "1",
        "ep.context_embed_mode": "0",  # the binary is a file beside it, and is not copied about
        "ep.context_file_path": context,
        "session.record_ep_graph_assignment_info": "1",
    }
    settings = {**settings, **SATURATE, "enable_htp_prepare_only": "1"}
    session = open_session(Path(model), kind, settings, save)
    partitions = len(session.get_provider_graph_assignment_info())
    if partitions != 1:
        raise RuntimeError(f"the model became {partitions} partitions, not 1")
    return session


def estimate_model(model: str, whole: bool, kind: str, settings: Mapping[str, str]) -> None:
    """The compiler leaves its estimate in several files of the working folder."""
    settings = {**settings, "profiling_level": "optrace", "profiling_file_path": PROFILE}
    if whole:
        compile_model(model, CONTEXT, kind, settings)
    else:
        open_session(Path(model), kind, settings, whole=False)


def shared_context(place: int) -> str:
    """The context model of one of the programs that were compiled together."""
    return f"context{place}.onnx"


def _sharing(place: int, count: int) -> dict[str, str]:
    return {"ep.share_ep_contexts": "1", "ep.stop_share_ep_contexts": str(int(place == count - 1))}


def compile_together(models: Sequence[str], kind: str, settings: Mapping[str, str]) -> None:
    """The last session writes the one binary, and needs the others to be open until then."""
    sessions = []
    for place, model in enumerate(models):
        # A process finds a shared program by its name, so no other package's may have the same.
        name = {"ep.context_node_name_prefix": Path(model).stem}
        config = _sharing(place, len(models)) | name
        sessions.append(compile_model(model, shared_context(place), kind, settings, config))


def open_program(
    folder: Path, kind: str, settings: Mapping[str, str], place: int = 0, count: int = 1
) -> Any:
    """`count` programs that were compiled together must all be opened, in order. The first loads
    their binary, and must outlive the others."""
    # On Windows the provider would map the binary, and its folder could not be removed.
    settings = {**settings, **SATURATE, "disable_file_mapped_weights": "1"}
    if count == 1:
        return open_session(folder / CONTEXT, kind, settings)
    return open_session(folder / shared_context(place), kind, settings, _sharing(place, count))


def load_together(count: int, kind: str, settings: Mapping[str, str]) -> list[Any]:
    return [open_program(Path.cwd(), kind, settings, place, count) for place in range(count)]


def run_saved(
    inputs: Sequence[str], outputs: Sequence[str], kind: str, settings: Mapping[str, str]
) -> None:
    """Runs the program in the working folder on the arrays there, and saves its results."""
    import numpy as np

    feeds = {name: np.load(f"input{n}.npy", allow_pickle=False) for n, name in enumerate(inputs)}
    for n, array in enumerate(open_program(Path.cwd(), kind, settings).run(outputs, feeds)):
        np.save(f"output{n}.npy", array, allow_pickle=False)


def why_no_backend(log: str) -> str | None:
    """Only the log tells a backend that can't start from one that doesn't support an op."""
    if found := re.search(r"SetupBackend failed[^\n\x1b]*", log):
        return f"Qualcomm's backend doesn't start: {found[0].strip()}. {SETUP_ADVICE}"
    return None
