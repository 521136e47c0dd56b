"""Runs Qualcomm's compiler in a child process, where a crash or a hang can't hurt the caller."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Output, TensorType
from npu_codegen.ir.printer import format_graph
from npu_codegen.render.onnx.legalize import legalize
from npu_codegen.render.onnx.ranges import input_limits
from torch_npu_backend._artifacts.format import Artifact
from torch_npu_backend._devices.contract import Rejected
from torch_npu_backend._devices.hexagon import vendor
from torch_npu_backend._devices.hexagon.target import Target
from torch_npu_backend._dump import Dump
from torch_npu_backend._errors import DeviceError

TIME_LIMIT_SECONDS = 900
# -P keeps the script's folder, with its common module names, off the child's path.
COMMAND = [sys.executable, "-P", vendor.__file__]
# The compiler allocates and frees each weight several times over. This has glibc reuse that memory,
# in large pages, which spares a quarter of the child's time. Other systems ignore it.
MALLOC_TUNABLES = (
    f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**33}"
    f":glibc.malloc.top_pad={2**24}"
)


def build(graph: Graph, target: Target, dump: Dump) -> Artifact:
    try:
        return _build(graph, target, dump)
    except Rejected:
        _require_working_compiler(target)
        raise


def _build(graph: Graph, target: Target, dump: Dump) -> Artifact:
    with (
        tempfile.TemporaryDirectory(prefix="npu-", ignore_cleanup_errors=True) as folder,
        _compiler() as child,
    ):
        # It imports onnx, which takes a second. The child is starting meanwhile.
        from npu_codegen.render.onnx.model import render

        graph = legalize(graph)
        dump.write("legalized.txt", lambda: format_graph(graph, origins=True))
        model, context = Path(folder, "model.onnx"), Path(folder, "context.onnx")
        rendered = render(graph, model, _narrow)
        dump.write("model.onnx.txt", lambda: _as_text(model))
        _compile(child, model, context, target)
        files = {path.name: path.read_bytes() for path in Path(folder).glob("context*")}
    manifest = {
        "inputs": [
            port and asdict(port) | {"limits": asdict(limits)}
            for port, limits in zip(rendered.inputs, input_limits(graph), strict=True)
        ],
        "results": [port.name for port in rendered.results],
        "checks": [port.name for port in rendered.checks],
        "updates": [graph.inputs.index(update.target) for update in graph.updates],
        "kernels": [{"name": "qnn_graph", "kind": "aicore", "launches": 1}],
        "peak_live_bytes": None,
    }
    return Artifact(manifest, files)


def _as_text(model: Path) -> str:
    import onnx

    return onnx.printer.to_text(onnx.load(model, load_external_data=False))


def _narrow(array: np.ndarray) -> np.ndarray:
    """PyTorch converts with vector instructions and transposes in blocks. NumPy does neither."""
    if min(array.strides, default=0) < 0:  # which a tensor can't have
        return array.astype(np.float16)
    return torch.from_dlpack(array).half().contiguous().numpy()


@contextlib.contextmanager
def _compiler() -> Iterator["subprocess.Popen[str]"]:
    """A child that loads the vendor's libraries while its model is being written."""
    with subprocess.Popen(
        [*COMMAND, *map(str, sys.path)],
        env={"GLIBC_TUNABLES": MALLOC_TUNABLES, **os.environ},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def _compile(child: "subprocess.Popen[str]", model: Path, context: Path, target: Target) -> None:
    request = json.dumps({"model": str(model), "context": str(context)} | asdict(target))
    try:
        _, errors = child.communicate(request, TIME_LIMIT_SECONDS)
    except subprocess.TimeoutExpired:
        raise Rejected(f"Qualcomm's compiler took over {TIME_LIMIT_SECONDS} s") from None
    if child.returncode == 1:  # a Python exception
        last_line = errors.strip().rpartition("\n")[2]
        message = last_line.rpartition(" : ")[2]
        if "fallback to CPU EP" in message:
            raise Rejected("Qualcomm's compiler doesn't support it")
        raise Rejected(f"Qualcomm's compiler failed: {message[:300]}")
    if child.returncode:
        raise Rejected(f"Qualcomm's compiler crashed with status {child.returncode}")


def _require_working_compiler(target: Target) -> None:
    """No op is to blame, and nothing should be remembered, if the simplest graph fails too."""
    x = ops.graph_input(TensorType(DType.f32, (8,)), (1,))
    try:
        _build(Graph([x], [Output(x + x, (1,))]), target, Dump(None))
    except Rejected as rejected:
        raise DeviceError(
            f"nothing can be built for hexagon. {rejected}. "
            "Check the options soc and op_packages, or reinstall onnxruntime-qnn"
        ) from None
