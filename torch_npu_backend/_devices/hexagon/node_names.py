"""From the names in Qualcomm's estimates and profiles back to the user's ops."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from npu_codegen.ir.graph import Origin

# The provider adds to the name of a node that it splits or fuses.
_OURS = re.compile(r"[A-Z][A-Za-z]*_\d+")
CHECKS = "range watch"


def list_nodes(origins: Mapping[str, Origin | None]) -> list[dict[str, Any]]:
    """For the manifest: the ONNX nodes of each op. Those that we add have none."""
    groups: dict[Origin | None, list[str]] = {}
    for name, origin in origins.items():
        groups.setdefault(origin, []).append(name)
    return [{"origins": [o] if o else [], "names": names} for o, names in groups.items()]


class NodeNames:
    def __init__(self, nodes: Sequence[Mapping[str, Any]]) -> None:
        self._origins = {name: group["origins"] for group in nodes for name in group["names"]}

    def explain(self, vendors_name: str) -> tuple[str, list[Any]]:
        """A label for the node, and its origins as the manifest has them."""
        ours = next((name for name in _OURS.findall(vendors_name) if name in self._origins), None)
        if ours is None:
            return vendors_name, []
        return ours if self._origins[ours] else CHECKS, self._origins[ours]
