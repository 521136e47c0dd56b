"""Which float nodes may be so small that float16 has lost their digits."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from npu_codegen.analysis.constants import compact, find_constants, is_constant, scalar_of, value_of
from npu_codegen.analysis.intervals import constant_bounds
from npu_codegen.analysis.whole import is_whole
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.ir.half import FAINT, SMALLEST_NORMAL
from npu_codegen.ir.integer_weights import weight_read_by
from npu_codegen.ir.ops import VIEWS

LAYERS = frozenset({"matmul", "convolution"})
PRODUCTS = LAYERS | {"mul"}
EXPONENTIALS = frozenset({"exp", "exp2", "sigmoid"})
SHRINKING = PRODUCTS | EXPONENTIALS | {"div", "pow"}
MOVES = VIEWS | {"cast", "concat", "gather"}
ROUNDINGS = frozenset({"floor", "ceil", "round", "trunc", "to_floats"})
# What these give doesn't depend on how small their operands are, or is zero in eager too.
ORDINARY = ROUNDINGS | {"softmax", "log_softmax", "layer_norm", "rms_norm", "cos", "erfc"}
ORDINARY |= {"log", "log2", "log10"}
# A subnormal weight's rounding grows with the layer's input, and an NPU may spoil such a bias.
COARSE = 2**8


@dataclass(frozen=True)
class Faint:
    """A node that may be very small."""

    sources: frozenset[int]  # the inputs whose being all zeros would explain its being so
    gain: float = 1  # by which constants have since scaled up what was rounded while it was small
    lift: float = 1  # the same from the last layer on, since over many layers a gain is too loose
    is_part: bool = False  # it is picked from a tensor, whose largest values say nothing of it
    is_clipped: bool = False  # an op such as ReLU may have made it all zeros


def shrinks(node: Node) -> bool:
    return node.op in SHRINKING and not (node.op == "mul" and any(map(is_whole, node.inputs)))


def find_faint(graph: Graph) -> dict[Node, Faint]:
    search = _Search(graph)
    for node in graph.nodes:
        if node.op != "input":
            search.add(node)
    return search.faint


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.constants = find_constants(graph)
        self.sources = {node: frozenset([position]) for position, node in enumerate(graph.inputs)}
        self.faint = {x: Faint(self.sources[x]) for x in graph.inputs if x.dtype in FLOATS}
        self.clipped: set[Node] = set()
        self.hollow: set[Node] = set()  # not faint, but some rows may be zeros, as for padding
        self.bounds = functools.cache(constant_bounds)
        self.has_tiny_outputs = functools.cache(_has_tiny_outputs)

    def add(self, node: Node) -> None:
        self.sources[node] = frozenset().union(*map(self.sources.__getitem__, node.inputs))
        if node in self.constants:
            return
        floats = [x for x in node.inputs if x.dtype in FLOATS and x not in self.constants]
        if self._clips(node, floats):
            self.clipped.add(node)
        if node.dtype not in FLOATS or node.op in ORDINARY:
            return
        gain, lift = self._gains(node, floats)
        if not self._is_faint(node, floats, lift):
            return
        if node.op == "gather":  # an index of 0 explains nothing
            self.sources[node] = self.sources[node.inputs[0]]
        is_part = self._is_part(node, floats)
        self.faint[node] = Faint(self.sources[node], gain, lift, is_part, node in self.clipped)

    def _is_faint(self, node: Node, floats: list[Node], lift: float) -> bool:
        if shrinks(node):
            has_bias = any(self._drowns(x, lift) for x in node.inputs[2:])
            return bool(self._factor(node)) and not has_bias
        if node.op == "gather" and not floats:
            rows = _rows_of_table(node)
            if not rows.all():
                self.hollow.add(node)
            return _has_tiny(rows)
        if node.op in ("slice", "gather"):
            return not is_whole(node)
        if node.op in ("add", "sub") and any(self._drowns(x, lift) for x in node.inputs):
            return False
        if not self.hollow.isdisjoint(floats):
            self.hollow.add(node)
        return any(x in self.faint for x in floats)

    def _drowns(self, term: Node, lift: float) -> bool:
        """Whether `term` is so large that it doesn't matter what another term has lost."""
        if term in self.constants:
            return _least_row(term) >= max(SMALLEST_NORMAL, FAINT * lift)
        return term not in self.faint and term not in self.hollow

    def _factor(self, node: Node) -> float:
        """The most by which the constant operands of `node` scale the others."""
        fixed = [x for x in node.inputs[:2] if x in self.constants]
        if node.op == "div" and node.inputs[1] in fixed:
            return 1 / (self.bounds(node.inputs[1]).smallest or 1)
        return math.prod(self.bounds(x).largest for x in fixed) if node.op in PRODUCTS else 1

    def _gains(self, node: Node, floats: list[Node]) -> tuple[float, float]:
        if node.op in EXPONENTIALS:
            return 1, 1
        factor, known = self._factor(node), [self.faint[x] for x in floats if x in self.faint]
        gain = max((x.gain for x in known), default=0)
        lift = max((1 if node.op in LAYERS else x.lift for x in known), default=0)
        if len(floats) == 1 and _singles_out(node, factor) and self.has_tiny_outputs(floats[0]):
            lift = max(lift, COARSE)
        return max(gain * factor, 1), max(lift * factor, 1)

    def _is_part(self, node: Node, floats: list[Node]) -> bool:
        if node.op in MOVES:
            moves_parts = all(x in self.faint and self.faint[x].is_part for x in floats)
            return moves_parts or node.op in ("slice", "gather")
        return _masks(node) and node not in self.clipped

    def _clips(self, node: Node, floats: list[Node]) -> bool:
        if node.dtype not in FLOATS or node.op in ROUNDINGS | {"maximum", "minimum"}:
            return True
        if _masks(node):  # as in a threshold, whose mask follows from the values themselves
            mask, *values = node.inputs
            return any(self.sources[mask] & self.sources[x] for x in values)
        return node.op in MOVES | {"pool", "reduce"} and node.inputs[0] in self.clipped


