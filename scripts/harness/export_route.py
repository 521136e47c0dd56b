"""The usual way onto the Hexagon NPU, for comparison: torch.onnx.export, then the QNN provider."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import harness
import zoo


class Flattened(torch.nn.Module):
    """The exporter wants tensors in and tensors out."""

    def __init__(self, model: zoo.Model) -> None:
        super().__init__()
        self.inner, self.positional, self.keywords = model.module, len(model.args), model.kwargs
        self.names = [name for name, value in model.kwargs.items() if torch.is_tensor(value)]
        inputs = (*model.args, *(model.kwargs[name] for name in self.names))
        self.feeds = {f"input_{index}": tensor for index, tensor in enumerate(inputs)}

    def export(self, path: Path) -> None:
        names, inputs = list(self.feeds), tuple(self.feeds.values())
        torch.onnx.export(self, inputs, path, input_names=names, verbose=False)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named = dict(zip(self.names, inputs[self.positional :], strict=True))
        return tuple(
            harness.tensors(self.inner(*inputs[: self.positional], **self.keywords | named))
        )


@contextlib.contextmanager
def timed_runs() -> Iterator[list[float]]:
    """The seconds that each run takes, on either route. A trial's include loading its program."""
    from onnxruntime import InferenceSession

    from torch_npu_backend._devices.hexagon import child

    seconds: list[float] = []

    def timing(run: Any) -> Any:
        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            results = run(*args)
            seconds.append(time.perf_counter() - start)
            return results

        return timed

    with (
        mock.patch.object(InferenceSession, "run", timing(InferenceSession.run)),
        mock.patch.object(child, "run_once", timing(child.run_once)),
    ):
        yield seconds


def first_result(model: zoo.Model, options: harness.Options) -> tuple[list[torch.Tensor], int]:
    """The model's outputs, and how many partitions ran on the NPU. ONNX Runtime is left as it is,
    with its own rewrites and its CPU fallback."""
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    from torch_npu_backend._base.options import read_options
    from torch_npu_backend._devices.hexagon import provider, vendor

    chosen = provider.choose_provider(read_options(options), provider.discover().mode)
    settings = {"backend_path": qnn.get_qnn_htp_path(), **chosen.settings}
    session_options = ort.SessionOptions()
    session_options.log_severity_level = 3
    session_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session_options.add_provider_for_devices(vendor.provider_devices(chosen.kind), settings)

    flattened = Flattened(model).eval()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        flattened.export(path)
        session = ort.InferenceSession(str(path), session_options, enable_fallback=False)
        feeds = {port.name: flattened.feeds[port.name].numpy() for port in session.get_inputs()}
        outputs = [torch.from_numpy(array) for array in session.run(None, feeds)]
    parts = session.get_provider_graph_assignment_info()
    return outputs, sum(part.ep_name == qnn.get_ep_name() for part in parts)


@torch.no_grad()
def measure(name: str, options: harness.Options, left_padded: bool) -> dict[str, Any]:
    """To be run in a process of its own, whose stdout it gives up to the vendor's noise."""
    os.dup2(2, 1)
    model = zoo.load(name, left_padded)
    expected = harness.eager_result(model)
    with timed_runs() as runs:
        start = time.perf_counter()
        try:
            actual, partitions = first_result(model, options)
        except Exception as failure:  # failing is one of this route's results
            return {"export_failure": " ".join(str(failure).split())[:200]}
        seconds = time.perf_counter() - start
    error, cosine = harness.compare(model.meaningful(actual), model.meaningful(expected))
    return {
        "export_partitions": partitions,
        "export_error": error,
        "export_cosine": cosine,
        "export_seconds": seconds,
        "export_run_seconds": sum(runs),
    }
