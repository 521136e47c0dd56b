"""Decides where each ATen node runs, by trying to lower it alone."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from npu_codegen.errors import Unsupported
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import VIEWS, graph_input
from torch_npu_backend._base import torch_private
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.report import PLACES
from torch_npu_backend._base.values import SYMBOLIC, copy_of_constant
from torch_npu_backend._devices.contract import Device
from torch_npu_backend._frontend import nodes
from torch_npu_backend._frontend.lower import SCALAR_DTYPES, WRITE_INPUT, Lowering
from torch_npu_backend._frontend.nodes import NO_OP, is_item, is_view, tensors_of, value_of
from torch_npu_backend._frontend.ops.table import STANDALONE, rewrite_of
from torch_npu_backend._frontend.quantized.schemes import require_schemes, weight_expansions
from torch_npu_backend._frontend.symbols import Sizes, Source, examples_of, find_sources, symbols_of

SIZE_ASSERTIONS = ("aten._assert_scalar", "aten.sym_constrain_range")
MOST_COORDINATES = 3  # of a position
LISTED = "it is listed in cpu_ops"
MODULE_LISTED = "its module is listed in cpu_modules"
KEEPS_STATE = "it updates state, whose digits float16 would lose"


class Place(StrEnum):
    aicore = "aicore"
    aicpu = "aicpu"
    custom = "custom"
    cpu = "cpu"
    # The rest compute nothing, and are not counted.
    free = "free"  # a view, constant or quantized weight: made in every place that needs it
    size = "size"  # a function of the inputs' sizes
    python = "python"  # other bookkeeping, which runs between regions


ON_DEVICE = (Place.aicore, Place.aicpu, Place.custom)


@dataclass
class Placement:
    module: fx.GraphModule
    sources: dict[sympy.Symbol, Source]
    places: dict[fx.Node, Place] = field(default_factory=dict)
    reasons: dict[fx.Node, str] = field(default_factory=dict)
    subgraphs: dict[fx.Node, list["Placement"]] = field(default_factory=dict)  # of control flow
    heavy: set[fx.Node] = field(default_factory=set)  # the ops that an NPU is there for
    arithmetic: set[fx.Node] = field(default_factory=set)  # those that compute new floats
    rewritten: set[fx.Node] = field(default_factory=set)  # those that take their form for an NPU
    standalone: set[fx.Node] = field(default_factory=set)  # and those that take one without ATen

    def lower_alone(
        self, node: fx.Node, sizes: Sizes, refusal: Callable[[Node], str | None]
    ) -> tuple[Lowering, list[Node]]:
        lowering = Lowering(sizes, self.is_size, refusal, self.rewritten, self.standalone)
        for source in node.all_input_nodes:
            if not self.is_size(source):
                lowering.add_input(source)
        return lowering, lowering.add(node)

    def counts(self) -> Counter[str]:
        """Ops by place."""
        return Counter(str(place) for _, place in self._ops())

    def by_module(self) -> Counter[tuple[str, str, str]]:
        """The ops that compute, by module, op and place."""
        computing = ((nodes.origin_of(node), at) for node, at in self._ops() if at in PLACES)
        return Counter((origin.module, origin.op, str(place)) for origin, place in computing)

    def _ops(self) -> Iterator[tuple[fx.Node, Place]]:
        """Control flow on the device counts as the ops inside it."""
        for node, place in self.places.items():
            if place in ON_DEVICE and node in self.subgraphs:
                yield from (pair for inner in self.subgraphs[node] for pair in inner._ops())
            elif not is_item(node):
                yield node, place

    def late(self) -> set[fx.Node]:
        """The heavy ops, and all that they lead to."""
        late = set(self.heavy)
        for node, place in self.places.items():
            if place is not Place.size and not late.isdisjoint(node.all_input_nodes):
                late.add(node)
        return late

    def is_size(self, node: fx.Node) -> bool:
        """Whether `node` is an integer that lowering knows as an expression."""
        value = value_of(node)
        known = isinstance(value, torch.SymInt) and symbols_of(node) <= self.sources.keys()
        return known or isinstance(value, int)

    def move_to_cpu(self, node: fx.Node, reason: str) -> None:
        self.places[node] = Place.python if is_item(node) or is_view(node) else Place.cpu
        if self.places[node] is Place.cpu:
            self.reasons[node] = reason


def place(
    module: fx.GraphModule,
    device: Device,
    options: Options,
    refusal: str | None,
    sources: dict[sympy.Symbol, Source] | None = None,
    refused: Mapping[fx.Node, str] | None = None,
    avoids_aten: bool = False,
) -> Placement:
    """`refusal` is a reason that keeps the whole graph off the device, and `refused` has reasons
    for single ops. A subgraph takes its parent's `sources`."""
    if refusal is None:
        require_schemes(module, device)
    placement = Placement(module, find_sources(module.graph) if sources is None else sources)
    places = placement.places
    examples = examples_of(placement.sources)
    sizes = Sizes(examples)
    reads_storage = any("as_strided" in nodes.op_name(node) for node in module.graph.nodes)

    def place_op(node: fx.Node) -> Place:
        if refused and node in refused:
            raise Unsupported(refused[node])
        reason = _why_not(node, placement, reads_storage)
        if not is_view(node):
            reason = refusal or reason
            if any(map(options.keeps_on_cpu, (nodes.op_name(node), nodes.called_as(node)))):
                reason = LISTED
            elif node.meta.get(nodes.IS_LISTED):
                reason = MODULE_LISTED
        if reason:
            raise Unsupported(reason)
        if nodes.is_control(node):
            modules = nodes.subgraphs_of(node)
            inner = [place(sub, device, options, None, placement.sources) for sub in modules]
            placement.subgraphs[node] = inner
            _require_whole(inner)
        lowering, made = _lowered(node, placement, sizes, device)
        if avoids_aten and any(new.op == "library" for new in made):
            lowering, made = _without_aten(node, placement, sizes, device) or (lowering, made)
        _require_tensors(lowering, node, device)
        if any(_is_heavy(new, node, options.fallback) for new in made):
            placement.heavy.add(node)
        if is_view(node):
            return Place.free
        if any(map(_is_arithmetic, made)):
            placement.arithmetic.add(node)
        if device.target.computes_in_float16 and nodes.IS_STATE in node.meta:
            if node in placement.arithmetic:
                raise Unsupported(KEEPS_STATE)
            return Place.python  # it is the copy of the device's new values into the state
        kinds = {new.op for new in made}
        if "custom" in kinds and not nodes.is_control(node):
            return Place.custom
        return Place.aicpu if "library" in kinds else Place.aicore

    for node in module.graph.nodes:
        value = value_of(node)
        if node.op == "get_attr":
            constant = nodes.attribute_of(node)
            plain = type(constant) is torch.Tensor and not nodes.why_not_plain(constant)
            places[node] = Place.free if plain or nodes.is_subgraph(node) else Place.python
        elif node.op != "call_function" or node.target is NO_OP:
            continue
        elif isinstance(value, SYMBOLIC) and symbols_of(node) <= examples.keys():
            places[node] = Place.size
        elif is_item(node):
            source = places.get(node.all_input_nodes[0], Place.python)
            places[node] = Place.python if source is Place.cpu else source
        elif _is_bookkeeping(node):
            places[node] = Place.python
        else:
            try:
                places[node] = place_op(node)
            except Unsupported as unsupported:
                placement.move_to_cpu(node, str(unsupported))
    # They go wherever their layer does, or a whole weight would cross between regions as floats.
    for node in weight_expansions(module.graph):
        places[node] = Place.free if places[node] in ON_DEVICE else places[node]
    return placement


