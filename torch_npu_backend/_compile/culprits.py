"""Finds the ops at fault when a vendor's compiler rejects a region, or it fails its trial."""

import bisect
from collections.abc import Callable, Hashable

from torch import fx

from npu_codegen.passes.simplify import simplify
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.errors import CompileError
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._compile import attempts
from torch_npu_backend._compile.judge import NeedsHeadroom, Undecided
from torch_npu_backend._compile.padding import lower_padded
from torch_npu_backend._compile.programs import OpsMustMove, Programs
from torch_npu_backend._devices.contract import Rejected
from torch_npu_backend._frontend.nodes import is_item, mutates, op_name, tensors_of
from torch_npu_backend._frontend.partition import Region, region_of
from torch_npu_backend._frontend.placement import ON_DEVICE, Placement

Ops = list[fx.Node]


def ops_to_move(
    error: OpsMustMove, region: Region, placement: Placement, programs: Programs
) -> dict[fx.Node, str]:
    """The ops that must leave the region, each with its reason."""
    ops = [n for n in region.nodes if placement.places[n] in ON_DEVICE and not is_item(n)]
    if (named := error.refusals) is not None:
        if moved := {node: named[node.name] for node in region.nodes if node.name in named}:
            return moved
        raise CompileError(f"a region can't be built: {error}") from error
    if error.key is None:
        return dict.fromkeys(ops, str(error))
    try:
        return dict.fromkeys(_culprits(ops, placement, programs, error), str(error))
    except Rejected as temporary:
        programs.raise_if_exporting(temporary)
        return dict.fromkeys(ops, f"{error}, and in the search for the op {temporary}")


def _culprits(ops: Ops, placement: Placement, programs: Programs, error: OpsMustMove) -> Ops:
    """The verdict is cached, so no process has to bisect the same region again."""
    key = cache_key(str(error.key), "culprits", *map(op_name, ops))
    if verdict := programs.options.cache.get(key):
        return [ops[position] for position in verdict.manifest["culprits"]]

    def fails(part: Ops) -> bool:
        members = [*part, *(user for node in part for user in node.users if is_item(user))]
        region, device = region_of(members, placement), programs.device.with_shortcuts(())
        assert programs.bucket
        lowered = lower_padded(region, placement, device, programs.bucket)
        graph = lowered.graph
        # What a mask is added to, for one, may lie outside the part.
        if not graph.results or device.graph_refusals(simplified := simplify(graph)):
            return False
        try:
            artifact = attempts.build(device, graph, simplified, Dump(None))
            if error.in_trial and (trial := programs.trial_of(region, placement, lowered)):
                attempts.passed(artifact, graph, trial, Dump(None))
        except Rejected as rejected:
            if not rejected.lasting:
                raise
            return True
        except (Undecided, NeedsHeadroom):
            pass
        return False

    window = _narrowed(ops, fails)
    # Only together do these fail, so any of them may go.
    light = [node for node in window if node not in placement.heavy and not mutates(node)]
    culprit = _signature((light or window)[-1])
    # The same op in the model's other layers would fail too, and cost a bisection each.
    positions = [at for at, node in enumerate(ops) if _signature(node) == culprit]
    programs.options.cache.put(key, Artifact({"culprits": positions}, {}))
    return [ops[position] for position in positions]


def _narrowed(ops: Ops, fails: Callable[[Ops], bool]) -> Ops:
    """A short run of `ops` that fails as all of them do."""
    if len(ops) == 1:
        return ops
    middle = len(ops) // 2
    if half := next(filter(fails, (ops[:middle], ops[middle:])), None):
        return _narrowed(half, fails)
    end = bisect.bisect_left(range(len(ops)), True, middle + 1, key=lambda n: fails(ops[:n]))
    start = bisect.bisect_left(range(middle), True, 1, key=lambda n: not fails(ops[n:end])) - 1
    return ops[start:end]


def _signature(node: fx.Node) -> Hashable:
    def described(source: fx.Node) -> str:
        return str([(tensor.dtype, tensor.shape) for tensor in tensors_of(source)])

    return node.target, str(fx.node.map_arg((node.args, node.kwargs), described))
