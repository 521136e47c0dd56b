"""From a divided graph to a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from npu_codegen.errors import Unsupported
from torch_npu_backend._base import torch_private
from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._compile.dividing import Division
from torch_npu_backend._compile.parts import Part
from torch_npu_backend._compile.programs import Program
from torch_npu_backend._compile.weight_store import Store
from torch_npu_backend._frontend.expressions import expression_of, spec_of
from torch_npu_backend._frontend.lower import SCALAR_DTYPES, WRITE_INPUT
from torch_npu_backend._frontend.nodes import NAME, TORCH_DTYPES, attribute_of, origin_of, value_of
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import ON_DEVICE, Place
from torch_npu_backend._frontend.regions import region_symbols
from torch_npu_backend._frontend.state import indexed_state
from torch_npu_backend._frontend.symbols import PYTHON_TYPES
from torch_npu_backend._run.expressions import Call, Expr, Ref, encode, function_name, symbols_in
from torch_npu_backend._run.plan import (
    Copy,
    InputCheck,
    Launch,
    Plan,
    Size,
    Weight,
    input_name,
    step_kind,
)

aten = torch.ops.aten


@dataclass(frozen=True)
class Bundle:
    """What all the plans of a package share."""

    store: Store
    programs: list[Program] = field(default_factory=list)

    def number(self, program: Program | None) -> int | None:
        if program and program not in self.programs:
            self.programs.append(program)
        return self.programs.index(program) if program else None


def make_plan(
    division: Division,
    guarded_inputs: bool,
    bundle: Bundle | None = None,
    weights: Mapping[int, tuple[str, torch.Tensor]] | None = None,
) -> Plan:
    """A plan takes the graph's inputs, which have their traced layouts if `guarded_inputs`.

    With a `bundle` it can be stored. Its programs and its `weights`, given by position among the
    graph's inputs, then go into the bundle, and it takes the values of its symbols as inputs.
    """
    planner = _Planner(division, guarded_inputs, bundle, weights or {})
    for step in division.steps:
        if isinstance(step, Region):
            planner.launch(step)
        else:
            planner.value(step)
    results = planner.expression(division.placement.module.graph.output_node().args[0])
    return Plan(planner.inputs, planner.weights, planner.steps, results)


class _Planner:
    """Views, sizes and weights are made where they are first needed, so unused ones are dropped."""

    def __init__(
        self,
        division: Division,
        guarded_inputs: bool,
        bundle: Bundle | None,
        weights: Mapping[int, tuple[str, torch.Tensor]],
    ) -> None:
        self._parts, self._placement = division.parts, division.placement
        self._guarded_inputs, self._bundle = guarded_inputs, bundle
        inputs = list(enumerate(self._placement.module.graph.find_nodes(op="placeholder")))
        self._weights = {node: weights[at] for at, node in inputs if at in weights}
        self._known: dict[fx.Node, Expr] = {
            node: Ref(input_name(at)) for at, node in inputs if at not in weights
        }
        sources = {symbol.name: source for symbol, source in self._placement.sources.items()}
        self._unread = {} if bundle else sources
        self.inputs = [ref.name for ref in self._known.values()] + list(sources if bundle else ())
        self.weights: dict[str, Weight] = {}
        self.steps: list[Any] = []

    def expression(self, arguments: Any) -> Expr:
        return fx.node.map_aggregate(
            arguments, lambda x: self.value(x) if isinstance(x, fx.Node) else self._size(x)
        )

    def value(self, node: fx.Node) -> Expr:
        pending = [node]  # a chain of views may be longer than Python's stack
        while pending:
            last = pending[-1]
            if last in self._known:
                pending.pop()
            elif self._placement.places.get(last) is Place.size:
                size = value_of(last)
                call = Call(PYTHON_TYPES[type(size)], [self._size(size)])
                self._known[last] = self._add(last, Size(_name(last), call))
            elif missing := [x for x in last.all_input_nodes if x not in self._known]:
                pending += missing
            else:
                self._known[last] = self._define(last)
        return self._known[node]

    def launch(self, region: Region) -> None:
        part = self._parts[region]
        symbols = [self._size(symbol).name for symbol in region_symbols(region, part.placement)]
        inputs = list(map(self._tensor, region.inputs))
        program: int | None = list(self._parts).index(region)
        sizes, in_pytorch = [], None
        if self._bundle:
            assert part.built
            program, sizes = self._bundle.number(part.built.program), part.built.sizes
            in_pytorch = None if part.placement is self._placement else self._in_pytorch(region)
        outputs = {_name(node): spec_of(value_of(node)) for node in region.outputs}
        sources = (origin_of(node).source for node in region.nodes)
        source = next((source for source in sources if source != "unknown"), "unknown")
        checks = self._checks(part)
        hint = self._bad_index_hint(region)
        self.steps.append(
            Launch(program, sizes, symbols, inputs, checks, outputs, source, in_pytorch, hint)
        )
        self._known |= {node: Ref(_name(node)) for node in region.outputs}
        for write in (node for node in region.nodes if node.target is WRITE_INPUT):
            self._known[write] = self.value(write.all_input_nodes[0])

    def _size(self, size: Any) -> Expr:
        """`size` as an expression, after the steps that read its symbols from the inputs."""
        expr = expression_of(size)
        for name in sorted(symbols_in(expr) & self._unread.keys()):
            source = self._unread.pop(name)
            value = self._known[source.node]
            if source.method:
                value = Call(getattr(torch.Tensor, source.method), [value, source.axis])
            self.steps.append(Size(name, value))
        return expr

    def _define(self, node: fx.Node) -> Expr:
        if node in self._weights:
            return self._weight(node, *self._weights[node])
        if node.op == "get_attr":
            constant = attribute_of(node)
            is_stored = self._bundle and isinstance(constant, torch.Tensor)
            return self._weight(node, str(node.target), constant) if is_stored else constant
        assert callable(node.target)
        call = Call(node.target, self.expression(node.args), self.expression(node.kwargs))
        fallback = origin_of(node) if node in self._placement.reasons else None
        return self._add(node, step_kind(call)(_name(node), call, fallback))

    def _add(self, node: fx.Node, step: Any) -> Ref:
        if self._bundle:
            _require_storable(node, step.value, self._placement.reasons.get(node))
        self.steps.append(step)
        return Ref(step.name)

    def _weight(self, node: fx.Node, label: str, tensor: torch.Tensor) -> Expr:
        """A file holds memory, and a tensor may show the conjugate or the negative of that."""
        assert self._bundle
        value: Expr = Ref(_name(node))
        if tensor.is_conj():
            tensor, value = tensor.conj(), Call(aten._conj.default, [value])
        if tensor.is_neg():
            tensor, value = torch_private.neg_view(tensor), Call(aten._neg_view.default, [value])
        self.weights[_name(node)] = self._bundle.store.add(label, tensor, node.op == "get_attr")
        return value

    def _tensor(self, node: fx.Node) -> Expr:
        """Programs take numbers as tensors."""
        if not (dtype := SCALAR_DTYPES.get(type(value_of(node)))):
            return self.value(node)
        kind = {"dtype": TORCH_DTYPES[dtype], "device": torch.device("cpu")}
        call = Call(torch.scalar_tensor, [self.value(node)], kind)
        return self._add(node, Copy(f"{_name(node)}.tensor", call))

    def _checks(self, part: Part) -> list[InputCheck]:
        return [
            InputCheck(at, spec_of(value_of(node)), "{0.op} at {0.source}".format(origin_of(node)))
            for at, node in enumerate(part.region.inputs)
            if isinstance(value_of(node), torch.Tensor)
            and not (node.op == "placeholder" and self._guarded_inputs)
            and part.placement.places.get(node) not in ON_DEVICE
        ]

    def _bad_index_hint(self, region: Region) -> str:
        by_shape: dict[str, str] = {}
        for node in indexed_state(region.nodes):
            name = self._weights[node][0] if node in self._weights else node.meta.get(NAME)
            by_shape.setdefault(str(list(value_of(node).shape)), name or node.name)
        listed = " and ".join(f"{name} {shape}" for shape, name in by_shape.items())
        return listed and (
            f"The call writes rows of {listed}. If that is a KV cache, the tokens may not fit: "
            "shorten the prompt, reset the cache, or make it longer"
        )

    def _in_pytorch(self, region: Region) -> list[Any] | None:
        known, first = dict(self._known), len(self.steps)
        try:
            for node in region.nodes:
                self.value(node)
            return self.steps[first:]
        except UnsupportedError:  # it holds a custom kernel or control flow
            return None
        finally:
            del self.steps[first:]
            self._known = known


def _name(node: fx.Node) -> str:
    return f"%{node.name}"  # apart from the inputs and the symbols


def _require_storable(node: fx.Node, call: Call, why_on_cpu: str | None) -> None:
    try:
        encode(call)
    except Unsupported as unsupported:
        reason, origin = str(unsupported), origin_of(node)
        if not function_name(call.function):
            reason = f"it leaves the device ({why_on_cpu}), and " if why_on_cpu else ""
            reason += "a package can call only ATen's ops between its programs"
            if isinstance(call.function, torch_private.OpOverload):
                reason += ". Give it a kernel with npu.custom_kernel"
        raise UnsupportedError(
            f"{origin.op} at {origin.source} can't be exported: {reason}"
        ) from None
