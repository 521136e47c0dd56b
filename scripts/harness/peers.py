"""ONNX Runtime and OpenVINO, on the model's `torch.onnx.export` in float32.

For bfloat16, OpenVINO is asked to compute in it. For int8, both run that export as ONNX Runtime's
quantizer rewrites it: statically, but for ONNX Runtime on a transformer, where it advises its
dynamic scheme.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

import zoo
from harness.export_route import Flattened
from torch_npu_backend._devices.host.generate import has_vnni

Feeds = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Peer:
    run: Callable[[], list[torch.Tensor]]
    types: str = ""  # of its products, where it tells them

    def __call__(self) -> list[torch.Tensor]:
        return self.run()


def prepare(runner: str, model: zoo.Model, path: Path, precision: str = "fp32") -> Peer:
    """A call of `model` on its inputs. The export at `path` is made unless it is there."""
    flattened = Flattened(model).eval()
    if not path.exists():
        flattened.export(path)
    if precision == "int8":
        path = _quantized(runner, path, flattened.feeds)
    return PEERS[runner](path, flattened.feeds, precision)


def _quantized(runner: str, floats: Path, feeds: Feeds) -> Path:
    """Calibrated on `feeds`."""
    import onnx
    from onnxruntime import quantization

    graph = onnx.load(floats, load_external_data=False).graph
    has_attention = any(node.op_type in ("Softmax", "Attention") for node in graph.node)
    is_dynamic = has_attention and runner == "onnxruntime"
    path = floats.with_suffix(".dynamic.onnx" if is_dynamic else ".int8.onnx")
    if path.exists():
        return path
    # Without VNNI their kernels saturate, unless weights have only seven bits.
    settings = {"per_channel": True, "reduce_range": not has_vnni()}
    products = ["Gemm", "MatMul"]
    if is_dynamic:
        model = onnx.load(floats)
        del model.graph.value_info[:]  # it transposes weights, and then trips on their old shapes
        quantization.quantize_dynamic(model, path, op_types_to_quantize=products, **settings)
        return path
    batches = iter([{port.name: feeds[port.name].numpy() for port in graph.input}])
    quantization.quantize_static(
        floats,
        path,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        # A convolutional net stays in integers throughout. A transformer's masks and norms can't.
        op_types_to_quantize=["Conv", *products] if has_attention else None,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        **settings,
    )
    return path


def _onnxruntime(path: Path, feeds: Feeds, precision: str) -> Peer:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    arrays = {port.name: feeds[port.name].numpy() for port in session.get_inputs()}
    return Peer(lambda: [torch.from_numpy(array) for array in session.run(None, arrays)])


def _openvino(path: Path, feeds: Feeds, precision: str) -> Peer:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # importing it would report home
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    if precision != "int8":  # there it chooses the type of the rest itself
        settings["INFERENCE_PRECISION_HINT"] = "bf16" if precision == "bf16" else "f32"
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    request = compiled.create_infer_request()
    arrays = {n: feeds[n].numpy() for port in compiled.inputs for n in port.names & feeds.keys()}

    def run() -> list[torch.Tensor]:
        # Its quickest call: the results are its own buffers, which the next call overwrites.
        results = request.infer(arrays, share_inputs=True, share_outputs=True)
        return [torch.from_numpy(array) for array in results.to_tuple()]

    # On a CPU without a unit for the type that it is asked for, it silently takes another.
    layers = [op.get_rt_info() for op in compiled.get_runtime_model().get_ops()]
    types = {
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) in ("FullyConnected", "Convolution")
    }
    return Peer(run, "+".join(sorted(types)))


PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}
