"""Finds the ops to blame when a vendor's compiler rejects a region."""

from collections.abc import Callable, Hashable

from torch import fx

from npu_codegen.passes.simplify import simplify
from torch_npu_backend._artifacts.format import Artifact
from torch_npu_backend._artifacts.keys import cache_key
from torch_npu_backend._devices.contract import Rejected
from torch_npu_backend._dump import Dump
from torch_npu_backend._errors import CompileError
from torch_npu_backend._frontend.nodes import is_item, op_name, tensors_of
from torch_npu_backend._frontend.partition import Region, region_of
from torch_npu_backend._frontend.placement import ON_DEVICE, Placement
from torch_npu_backend._frontend.regions import lower_region
from torch_npu_backend._frontend.symbols import Sizes
from torch_npu_backend._runtime.programs import Programs, Unbuildable


def blame(
    error: Unbuildable, region: Region, placement: Placement, programs: Programs
) -> dict[fx.Node, str]:
    """The ops that must leave the region, each with its reason."""
    if error.objections is None:
        return dict.fromkeys(find_culprits(region, placement, programs, error.key), str(error))
    named = error.objections
    if blamed := {node: named[node.name] for node in region.nodes if node.name in named}:
        return blamed
    raise CompileError(f"a region can't be built: {error}") from error


def find_culprits(
    region: Region, placement: Placement, programs: Programs, program_key: str
) -> list[fx.Node]:
    """The verdict is cached, so no process has to bisect the same region again."""
    ops = [n for n in region.nodes if placement.places[n] in ON_DEVICE and not is_item(n)]
    key = cache_key(program_key, "culprits", *map(op_name, ops))
    if verdict := programs.options.cache.get(key):
        return [ops[position] for position in verdict.manifest["culprits"]]

    def is_rejected(part: list[fx.Node]) -> bool:
        members = [*part, *(user for node in part for user in node.users if is_item(user))]
        graph = lower_region(region_of(members, placement), placement, programs.device, Sizes({}))
        try:
            if graph.results:
                programs.device.build(simplify(graph), Dump(None))
        except Rejected:
            return True
        return False

    culprits = _bisect(ops, is_rejected)
    programs.options.cache.put(
        key, Artifact({"culprits": [ops.index(node) for node in culprits]}, {})
    )
    return culprits


def _bisect(ops: list[fx.Node], is_rejected: Callable[[list[fx.Node]], bool]) -> list[fx.Node]:
    suspects = ops
    while len(suspects) > 1:
        middle = len(suspects) // 2
        half = next(filter(is_rejected, (suspects[:middle], suspects[middle:])), None)
        if half is None:
            return [suspects[middle]]  # only the halves together fail, so part them
        suspects = half
    # The same op in the model's other layers would fail too, and cost a bisection each.
    return [node for node in ops if _signature(node) == _signature(suspects[0])]


def _signature(node: fx.Node) -> Hashable:
    def described(source: fx.Node) -> str:
        return str([(tensor.dtype, tensor.shape) for tensor in tensors_of(source)])

    return node.target, str(fx.node.map_arg((node.args, node.kwargs), described))
