"""Where the parts of a `host` artifact are."""

import re
from typing import Any

from torch_npu_backend._base.artifact import Artifact

LIBRARY = "program.so"
SOURCES = "src/"
PREPARATION = "preparation/"


def preparation_of(artifact: Artifact) -> Artifact | None:
    if "preparation" not in artifact.manifest:
        return None
    return Artifact(artifact.manifest["preparation"]["manifest"], files_in(artifact, PREPARATION))


def files_in(artifact: Artifact, folder: str) -> dict[str, bytes]:
    files = artifact.files.items()
    return {
        name.removeprefix(folder): bytes(data) for name, data in files if name.startswith(folder)
    }


def place_of(manifest: dict[str, Any], task: int) -> str:
    """For a message about a fault."""
    numbers = manifest["tasks"][task]["origins"]
    return (
        "{op} at {source}".format(**manifest["origins"][numbers[-1]]) if numbers else f"task {task}"
    )


def is_generated(source: str) -> bool:
    """By its file's name. The others are hand-written."""
    return bool(re.fullmatch(r"unit\d+\.cpp", source))
