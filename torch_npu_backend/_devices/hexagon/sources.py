"""Chooses the form of a package's programs.

A context binary starts at once, but holds its own copy of each weight, and two of one that is tied.
So where weights repeat, the package gets what the vendor's compiler was given: ONNX models, whose
constants it stores once. `finish` builds those where they are to run.
"""

from collections.abc import Sequence
from pathlib import Path

from npu_codegen.ir.graph import Graph
from npu_codegen.passes.simplify import simplify
from torch_npu_backend._base.artifact import Artifact, Data
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._devices.contract import UNFINISHED
from torch_npu_backend._devices.hexagon import vendor
from torch_npu_backend._devices.hexagon.build import form_of, write_model
from torch_npu_backend._devices.hexagon.finish import Finisher
from torch_npu_backend._devices.hexagon.scratch import scratch_folder

MOST_REPEATED = 0.1  # the share by which binaries may exceed one copy of the weights


def for_package(
    built: Sequence[tuple[Graph, Artifact]], finisher: Finisher, tuned: bool
) -> list[Artifact]:
    baked = [pair for _, artifact in built for pair in artifact.manifest["baked"]]
    if sum(size for _, size in baked) <= (1 + MOST_REPEATED) * sum(dict(baked).values()):
        return [_without(artifact, "baked") for _, artifact in built]
    with scratch_folder() as folder:
        constants: dict[str, Data] = {}
        stored = [_as_source(*each, folder, constants, tuned) for each in built]
    for source, (_, binary) in zip(stored, built, strict=True):
        if UNFINISHED in source.manifest:
            finisher.remember(source, binary)
    return stored


def _as_source(
    graph: Graph, binary: Artifact, folder: Path, constants: dict[str, Data], tuned: bool
) -> Artifact:
    """The model is written again, since the cache keeps only binaries."""
    model, manifest = folder / vendor.MODEL, binary.manifest
    again = write_model(simplify(graph), model, Dump(None), form_of(manifest))
    if again["model"] != manifest["model"]:  # its ports and its replay are for the binary's model
        return _without(binary, "baked")
    names = [name for name, _ in again["baked"]]
    constants |= {name: (folder / name).read_bytes() for name in names if name not in constants}
    files = {vendor.MODEL: model.read_bytes(), **{name: constants[name] for name in names}}
    # The verdict was for this binary. One that is built later must pass the replay.
    return _without(
        Artifact(manifest | {UNFINISHED: {"tuned": tuned}}, files), "baked", "passed_on"
    )


def _without(artifact: Artifact, *keys: str) -> Artifact:
    manifest = {key: value for key, value in artifact.manifest.items() if key not in keys}
    return Artifact(manifest, artifact.files)
