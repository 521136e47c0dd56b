"""From a Graph to an artifact that passes its trial, by ever more careful lowerings."""

from npu_codegen.ir.graph import Graph
from npu_codegen.passes.simplify import simplify
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._compile.judge import NeedsCare, Undecided, Wrong
from torch_npu_backend._compile.origins import with_origins
from torch_npu_backend._compile.trial import Trial
from torch_npu_backend._devices.contract import MAY_RESCALE, SHORTCUTS, Device, Rejected

GIVEN_UP = "given_up"  # in a manifest: why it lacks each shortcut that was tried


def build(device: Device, graph: Graph, simplified: Graph, dump: Dump) -> Artifact:
    try:
        return with_origins(device.build(simplified, dump), graph)
    except Rejected as rejected:
        if not rejected.lasting:
            raise
        return _guarded(device, graph, rejected, dump)


def build_for_trial(trial: Trial, graph: Graph, simplified: Graph, dump: Dump) -> Artifact:
    failing = trial.foresee()
    kept = [name for name in trial.device.shortcuts() if name not in failing]
    artifact = build(trial.device.with_shortcuts(kept), graph, simplified, dump)
    artifact.manifest.update({GIVEN_UP: failing} if failing else {})
    return artifact


def _guarded(device: Device, graph: Graph, failure: Exception, dump: Dump) -> Artifact:
    """Raises `failure` again if the device has no such lowering, or that is rejected too."""
    try:
        guarded = device.build_guarded(simplify(graph), dump.part("guarded"))
    except Rejected as rejected:
        raise (failure if rejected.lasting else rejected) from None
    if guarded is None:
        raise failure
    guarded.manifest["guarded"] = str(failure)
    return with_origins(guarded, graph)


def passed(artifact: Artifact, graph: Graph, trial: Trial, dump: Dump) -> Artifact:
    """`artifact` with its verdict, or else a more careful lowering of the same Graph."""
    try:
        return Artifact(artifact.manifest | trial.verdict(artifact), artifact.files)
    except NeedsCare as failure:
        again = _without(failure.shortcut, artifact, graph, trial, failure, dump)
    except (Wrong, Undecided) as failure:
        # A fault that leaves garbage can look like an overflow, whatever the inputs.
        is_suspect = failure.lasting if isinstance(failure, Wrong) else failure.origin
        if not is_suspect or "guarded" in artifact.manifest:
            raise
        if isinstance(failure, Wrong) and (taken := artifact.manifest.get(SHORTCUTS)):
            again = _without(taken[0], artifact, graph, trial, failure, dump)
        else:
            again = _guarded(trial.device, graph, failure, dump)
    again.manifest[MAY_RESCALE] = artifact.manifest.get(MAY_RESCALE, False)
    return passed(again, graph, trial, dump)


def _without(
    shortcut: str, artifact: Artifact, graph: Graph, trial: Trial, failure: Exception, dump: Dump
) -> Artifact:
    kept = [name for name in artifact.manifest[SHORTCUTS] if name != shortcut]
    careful = build(trial.device.with_shortcuts(kept), graph, simplify(graph), dump.part("careful"))
    careful.manifest[GIVEN_UP] = artifact.manifest.get(GIVEN_UP, {}) | {shortcut: str(failure)}
    return careful
