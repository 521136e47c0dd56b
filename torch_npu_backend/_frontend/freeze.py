"""An ATen graph for one call's sizes and weights, with all that depends on them alone computed."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from npu_codegen.ir.graph import Role
from torch_npu_backend._base import torch_private
from torch_npu_backend._base.quantized_ops import QUANTIZE
from torch_npu_backend._base.torch_private import OpOverload
from torch_npu_backend._base.values import SYMBOLIC, copy_of_constant
from torch_npu_backend._frontend import nodes
from torch_npu_backend._frontend.nodes import is_item, value_of
from torch_npu_backend._frontend.symbols import PYTHON_TYPES, Sizes, Symbols, evaluate, symbols_of

aten, CPU = torch.ops.aten, torch.device("cpu")
CONVERT = torch.ops.prims.convert_element_type.default  # Dynamo makes tensors of floats with it
SCALING = ("aten.mul.Tensor", "aten.div.Tensor", "aten.add.Tensor", "aten.sub.Tensor")
NARROW = (torch.float32, torch.float16, torch.bfloat16)


def freezable(module: fx.GraphModule, weights: Container[int]) -> list[int]:
    """The positions of the weights that the graph neither writes to nor returns."""
    exposed = _aliased(module.graph)
    return [
        position
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if position in weights
        and node.users
        and node not in exposed
        and isinstance(value_of(node), torch.Tensor)
        and not nodes.why_not_plain(value_of(node))
    ]


def mark_weights(
    module: fx.GraphModule, weights: Container[int], state: Container[int] = ()
) -> None:
    """Give the inputs their roles. `weights` are the positions of parameters and buffers, and
    `state` those of the buffers that any of the model's graphs is known to write to."""
    written, steady = _with_bases(nodes.written_in(module.graph)), set(freezable(module, weights))
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if position in state or (position in weights and node in written):
            node.meta[nodes.ROLE] = Role.state
        elif position in steady and not symbols_of(node):
            node.meta[nodes.ROLE] = Role.weight


