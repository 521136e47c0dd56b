"""A Program as an artifact, before anything is compiled."""

from typing import Any

from npu_codegen.ir.ops import Function
from npu_codegen.program.program import Program
from torch_npu_backend._base.artifact import Artifact

LIBRARY = "program.so"
SOURCES = "src/"
PREPARATION = "preparation/"


def describe(program: Program, sources: dict[str, bytes]) -> Artifact:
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


def with_preparation(main: Artifact, preparation: Artifact, described: dict[str, Any]) -> Artifact:
    """One artifact of a program and the one that prepares its weights."""
    files = {PREPARATION + name: data for name, data in preparation.files.items()}
    nested = described | {"manifest": preparation.manifest}
    return Artifact(main.manifest | {"preparation": nested}, main.files | files)


def preparation_of(artifact: Artifact) -> Artifact | None:
    if "preparation" not in artifact.manifest:
        return None
    return Artifact(artifact.manifest["preparation"]["manifest"], files_in(artifact, PREPARATION))


def files_in(artifact: Artifact, folder: str) -> dict[str, bytes]:
    files = artifact.files.items()
    return {name.removeprefix(folder): data for name, data in files if name.startswith(folder)}