def _lowered(
    node: fx.Node, placement: Placement, sizes: Sizes, device: Device
) -> tuple[Lowering, list[Node]]:
    try:
        return placement.lower_alone(node, sizes, device.refusal)
    except Unsupported:
        if _is_empty(node) or not (device.target.ops and rewrite_of(node)):
            raise
    placement.rewritten.add(node)
    return _lowered_for_all_sizes(node, placement, sizes, device)


def _without_aten(
    node: fx.Node, placement: Placement, sizes: Sizes, device: Device
) -> tuple[Lowering, list[Node]] | None:
    if not rewrite_of(node, STANDALONE) or _is_empty(node) or nodes.touches_complex(node):
        return None
    placement.standalone.add(node)
    try:
        return _lowered_for_all_sizes(node, placement, sizes, device)
    except Unsupported:
        placement.standalone.remove(node)
        return None


def _is_empty(node: fx.Node) -> bool:
    firsts = (tensor for part in (node, *node.all_input_nodes) for tensor in tensors_of(part)[:1])
    return any(statically_known_true(tensor.numel() == 0) for tensor in firsts)


def _lowered_for_all_sizes(
    node: fx.Node, placement: Placement, sizes: Sizes, device: Device
) -> tuple[Lowering, list[Node]]:
    """One op on the CPU is better than a program for each size."""
    if any(map(symbols_of, (node, *node.all_input_nodes))):
        placement.lower_alone(node, Sizes({}), lambda _: None)
    return placement.lower_alone(node, sizes, device.refusal)


