"""From a Graph to a context binary and its manifest."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, Output, Role, TensorType
from npu_codegen.ir.printer import format_graph
from npu_codegen.passes.updates import is_row_major, return_rows
from npu_codegen.targets.hexagon import shortcuts
from npu_codegen.targets.hexagon.form import GELU, Form
from npu_codegen.targets.hexagon.legalize import legalize
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.errors import DeviceError, UnsupportedError
from torch_npu_backend._devices.contract import (
    COST,
    HEADROOM,
    MAY_RESCALE,
    SHORTCUTS,
    STRICTNESS,
    Rejected,
)
from torch_npu_backend._devices.hexagon import child, processes, vendor
from torch_npu_backend._devices.hexagon.estimate import estimate_model
from torch_npu_backend._devices.hexagon.node_names import NodeNames, list_nodes
from torch_npu_backend._devices.hexagon.provider import Provider
from torch_npu_backend._devices.hexagon.scratch import scratch_folder


def build(
    graph: Graph, provider: Provider, dump: Dump, forms: Sequence[Form], estimates: bool = False
) -> Artifact:
    """In the one of `forms` that the vendor estimates to be fastest."""
    try:
        form = _fastest(graph, provider, forms) if len(forms) > 1 else forms[0]
        return _build(graph, provider, dump, form, estimates)
    except Rejected as rejected:
        if rejected.lasting:
            _require_working_compiler(provider)
        raise


def _fastest(graph: Graph, provider: Provider, forms: Sequence[Form]) -> Form:
    """An op without a cost is not free, so a form with more of those than the first can't win."""
    costs = {}
    for form in forms:
        try:
            costs[form] = _build(graph, provider, Dump(None), form, True).manifest[COST]
        except UnsupportedError:  # there are no estimates on this machine
            break
        except Rejected as rejected:
            if not rejected.lasting:
                raise
    uncosted = next((cost["uncosted"] for cost in costs.values()), 0)
    fair = [form for form, cost in costs.items() if cost["uncosted"] <= uncosted]
    return min(fair, key=lambda form: costs[form]["microseconds"], default=forms[0])


def _build(
    graph: Graph, provider: Provider, dump: Dump, form: Form, estimates: bool = False
) -> Artifact:
    processes.start_early(provider)
    with scratch_folder() as folder:
        model = folder / vendor.MODEL
        manifest = write_model(graph, model, dump, form)
        if estimates:
            return Artifact(manifest | {COST: _cost(model, provider, manifest)}, {})
        return Artifact(manifest, child.compiled(model, provider))


def _cost(model: Path, provider: Provider, manifest: dict[str, Any]) -> dict[str, Any]:
    cost, names = asdict(estimate_model(model, provider)), NodeNames(manifest["nodes"])
    for node in cost["nodes"]:
        node["name"], node["origins"] = names.explain(node["name"])
    return cost


def form_of(manifest: dict[str, Any]) -> Form:
    taken, guarded = tuple(manifest[SHORTCUTS]), "guarded" in manifest
    return Form(manifest["watched"], manifest[HEADROOM], taken, manifest["tiled"], guarded)


def write_model(graph: Graph, model: Path, dump: Dump, form: Form) -> dict[str, Any]:
    """Writes what the vendor's compiler is given, and returns the program's manifest."""
    # It imports onnx, which takes a second. The child is starting meanwhile.
    from npu_codegen.targets.hexagon.model import render

    updates = graph.updated
    graph, rows = return_rows(graph)
    legal = legalize(graph, form)
    taken = shortcuts.taken(legal.graph)
    dump.write("legalized.txt", lambda: format_graph(legal.graph, origins=True))
    rendered = render(legal.graph, model, _narrow, form)
    dump.write("model.onnx.txt", lambda: _as_text(model))
    dump.copy(model, rendered.constants)
    names = [port.name for port in rendered.results]
    added = names[len(graph.outputs) : len(legal.graph.outputs)]
    return {
        "inputs": [
            port and asdict(port) | {"limits": asdict(limits)}
            for port, limits in zip(rendered.inputs, legal.limits, strict=True)
        ],
        "results": [name for name in names if name not in added],
        "measurements": added[: legal.measures],
        "watched": form.watched,
        "watch": [vars(check).copy() for check in legal.checks],
        "tiled": form.tiled,
        SHORTCUTS: taken,
        STRICTNESS: shortcuts.GELU_STRICTNESS if GELU in taken else 1,
        HEADROOM: form.headroom,
        MAY_RESCALE: any(check.rescalable for check in legal.checks),
        "checks": added[legal.measures :],
        "updates": updates,
        "rows": rows,
        "mirrored": [
            at
            for at, node in enumerate(graph.inputs)
            if _can_mirror(node, graph) and not legal.limits[at].mask_levels
        ],
        "kernels": [{"name": "qnn_graph", "kind": "aicore", "launches": 1}],
        "nodes": list_nodes(rendered.origins),
        "peak_live_bytes": None,
        "model": hashlib.sha256(model.read_bytes()).hexdigest(),
        "baked": [(name, (model.parent / name).stat().st_size) for name in rendered.constants],
    }


def _can_mirror(node: Node, graph: Graph) -> bool:
    """Whether a float16 copy of an input can be kept from call to call."""
    is_replaced = any(update.target is node for update in graph.updates)
    return (
        node.role is Role.state and node.dtype in FLOATS and is_row_major(node) and not is_replaced
    )


def _as_text(model: Path) -> str:
    import onnx

    return onnx.printer.to_text(onnx.load(model, load_external_data=False))


def _narrow(array: np.ndarray) -> np.ndarray:
    """PyTorch converts with vector instructions and transposes in blocks. NumPy does neither."""
    if min(array.strides, default=0) < 0:  # which a tensor can't have
        return array.astype(np.float16)
    # PyTorch warns of a read-only array, and DLPack refuses one before NumPy 2.1.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    writable = np.asarray(SimpleNamespace(__array_interface__=interface))
    return torch.from_numpy(writable).to(torch.float16, copy=True).contiguous().numpy()


def _require_working_compiler(provider: Provider) -> None:
    """No op is to blame, and nothing should be remembered, if the simplest graph fails too."""
    x = ops.graph_input(TensorType(DType.f32, (8,)), (1,))
    try:
        _build(Graph([x], [Output(x + x, (1,))]), provider, Dump(None), Form(watched=False))
    except Rejected as rejected:
        if not rejected.lasting:
            raise
        raise DeviceError(
            f"nothing can be built for hexagon. {rejected}. Hexagon v68 has no float16. "
            "On a later chip, check the options soc and op_packages, or reinstall onnxruntime-qnn"
        ) from None
