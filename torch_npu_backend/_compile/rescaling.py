"""A program whose values overflow is built again with more headroom, if the device can."""

from dataclasses import replace

from npu_codegen.ir.graph import Graph
from npu_codegen.passes.simplify import simplify
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._compile import attempts
from torch_npu_backend._compile.judge import NeedsHeadroom, Undecided
from torch_npu_backend._compile.trial import Trial
from torch_npu_backend._devices.contract import HEADROOM, MAY_RESCALE, Rejected

# Each bit of room at the top of the range is lost at the bottom, so the smaller step comes first.
STEPS = (4, 8)


def passed(artifact: Artifact, graph: Graph, trial: Trial, dump: Dump) -> Artifact:
    """As `attempts.passed`. If no rescaled program will do, the device goes on declining calls."""
    if headroom := artifact.manifest.get(HEADROOM, 0):
        trial = replace(trial, device=trial.device.with_headroom(headroom))
    try:
        return attempts.passed(artifact, graph, trial, dump)
    except NeedsHeadroom as overflow:
        rescaled = _rescaled(headroom, graph, trial, dump)
        if rescaled:
            origin = overflow.origin
            rescaled.manifest["overflowed"] = f"{origin.op} at {origin.source}" if origin else ""
            return rescaled
    settled = Artifact(artifact.manifest | {MAY_RESCALE: False}, artifact.files)
    return attempts.passed(settled, graph, trial, dump)


def _rescaled(headroom: int, graph: Graph, trial: Trial, dump: Dump) -> Artifact | None:
    for bits in (bits for bits in STEPS if bits > headroom):
        device, part = trial.device.with_headroom(bits), dump.part("rescaled")
        try:
            artifact = attempts.build(device, graph, simplify(graph), part)
            return attempts.passed(artifact, graph, replace(trial, device=device), part)
        except NeedsHeadroom:
            continue
        except Undecided:
            break
        except Rejected as rejected:
            if not rejected.lasting:
                raise
            break
    return None
