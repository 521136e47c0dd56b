"""ONNX Runtime and OpenVINO, each in float32 on the model's `torch.onnx.export`."""

import os
from collections.abc import Callable
from pathlib import Path

import torch

import zoo
from export_route import Flattened

Run = Callable[[], list[torch.Tensor]]


def prepare(runner: str, model: zoo.Model, path: Path) -> Run:
    """A call of `model` on its inputs. The export at `path` is made unless it is there."""
    flattened = Flattened(model).eval()
    if not path.exists():
        flattened.export(path)
    return PEERS[runner](path, flattened.feeds)


def _onnxruntime(path: Path, feeds: dict[str, torch.Tensor]) -> Run:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    arrays = {port.name: feeds[port.name].numpy() for port in session.get_inputs()}
    return lambda: [torch.from_numpy(array) for array in session.run(None, arrays)]


def _openvino(path: Path, feeds: dict[str, torch.Tensor]) -> Run:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # importing it would report home
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    request = compiled.create_infer_request()
    arrays = {n: feeds[n].numpy() for port in compiled.inputs for n in port.names & feeds.keys()}

    def run() -> list[torch.Tensor]:
        # Its quickest call: the results are its own buffers, which the next call overwrites.
        results = request.infer(arrays, share_inputs=True, share_outputs=True)
        return [torch.from_numpy(array) for array in results.to_tuple()]

    return run


PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}
