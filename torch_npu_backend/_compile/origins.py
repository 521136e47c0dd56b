"""A program knows the user's ops by number, so regions with other names can share it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import torch

from npu_codegen.ir.graph import Graph, Origin, origins_of
from torch_npu_backend._base import tracing
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._devices.contract import COST, Declined, Executable


def name_origins(artifact: Artifact, origins: list[Origin]) -> None:
    artifact.manifest["origins"] = [asdict(origin) for origin in origins]


def with_origins(artifact: Artifact, graph: Graph) -> Artifact:
    """A device's tasks, checks and nodes hold `Origin`s, which become positions in one list."""
    origins = origins_of(graph)
    numbers = {origin: number for number, origin in enumerate(origins)}
    parts = [part for key in ("tasks", "watch", "nodes") for part in artifact.manifest.get(key, ())]
    for part in (*parts, *artifact.manifest.get(COST, {}).get("nodes", ())):
        part["origins"] = [numbers[origin] for origin in part["origins"]]
    name_origins(artifact, origins)
    return artifact


@dataclass(frozen=True)
class Renamed:
    """A shared program, whose profile and declined calls name another region's ops."""

    program: Executable
    origins: Mapping[str, dict[str, str]]  # by the name of the op that each stands in for

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        token = tracing.stand_ins.set(self.origins)
        try:
            self.program(inputs, outputs, sizes)
        except Declined as declined:
            declined.origin = declined.origin and Origin(**self.origins[declined.origin.name])
            raise
        finally:
            tracing.stand_ins.reset(token)

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self.program.workspace_bytes(sizes)
