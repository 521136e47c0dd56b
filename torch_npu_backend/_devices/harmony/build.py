"""From a Graph to a `.ms` file and its manifest. This needs nothing of Huawei's."""

from flatbuffers.builder import BuilderSizeError

from npu_codegen.formats.mindspore_lite import needed_for, serialize
from npu_codegen.ir.dtypes import HALVES
from npu_codegen.ir.graph import Graph
from npu_codegen.ir.printer import format_graph
from npu_codegen.passes.updates import return_rows, rounding_state
from npu_codegen.targets.harmony.legalize import legalize, prepare
from npu_codegen.targets.harmony.render import render
from npu_codegen.targets.harmony.watch import refusals
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._devices.contract import STRICTNESS
from torch_npu_backend._devices.harmony.runtime import MODEL

__all__ = ["build", "prepare", "refusals", "rounding_state"]
MOST_PORTS = 200


def build(graph: Graph, dump: Dump, watched: bool) -> Artifact:
    updates = [graph.inputs.index(update.target) for update in graph.updates]
    is_exact = watched and not any(n.dtype in HALVES or n.op == "quantize" for n in graph.nodes)
    graph, rows = return_rows(graph)
    legal, checks = legalize(graph, watched)
    dump.write("legalized.txt", lambda: format_graph(legal, origins=True))
    inputs, outputs = render(legal, narrows=not watched)
    # The measurements go last, after the updates too.
    outputs += [outputs.pop(len(graph.outputs)) for _ in legal.outputs[len(graph.outputs) :]]
    needed = set(needed_for(outputs))
    read = [at for at, x in enumerate(inputs) if x in needed]
    if max(len(read), len(outputs)) > MOST_PORTS:
        raise UnsupportedError(
            f"NNRt takes at most {MOST_PORTS} inputs and outputs each, and a region has "
            f"{len(read)} and {len(outputs)}. Join some tensors, or let the weights be frozen"
        )
    try:
        model = serialize([inputs[at] for at in read], outputs)
    except BuilderSizeError:
        raise UnsupportedError("a .ms file holds at most 2 GiB. Quantize the model") from None
    dump.write(MODEL, lambda: model)
    manifest = {
        "read": read,
        "ports": [[x.dtype, x.shape] for x in (*(inputs[at] for at in read), *outputs)],
        "watch": [c for c in checks if c["node"] in read or c["node"] >= len(inputs)],
        "updates": updates,
        "rows": rows,
        STRICTNESS: 0.02 if is_exact else 1,  # the CPU is held to float32's digits
        "kernels": [{"name": "mindspore_lite", "kind": "aicore", "launches": 1}],
        "peak_live_bytes": None,
    }
    return Artifact(manifest, {MODEL: model})
