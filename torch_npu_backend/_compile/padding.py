"""From a region to its Graph for one bucket of sizes, and how a launch pads its tensors."""

from dataclasses import dataclass
from typing import Any

import sympy
from torch import fx

from npu_codegen.analysis.constants import find_constants
from npu_codegen.errors import Unsupported
from npu_codegen.ir.graph import Graph, Node, Origin
from npu_codegen.ir.sizes import Shape, Size
from npu_codegen.passes.pad import NotPaddable, Padded, pad
from npu_codegen.passes.simplify import simplify
from torch_npu_backend._base import torch_private
from torch_npu_backend._compile.buckets import Bucket, NeedsExactSizes
from torch_npu_backend._devices.contract import Device
from torch_npu_backend._frontend.expressions import expression_of
from torch_npu_backend._frontend.nodes import TORCH_DTYPES, origin_of
from torch_npu_backend._frontend.overflow import OverflowFinder
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement
from torch_npu_backend._frontend.regions import lower_region, needing_fixed_sizes
from torch_npu_backend._frontend.symbols import Sizes, Symbols, by_name, symbols_of
from torch_npu_backend._run.expressions import Expr, evaluate
from torch_npu_backend._run.padding import Axes, Length, Padding, Room
from torch_npu_backend._run.typed_json import to_json


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    sizes: list[Expr]  # that a launch passes to its program
    notes: dict[str, Any]  # for the program's manifest

    def sizes_at(self, symbols: Symbols) -> list[int]:
        return list(map(int, evaluate(self.sizes, by_name(symbols))))


def lower_padded(
    region: Region,
    placement: Placement,
    device: Device,
    bucket: Bucket,
    finder: OverflowFinder | None = None,
) -> Lowered:
    """Raises `NeedsExactSizes`."""
    sizes = Sizes(bucket.exact)
    try:
        graph = lower_region(region, placement, _no_refusal, sizes, finder)
    except Unsupported as unsupported:
        found = needing_fixed_sizes(region, placement, _no_refusal, bucket.exact)
        node = next(iter(found), region.nodes[0])
        raise NeedsExactSizes(_why(origin_of(node), unsupported), _symbols_around(node)) from None
    if not sizes.symbols:
        return Lowered(graph, [], {})
    meanings = {ours: theirs for theirs, ours in sizes.symbols.items()}
    try:
        padded = pad(simplify(graph), {s: _bound(expr, bucket) for s, expr in meanings.items()})
    except NotPaddable as refusal:
        symbols = {symbol for ours in refusal.symbols for symbol in meanings[ours].free_symbols}
        raise NeedsExactSizes(_why(refusal.origin, refusal), symbols) from None
    constants = find_constants(padded.graph)
    for made in padded.graph.nodes:
        if made not in constants and (reason := device.refusal(made)):
            raise NeedsExactSizes(_why(made.origin, f"once it is padded, {reason}"), set())
    listed, padding = _describe(padded)
    exprs = [expression_of(sympy.S(size).xreplace(meanings)) for size in listed]
    return Lowered(padded.graph, exprs, {"padding": to_json(Padding, padding)})


def _no_refusal(node: Node) -> None:
    """A device can judge only fixed sizes. Placement has asked it, and so does `lower_padded`."""


def _symbols_around(node: fx.Node) -> set[sympy.Symbol]:
    return {symbol for part in (node, *node.all_input_nodes) for symbol in symbols_of(part)}


def _why(origin: Origin | None, reason: object) -> str:
    return f"{origin.op} at {origin.source} can't be padded: {reason}" if origin else str(reason)


def _bound(expr: sympy.Expr, bucket: Bucket) -> int:
    ranges = {s: torch_private.ValueRanges(n[0], n[-1]) for s, n in bucket.padded.items()}
    try:
        return int(torch_private.bound_sympy(expr, ranges).upper)
    except Exception as error:  # it knows only some functions, and has no error of its own
        raise NeedsExactSizes(f"the size {expr} has no known bound", expr.free_symbols) from error


def _describe(padded: Padded) -> tuple[list[Size], Padding]:
    axes = [axis for tensor in (*padded.inputs, *padded.outputs) for axis in tensor or ()]
    rooms = padded.rooms | {n: n for parts in axes for n in parts if isinstance(n, int)}
    listed = list(dict.fromkeys([*rooms, *(length.size for length in padded.lengths)]))

    def positions(tensor: list[Shape] | None) -> Axes | None:
        return None if tensor is None else [list(map(listed.index, parts)) for parts in tensor]

    return listed, Padding(
        [Room(int(size in padded.nonempty), room) for size, room in rooms.items()],
        [Length(listed.index(n.size), TORCH_DTYPES[n.dtype], n.dividend) for n in padded.lengths],
        list(map(positions, padded.inputs)),
        list(map(positions, padded.outputs)),
    )
