"""From a Graph to an artifact that has its manifest and its C++, but nothing compiled yet."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

import torch

from npu_codegen.ir.composites import SEVERAL
from npu_codegen.ir.dtypes import item_bytes
from npu_codegen.ir.graph import Graph
from npu_codegen.ir.ops import VIEWS, Function
from npu_codegen.ir.sizes import nominal
from npu_codegen.program.program import Program, assemble, format_program, schedule
from npu_codegen.targets.host.deployed import DRIVER_SOURCES
from npu_codegen.targets.host.kernels import render_kernel
from npu_codegen.targets.host.lowering import OWN_OPS
from npu_codegen.targets.host.pitch import spread_rows
from npu_codegen.targets.host.task_code import NATIVE, native_units, render_units
from npu_codegen.targets.host.weights import is_quantized, prepare_weights
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.options import Options
from torch_npu_backend._devices.host.manifest import PREPARATION, SOURCES
from torch_npu_backend._devices.toolchain import CORES

# Of all a program's tensors together. Below this, packing gains nothing and costs a second build.
MIN_ELEMENTS_TO_FREEZE = 250_000


def generate(graph: Graph, options: Options, in_place: Collection[int], dump: Dump) -> Artifact:
    """With frozen weights, the artifact also holds the program that prepares them."""
    halve = options.precision == "fp16"
    frozen = [at for at, node in enumerate(graph.inputs) if node.role == "weight"]
    # Narrow weights are of use only if they are packed.
    is_optional = options.freeze is None and not (halve or is_quantized(graph))
    if options.freeze is False or (is_optional and _is_small(graph)):
        frozen = []
    elif is_optional:
        frozen = [at for at in frozen if at not in in_place]
    split = prepare_weights(graph, frozen, halve, has_vnni(), bfloat16_speed())
    main = _artifact_of(split.main, options.streams, dump)
    main.manifest["updates"] = graph.updated
    if not split.preparation:
        return main
    preparation = _artifact_of(split.preparation, 1, dump.part("preparation"))
    for task in preparation.manifest["tasks"]:
        task["origins"] = []
    values = [
        asdict(prepared)
        | {"nbytes": value.numel * item_bytes(value.dtype), "skippable": value.op == "pack"}
        for prepared, value in zip(split.prepared, split.preparation.results, strict=True)
    ]
    nested = {
        "positions": split.positions,
        "values": values,
        "manifest": preparation.manifest,
        "optional": is_optional,
    }
    files = {PREPARATION + name: data for name, data in preparation.files.items()}
    return Artifact(main.manifest | {"preparation": nested}, {**main.files, **files})


def has_vnni() -> bool:
    """Or Arm's dot product, which does the same."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni", "dot")))


def bfloat16_speed() -> int:
    """Roughly, over float32's. Of the CPUs with AVX-512 BF16, only AMD's are faster with it."""
    has = torch.cpu.get_capabilities().get
    return 16 if has("amx_bf16") else 2 if has("avx512_bf16") and has("sse4a") else 1


def _is_small(graph: Graph) -> bool:
    tensors = (node for node in graph.nodes if node.type is not SEVERAL and node.op not in VIEWS)
    return sum(nominal(node.numel) for node in tensors) < MIN_ELEMENTS_TO_FREEZE


def _artifact_of(graph: Graph, streams: int, dump: Dump) -> Artifact:
    render = functools.partial(render_kernel, symbols=graph.symbols)
    program = assemble(spread_rows(schedule(graph, OWN_OPS)), render, streams)
    dump.write("program.txt", lambda: format_program(program))
    units = render_units(program, most=CORES)
    for unit in units:
        dump.write("kernels.cpp", unit)
    return _describe(program, sources_of(units) | _driver_files())


def _describe(program: Program, sources: dict[str, bytes]) -> Artifact:
    files = {SOURCES + name: text for name, text in sources.items()}
    constants = []
    for blob in program.constants:
        constant = {"file": f"constants/{blob.digest}"}
        if isinstance(blob, Function):
            constant = {"file": f"custom/{blob.digest}.so", "symbol": blob.symbol}
            constant |= {"source": f"custom/{blob.digest}.cpp"} if blob.is_source else {}
        files[constant.get("source", constant["file"])] = bytes(blob.data)
        constants.append(constant)

    memory, static = program.memory, not program.symbols
    manifest: dict[str, Any] = {
        "arguments": program.inputs + program.outputs,
        "symbols": len(program.symbols),
        "streams": program.streams,
        "constants": constants,
        "updates": [],  # the positions of the inputs that it writes to
        "kernels": [
            {"name": entry.name, "kind": entry.kind, "launches": entry.launches}
            for entry in program.registry
        ],
        "tasks": [
            {
                "name": task.kernel.name if task.kernel else task.kind,
                "kind": task.kernel.kind if task.kernel else None,
                "stream": task.stream,
                "origins": task.origins,
            }
            for task in program.tasks
        ],
        "peak_live_bytes": memory.peak_live_bytes if static else None,
        "memory": memory.rows() if static else [],
    }
    return Artifact(manifest, files)


def sources_of(generated: Sequence[str], *more: str) -> dict[str, bytes]:
    """All that the generated units need to be built, by file name. A program carries these, so that
    any later release can build it for another CPU."""
    native = {name: _native_files()[name] for name in (*native_units(generated), *more)}
    headers = {name: text for name, text in _native_files().items() if name.endswith(".h")}
    units = {f"unit{index}.cpp": unit.encode("ascii") for index, unit in enumerate(generated)}
    return units | native | headers


@functools.cache
def _native_files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(NATIVE.glob("*.[hc]*"))}


@functools.cache
def _driver_files() -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in DRIVER_SOURCES.items()}
