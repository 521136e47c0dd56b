"""A region of an ATen graph, as our Graph and as a function for PyTorch to run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from npu_codegen.errors import Unsupported
from npu_codegen.ir.graph import Graph, Node, Output
from torch_npu_backend._base.values import SYMBOLIC
from torch_npu_backend._frontend.lower import WRITE_INPUT, Lowering
from torch_npu_backend._frontend.nodes import attribute_of, is_item, value_of
from torch_npu_backend._frontend.overflow import OverflowFinder, float_operands
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement
from torch_npu_backend._frontend.samples import as_traced
from torch_npu_backend._frontend.symbols import Sizes, Symbols, evaluate, symbols_of


def region_symbols(region: Region, placement: Placement) -> list[sympy.Symbol]:
    """PyTorch's symbols that the region's sizes depend on."""
    if not placement.sources:
        return []
    parts = {part for node in region.nodes for part in (node, *node.all_input_nodes)}
    used = {symbol for part in parts for symbol in symbols_of(part)}
    return [symbol for symbol in placement.sources if symbol in used]


def lower_region(
    region: Region,
    placement: Placement,
    refusal: Callable[[Node], str | None],
    sizes: Sizes,
    finder: OverflowFinder | None = None,
) -> Graph:
    """With `finder`, the last output is the first op to overflow."""
    lowering = Lowering(
        sizes, placement.is_size, refusal, placement.rewritten, placement.standalone
    )
    for node in region.inputs:
        lowering.add_input(node)
    for node in region.nodes:
        if node.op == "get_attr":
            lowering.add_constant(node, attribute_of(node))
        elif finder:
            operands = float_operands(node, lowering)
            lowering.add(node)
            finder.add(node, lowering, operands)
        else:
            lowering.add(node)
    outputs = [Output(lowering.values[n], sizes.strides(value_of(n))) for n in region.outputs]
    outputs += [Output(finder.first, ())] if finder else []
    inputs, updates = list(lowering.inputs.values()), list(lowering.updates.values())
    return Graph(inputs, outputs, updates, list(sizes.symbols.values()))


def needing_fixed_sizes(
    region: Region,
    placement: Placement,
    refusal: Callable[[Node], str | None],
    fixed: Symbols,
) -> dict[fx.Node, str]:
    """The ops that can't be lowered with symbols for sizes. Placement tried only numbers."""
    found = {}
    for node in region.nodes:
        if node.op == "get_attr" or is_item(node):
            continue
        try:
            placement.lower_alone(node, Sizes(fixed), refusal)
        except Unsupported as unsupported:
            found[node] = f"its kernel needs fixed sizes: {unsupported}"
    return found


def run_eagerly(
    region: Region,
    inputs: Sequence[torch.Tensor],
    symbols: Symbols,
    writes: bool,
    stand_ins: Mapping[fx.Node, Callable[..., Any]] | None = None,
) -> list[torch.Tensor]:
    """Without `writes`, the inputs are left as they are."""
    values: dict[fx.Node, Any] = {
        node: tensor.item() if isinstance(value_of(node), SYMBOLIC) else tensor
        for node, tensor in zip(region.inputs, inputs, strict=True)
    }

    def argument(node: fx.Node) -> Any:
        if node in values:
            return values[node]
        size = value_of(node)
        return size if isinstance(size, int) else int(evaluate(size.node.expr, symbols))

    # A value is dropped after its last reader, or all quantized weights would be held in floats.
    last_reader = {source: node for node in region.nodes for source in node.all_input_nodes}
    kept = set(region.outputs)
    for node in region.nodes:
        if node.op == "get_attr":
            values[node] = attribute_of(node)
        elif node.target is WRITE_INPUT and not writes:
            values[node] = values[node.all_input_nodes[0]]
        else:
            assert callable(node.target)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
            result = (stand_ins or {}).get(node, node.target)(*args, **kwargs)
            values[node] = as_traced(node, result, symbols)
        for source in node.all_input_nodes:
            if last_reader[source] is node and source not in kept:
                values.pop(source, None)
    return [values[node] for node in region.outputs]


def written_inputs(region: Region) -> list[int]:
    """Their positions, in the order of the Graph's updates."""
    targets = (node.all_input_nodes[0] for node in region.nodes if node.target is WRITE_INPUT)
    return list(map(region.inputs.index, dict.fromkeys(targets)))


def computes_nothing(graph: Graph) -> bool:
    """Kernels that aren't ours run even for empty results, since they may refuse their inputs."""
    return all(0 in result.shape for result in graph.results) and not any(
        node.op in ("library", "custom") for node in graph.nodes
    )
