"""The function that runs a partitioned graph: a call per region, and PyTorch for the rest."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import sympy
import torch
from torch import fx

from torch_npu_backend._base import tracing
from torch_npu_backend._frontend.lower import SCALAR_DTYPES, WRITE_INPUT
from torch_npu_backend._frontend.nodes import TORCH_DTYPES, origin_of, value_of
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement
from torch_npu_backend._frontend.regions import region_symbols
from torch_npu_backend._frontend.symbols import PYTHON_TYPES, evaluate

# Takes the values of the region's symbols and its inputs, and returns its outputs.
RegionFunction = Callable[[tuple[int, ...], tuple[torch.Tensor, ...]], Sequence[torch.Tensor]]


def stitch(
    placement: Placement, steps: Sequence[Region | fx.Node], functions: Mapping[int, RegionFunction]
) -> Callable[[list[Any]], Any]:
    """`functions` has an entry for the position of each region among `steps`."""
    plain = _generate(placement, steps, functions, timed=False)
    timed = functools.cache(lambda: _generate(placement, steps, functions, timed=True))

    def run(arguments: list[Any]) -> Any:
        if not tracing.recordings:
            return plain(arguments)
        function = timed() if placement.reasons else plain
        with tracing.span("call", "graph"):
            return function(arguments)

    return run


def _generate(
    placement: Placement,
    steps: Sequence[Region | fx.Node],
    functions: Mapping[int, RegionFunction],
    timed: bool,
) -> Callable[[list[Any]], Any]:
    old, graph = placement.module.graph, fx.Graph()
    positions = {node: at for at, node in enumerate(old.find_nodes(op="placeholder"))}
    new: dict[fx.Node, fx.Node] = {}
    # Naming each argument frees it after its last use. With one step, that only takes time.
    arguments = graph.placeholder("arguments") if len(steps) == 1 else None
    if not arguments:
        graph.set_codegen(fx.graph._BoxedCodeGen())
        new = {node: graph.node_copy(node) for node in positions}

    @functools.cache
    def symbol_value(symbol: sympy.Symbol) -> fx.Node:
        source = placement.sources[symbol]
        holder = outside(source.node)
        return graph.call_method(source.method, (holder, source.axis)) if source.method else holder

    def outside(node: fx.Node) -> fx.Node:
        """Views, constants and sizes are made where they are first needed."""
        pending = [node]
        while pending:
            last = pending[-1]
            value = value_of(last)
            if last in new:
                pending.pop()
            elif last in positions:
                new[last] = graph.call_function(operator.getitem, (arguments, positions[last]))
            elif type(value) in PYTHON_TYPES and placement.places[last] == "size":
                symbols = tuple(value.node.expr.free_symbols)
                function = _size_function(value.node.expr, symbols, PYTHON_TYPES[type(value)])
                new[last] = graph.call_function(function, tuple(map(symbol_value, symbols)))
            elif missing := [source for source in last.all_input_nodes if source not in new]:
                pending += missing
            else:
                new[last] = graph.node_copy(last, new.__getitem__)
        return new[node]

    def region_input(node: fx.Node) -> fx.Node:
        if dtype := SCALAR_DTYPES.get(type(value_of(node))):
            options: dict[str, Any] = {"dtype": TORCH_DTYPES[dtype], "device": "cpu"}
            return graph.call_function(torch.scalar_tensor, (outside(node),), options)
        return outside(node)

    def region_inputs(nodes: Sequence[fx.Node]) -> Any:
        plain = all(n in positions and isinstance(value_of(n), torch.Tensor) for n in nodes)
        if not (arguments and plain and len(nodes) > 1):
            return tuple(map(region_input, nodes))
        return graph.call_function(_picker([positions[node] for node in nodes]), (arguments,))

    for position, step in enumerate(steps):
        if isinstance(step, fx.Node):
            copy = outside(step)
            if timed and step in placement.reasons:
                copy.target = _timed(step)
            continue
        symbols = tuple(map(symbol_value, region_symbols(step, placement)))
        inputs = region_inputs(step.inputs)
        results = graph.call_function(functions[position], (symbols, inputs))
        for index, node in enumerate(step.outputs):
            new[node] = graph.call_function(operator.getitem, (results, index))
        for node in step.nodes:
            if node.target is WRITE_INPUT:
                new[node] = outside(node.all_input_nodes[0])
    graph.output(fx.node.map_arg(old.output_node().args[0], outside))
    return fx.GraphModule(placement.module, graph).forward


def _picker(positions: Sequence[int]) -> Callable[[list[Any]], Any]:
    getter = operator.itemgetter(*positions)

    def pick(arguments: list[Any]) -> Any:  # FX needs a function with a name
        return getter(arguments)

    return pick


def _timed(node: fx.Node) -> Callable[..., Any]:
    origin, target = origin_of(node), node.target
    assert callable(target)

    def fallback(*args: Any, **kwargs: Any) -> Any:
        with tracing.span("cpu", origin.op, [asdict(origin)]):
            return target(*args, **kwargs)

    return fallback


def _size_function(expr: sympy.Basic, symbols: tuple[sympy.Symbol, ...], type: type) -> Any:
    @functools.lru_cache(maxsize=256)
    def size(*values: int) -> Any:
        return type(evaluate(expr, dict(zip(symbols, values, strict=True))))

    return size