def freeze(
    module: fx.GraphModule, symbols: Symbols, weights: Mapping[int, torch.Tensor]
) -> fx.GraphModule:
    """The result takes the same arguments, and ignores those that are `weights` or sizes."""
    graph, sizes, fake_mode = fx.Graph(), Sizes(symbols), torch_private.fake_tensor.FakeTensorMode()
    attributes: dict[str, Any] = {}
    known: dict[fx.Node, Any] = {}
    new: dict[fx.Node, fx.Node] = {}
    exposed = _aliased(module.graph)

    def is_fixed(node: fx.Node) -> bool:
        return symbols_of(node) <= symbols.keys()

    def fixed(value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            return PYTHON_TYPES[type(value)](evaluate(value.node.expr, symbols))
        if not isinstance(value, torch.Tensor) or not value._has_symbolic_sizes_strides:
            return value
        if nodes.why_not_plain(value):
            return value
        shape, strides = sizes.type(value).shape, sizes.strides(value)
        meta = torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        return torch_private.fake_tensor.FakeTensor(fake_mode, meta, value.device)

    def add(node: fx.Node, made: fx.Node) -> fx.Node:
        made.meta = dict(node.meta)
        if "val" in node.meta and is_fixed(node):
            made.meta["val"] = fx.node.map_aggregate(value_of(node), fixed)
        return made

    def argument(node: fx.Node) -> Any:
        if node in known and not nodes.tensors_of(node):
            return known[node]
        if node not in new and nodes.is_view_or_part(node):
            # Views stay views, so that a transposed weight is not copied.
            new[node] = add(node, graph.node_copy(node, argument))
        elif node not in new:
            attributes[f"frozen_{node.name}"] = known[node]
            new[node] = add(node, graph.get_attr(f"frozen_{node.name}"))
            if node in exposed:
                new[node] = add(node, graph.call_function(copy_of_constant, (new[node],)))
        return new[node]

    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        placeholder = add(node, graph.node_copy(node))
        if position in weights:
            known[node] = weights[position]
        elif isinstance(value_of(node), SYMBOLIC) and is_fixed(node):
            known[node] = fixed(value_of(node))
        else:
            new[node] = placeholder
    for node in module.graph.nodes:
        if node.op == "placeholder" or node.target is nodes.NO_OP:
            continue
        if node.op == "get_attr":
            constant = nodes.attribute_of(node)
            if type(constant) is torch.Tensor and nodes.tensors_of(node):
                known[node] = constant
                continue
            attributes[str(node.target)] = constant
        elif isinstance(value_of(node), SYMBOLIC) and is_fixed(node):
            known[node] = fixed(value_of(node))
            continue
        elif is_fixed(node) and is_computable(node, known):
            known[node] = _computed(node, known, sizes)
            continue
        new[node] = add(node, graph.node_copy(node, argument))
    frozen = fx.GraphModule(attributes, graph)
    _set_tables_apart(frozen, fake_mode)
    return frozen


def _set_tables_apart(module: fx.GraphModule, fake_mode: Any) -> None:
    """Lets what depends on changing sizes alone be computed before any device is entered."""
    graph = module.graph

    def made_before(user: fx.Node, made: fx.Node, dtype: torch.dtype) -> fx.Node:
        user.prepend(made)
        meta = torch.empty((), dtype=dtype, device="meta")
        fake = torch_private.fake_tensor.FakeTensor(fake_mode, meta, torch.device("cpu"))
        made.meta = user.meta | {"val": fake}
        return made

    for node in list(graph.nodes):
        if not (isinstance(node.target, OpOverload) and node.all_input_nodes):
            continue
        name, last = nodes.op_name(node), node.all_input_nodes[-1]
        if name.startswith("aten.new_") and _lends_its_type(first := node.all_input_nodes[0], node):
            dtype = value_of(first).dtype
            like = graph.call_function(aten.zeros.default, ([],), {"dtype": dtype, "device": CPU})
            node.update_arg(0, made_before(node, like, dtype))
        elif name in SCALING and node.args[1] is last and _scales_narrow_floats(last, node):
            # An NPU takes no float64.
            kind: dict[str, Any] = {"dtype": torch.float32, "device": CPU}
            number = graph.call_function(aten.scalar_tensor.default, (last,), kind)
            node.update_arg(1, made_before(node, number, torch.float32))


def _scales_narrow_floats(number: fx.Node, node: fx.Node) -> bool:
    """Then a float32 tensor of no axes gives the same result as the Python float."""
    result = value_of(node)
    return isinstance(value_of(number), torch.SymFloat) and result.dtype in NARROW and result.dim()


def is_computable(node: fx.Node, known: Container[fx.Node]) -> bool:
    if is_item(node):
        return node.all_input_nodes[0] in known
    # An op from elsewhere may have effects, or state, that its schema doesn't show.
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    is_known = is_aten or node.target in (QUANTIZE, CONVERT)  # never dequantize: integers stay
    if not is_known or not nodes.tensors_of(node) or nodes.is_random(node) or nodes.mutates(node):
        return False
    return all(source in known or _lends_its_type(source, node) for source in node.all_input_nodes)


def _lends_its_type(source: fx.Node, node: fx.Node) -> bool:
    """Whether `node` is like zeros_like(source) or source.new_ones(), which read no values."""
    name = nodes.op_name(node).split(".")[1]
    return (
        (name.endswith("_like") or name.startswith("new_"))
        and source is node.args[0]
        and not free_unbacked_symbols(value_of(source))
        and not nodes.why_not_plain(value_of(source))
    )


def _computed(node: fx.Node, known: Mapping[fx.Node, Any], sizes: Sizes) -> Any:
    def argument(source: fx.Node) -> Any:
        if source in known:
            return known[source]
        like, result = value_of(source), value_of(node)  # only the result's sizes are all known
        shape, strides = sizes.type(result).shape, sizes.strides(result)
        return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)

    assert callable(node.target)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
    value = node.target(*args, **kwargs)
    # Whatever happened to be in fresh memory would change the cache key.
    return value.zero_() if "empty" in nodes.op_name(node) else value


def _aliased(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory the caller receives, or the graph writes to."""
    return _with_bases([*graph.output_node().all_input_nodes, *nodes.written_in(graph)])


def _with_bases(pending: list[fx.Node]) -> set[fx.Node]:
    """These nodes, and all that they are views of."""
    found = set()
    while pending:
        found.add(node := pending.pop())
        if nodes.is_view_or_part(node):
            pending.append(node.all_input_nodes[0])
    return found
