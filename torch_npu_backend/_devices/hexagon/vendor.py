"""All calls into Qualcomm's libraries. Run as a script, it compiles one model.

It imports nothing of ours, so that the child process starts without loading PyTorch.
"""

import functools
import json
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_registering = threading.Lock()


@functools.cache
def _register() -> None:
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    # The user's own code may have registered it already, and twice is an error.
    if all(device.ep_name != qnn.get_ep_name() for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())


def provider_devices(kind: str) -> list[Any]:
    """The provider's devices of a kind: "NPU" for hardware, "CPU" for the emulator."""
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    with _registering:
        _register()
    offered = (device for device in ort.get_ep_devices() if device.ep_name == qnn.get_ep_name())
    return [device for device in offered if device.device.type.name == kind]


def open_session(
    model: Path, kind: str, settings: Mapping[str, str], config: Mapping[str, str] | None = None
) -> Any:
    """A session in which the provider runs every node, or an exception."""
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1  # nothing runs on ONNX Runtime's own pool
    # Its rewrites are for the CPU's kernels, and ours are already done.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {"session.disable_cpu_ep_fallback": "1", **(config or {})}.items():
        options.add_session_config_entry(key, value)
    backend = {"backend_path": qnn.get_qnn_htp_path()}
    options.add_provider_for_devices(provider_devices(kind)[:1], {**backend, **settings})
    return ort.InferenceSession(str(model), options, enable_fallback=False)


def compile_model(model: Path, context: Path, kind: str, settings: Mapping[str, str]) -> None:
    save = {
        "ep.context_enable": "1",
        "ep.context_embed_mode": "0",  # the binary is a file beside it, and is not copied about
        "ep.context_file_path": str(context),
        "session.record_ep_graph_assignment_info": "1",
    }
    session = open_session(model, kind, {**settings, "enable_htp_prepare_only": "1"}, save)
    partitions = len(session.get_provider_graph_assignment_info())
    if partitions != 1:
        raise RuntimeError(f"the model became {partitions} partitions, not 1")


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    _register()  # while the parent writes the model
    request = json.load(sys.stdin)
    compile_model(
        Path(request["model"]), Path(request["context"]), request["kind"], request["settings"]
    )