def _require_tensors(lowering: Lowering, node: fx.Node, device: Device) -> None:
    """Any operand or result of an op may come to be a region's input."""
    value = lowering.values[node]
    for tensor in (*lowering.inputs.values(), *(value if isinstance(value, list) else [value])):
        if tensor and (reason := device.refusal(graph_input(tensor.type, ()))):
            raise Unsupported(reason)


def _is_heavy(made: Node, node: fx.Node, may_fall_back: bool) -> bool:
    most_terms = MOST_COORDINATES if may_fall_back else 1
    if made.op == "matmul" and made.inputs[0].shape[-1] <= most_terms:
        # Models spell rotary tables and Fourier features as such short products.
        return not _gives_angles(node)
    return made.op in ("matmul", "convolution", "attention")


def _gives_angles(node: fx.Node, depth: int = 8) -> bool:
    """Whether a sine or a cosine follows within a few ops."""
    if node.target in (torch.ops.aten.sin.default, torch.ops.aten.cos.default):
        return True
    return depth > 0 and any(_gives_angles(user, depth - 1) for user in node.users)


def _is_arithmetic(node: Node) -> bool:
    moves = VIEWS | {"constant", "full", "cast", "where", "concat", "gather", "scatter"}
    return node.dtype in FLOATS and node.op not in moves


def _require_whole(subgraphs: list[Placement]) -> None:
    for inner in subgraphs:
        for node, place in inner.places.items():
            if place in (Place.cpu, Place.python) or (
                place is Place.size and not inner.is_size(node)
            ):
                reason = inner.reasons.get(node, "it runs in Python")
                raise Unsupported(f"it holds {nodes.op_name(node)}, and {reason}")


def _is_bookkeeping(node: fx.Node) -> bool:
    name = nodes.op_name(node)
    arithmetic = isinstance(value_of(node), (*SYMBOLIC, int, float)) and not any(
        tensors_of(source) for source in node.all_input_nodes
    )
    if node.target is copy_of_constant:
        return True
    return arithmetic or name.startswith((*SIZE_ASSERTIONS, "aten.sym_"))


def _why_not(node: fx.Node, placement: Placement, reads_storage: bool) -> str | None:
    """What keeps `node` off every device, whatever its op."""
    if not isinstance(node.target, torch_private.OpOverload) and not nodes.is_control(node):
        return "it is not an ATen op"
    if not tensors_of(node):
        return "its result is not a tensor"
    for part in (*node.all_input_nodes, node):
        tensors = tensors_of(part)
        if not (
            tensors or nodes.is_subgraph(part) or isinstance(value_of(part), (*SCALAR_DTYPES, int))
        ):
            return "an argument is neither a tensor nor a number"
        for tensor in tensors:
            if reason := nodes.why_not_plain(tensor):
                return reason
        if tensors and not symbols_of(part) <= placement.sources.keys():
            return "a size depends on the data, or is marked as unbacked"
    if node.target is WRITE_INPUT:
        target = node.all_input_nodes[0]
        if target.op != "placeholder" or _has_view_in_python(target, placement):
            return "it writes to memory that other tensors may share"
    elif reads_storage and not is_view(node) and not _fills_storage(node):
        return "as_strided may read storage around its result"
    return None


def _has_view_in_python(node: fx.Node, placement: Placement) -> bool:
    return any(placement.places.get(view) is Place.python for view in nodes.with_views(node)[1:])


def _fills_storage(node: fx.Node) -> bool:
    """The scatters of views keep their argument's whole storage, and its offset in that."""
    return "_scatter" not in nodes.op_name(node) or all(
        statically_known_true(t.untyped_storage().nbytes() == t.numel() * t.element_size())
        for t in tensors_of(node)
    )
