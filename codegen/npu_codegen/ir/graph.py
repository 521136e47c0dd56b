"""The Graph: a pure tensor program, the same for every device. `schemas.py` lists its ops."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import sympy

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.sizes import Shape, Size, product

_serials = itertools.count()
# Each is called on every new Graph, and so after every pass. The tests add the verifier.
GRAPH_CHECKS: set[Callable[[Graph], None]] = set()


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Origin:
    """Where a node came from. This is users' text: it goes in messages, never in code or keys."""

    op: str
    source: str
    name: str = ""  # of the front end's node, unique in its graph
    module: str = ""


class Role(StrEnum):
    """What an input is to the model."""

    argument = "argument"  # it may be another tensor in each call
    weight = "weight"  # a parameter or buffer that calls only read, so a device may prepare it
    state = "state"  # a parameter or buffer that calls write to, such as a KV cache

    __repr__ = StrEnum.__str__


def _operator(op: str, reflected: bool = False) -> Callable[[Node, Any], Node]:
    def apply(node: Node, other: Any) -> Node:
        from npu_codegen.ir.ops import pointwise  # ops builds on this module

        return pointwise(op, other, node) if reflected else pointwise(op, node, other)

    return apply


@dataclass(eq=False, repr=False)
class Node:
    """An operation and its value. One with several values is read through `result` nodes."""

    op: str
    inputs: tuple[Node, ...]
    type: TensorType
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    name: str = ""  # of an input. As `origin`, it goes in messages, never in code or keys
    computed_in: DType | None = None  # see `compute_type`
    # A node is made after its inputs, so creation order is a valid order of execution.
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def compute_type(self) -> DType:
        """What the device computes and holds the value in. `dtype` is what the model asked for."""
        return self.computed_in or self.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def numel(self) -> Size:
        return product(self.type.shape)

    @property
    def role(self) -> Role | None:
        """None unless this is an input."""
        return self.attrs.get("role")

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}{': ' if self.name else ''}{self.type}>"

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")


@dataclass(frozen=True)
class Output:
    """A fresh tensor for the caller."""

    value: Node
    strides: Shape


@dataclass(frozen=True)
class Update:
    """An input that holds `value` when the call returns."""

    target: Node
    value: Node


@dataclass(repr=False)
class Graph:
    inputs: list[Node]
    outputs: list[Output]
    updates: list[Update] = field(default_factory=list)
    symbols: list[sympy.Symbol] = field(default_factory=list)
    # All that the results need, in order of execution, inputs included.
    nodes: list[Node] = field(init=False)

    def __post_init__(self) -> None:
        self.nodes = ancestors([*self.inputs, *self.results])
        for check in GRAPH_CHECKS:
            check(self)

    @property
    def results(self) -> list[Node]:
        return [output.value for output in self.outputs] + [update.value for update in self.updates]

    @property
    def updated(self) -> list[int]:
        """The position of each update's target among the inputs."""
        return [self.inputs.index(update.target) for update in self.updates]

    def __repr__(self) -> str:
        from npu_codegen.ir.printer import format_graph  # the printer builds on this module

        return "{\n" + textwrap.indent(format_graph(self), "    ") + "  }"


def reading(node: Node, x: Node) -> Node:
    """A copy of `node` whose first operand is `x`."""
    return Node(node.op, (x, *node.inputs[1:]), node.type, node.attrs, node.origin)


def ancestors(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """`roots` and all that they read, in order of execution, stopping at `known` nodes."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found and node not in known:
            found.add(node)
            pending.extend(node.inputs)
    return sorted(found, key=lambda node: node.serial)


def origins_of(graph: Graph) -> list[Origin]:
    """In order of first use, subgraphs included."""
    found = []
    for node in graph.nodes:
        found += [o for subgraph in node.attrs.get("graphs", ()) for o in origins_of(subgraph)]
        found += [node.origin] if node.origin else []
    return list(dict.fromkeys(found))


def users_of(graph: Graph) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    for node in graph.nodes:
        for source in dict.fromkeys(node.inputs):
            users[source].append(node)
    return users


def rewrite(graph: Graph, rule: Callable[[Node], Node]) -> Graph:
    """A new graph in which each node, after its inputs, is replaced by what `rule` returns."""
    return rebuild(graph, lambda _old, copy, _new: rule(copy))


def rebuild(
    graph: Graph,
    rule: Callable[[Node, Node, Mapping[Node, Node]], Node],
    more_inputs: Iterable[Node] = (),
) -> Graph:
    """As `rewrite`, but `rule` gets the old node, its copy, and the replacements so far.
    `rule` may use `more_inputs`."""
    new: dict[Node, Node] = {}
    settled: set[Node] = set()
    for node in graph.nodes:
        inputs = tuple(new[source] for source in node.inputs)
        copy = Node(node.op, inputs, node.type, node.attrs, node.origin)
        copy.name, copy.computed_in = node.name, node.computed_in
        new[node] = copy if node.op == "input" else rule(node, copy, new)
        for added in ancestors([new[node]], settled):
            added.origin = added.origin or node.origin
            settled.add(added)
    return Graph(
        [*(new[node] for node in graph.inputs), *more_inputs],
        [Output(new[output.value], output.strides) for output in graph.outputs],
        [Update(new[update.target], new[update.value]) for update in graph.updates],
        graph.symbols,
    )