def _masks(node: Node) -> bool:
    """A factor that is one whole number leaves nothing out."""
    is_plain = node.op == "mul" and any(scalar_of(x) is not None for x in node.inputs)
    return node.op == "where" or (node.op == "mul" and not is_plain and not shrinks(node))


def _singles_out(node: Node, factor: float) -> bool:
    """Whether `node` takes some elements, or scales some up."""
    if node.op in ("mul", "div"):
        return factor > 1 and all(scalar_of(x) is None for x in node.inputs)
    return node.op in ("slice", "gather")


def _has_tiny_outputs(node: Node) -> bool:
    """Whether `node` comes from a layer in which some output has a tiny bias, or tiny weights."""
    while node.op in MOVES | {"add", "maximum"}:
        node = node.inputs[0]
    if node.op not in LAYERS or weight_read_by(node):
        return False
    _, weight, *bias = node.inputs
    sizes = [np.abs(value_of(x)) for x in bias if is_constant(x)]
    if is_constant(weight):
        terms = (-2,) if node.op == "matmul" else tuple(range(1, weight.rank))
        sizes.append(_largest(compact(value_of(weight)), terms))
    return any(map(_has_tiny, sizes))


def _has_tiny(sizes: np.ndarray) -> bool:
    return bool(((sizes > 0) & (sizes < SMALLEST_NORMAL)).any())


def _least_row(constant: Node) -> float:
    """The largest magnitude in its smallest row. A number for each channel counts as one row."""
    values = compact(value_of(constant))
    return float(_largest(values, (-1,) if values.shape[-1:] > (1,) else None).min())


def _rows_of_table(lookup: Node) -> np.ndarray:
    """The largest magnitude in each part of a constant that an index can pick."""
    if weight := weight_read_by(lookup):
        return np.concatenate([_largest(block.floats(), (1,)) for block in weight.blocks()])
    (table, *indices), first = lookup.inputs, lookup.attrs["axis"]
    others = tuple(a for a in range(table.rank) if not first <= a < first + len(indices))
    return _largest(compact(value_of(table)), others)


def _largest(values: np.ndarray, axes: tuple[int, ...] | None) -> np.ndarray:
    return np.maximum(values.max(axes), -values.min(axes))  # `abs` would copy a whole weight
