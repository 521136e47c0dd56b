"""Which schemes a graph's layers use, so that a device can't run one that it lacks as floats."""

import torch
from torch import fx

from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.quantized_ops import DEQUANTIZE, QUANTIZE
from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._devices.contract import Device
from torch_npu_backend._frontend.nodes import is_view_or_part, origin_of, value_of

aten = torch.ops.aten
# The position of each op's input, which its weight follows.
LAYERS = {
    aten.mm.default: 0,
    aten.bmm.default: 0,
    aten.addmm.default: 1,
    aten.convolution.default: 0,
}
WEIGHTS = {op: at + 1 for op, at in LAYERS.items()} | {aten.embedding.default: 0}
COPIES = (aten.clone.default, aten._to_copy.default)


def require_schemes(module: fx.GraphModule, device: Device) -> None:
    offered = device.target.schemes
    if offered is None or not module.graph.find_nodes(op="call_function", target=DEQUANTIZE):
        return
    for node in module.graph.nodes:
        if (scheme := scheme_of(node)) and scheme not in offered:
            origin, name = origin_of(node), device.info().name
            remedy = f"Quantize with {' or '.join(map(repr, offered))}" if offered else "Use floats"
            raise UnsupportedError(
                f"{name} has no quantization scheme {scheme!r}, which {origin.module or origin.op} "
                f'at {origin.source} uses. {remedy}, or set device="{DEFAULT}"'
            )


def scheme_of(node: fx.Node) -> str | None:
    """Such as "w4" or "w8a8", if `node` is a layer with a quantized weight."""
    if node.target not in LAYERS:
        return None
    x, weight = map(_dequantization_of, node.args[LAYERS[node.target] :][:2])
    if weight is None or _is_activation(weight):
        return None
    if x is None:
        return f"w{_bits(weight)}"
    kind = "dynamic " if _is_computed(x.all_input_nodes[1]) else ""
    grouped = sum(size != 1 for size in value_of(weight.all_input_nodes[1]).shape) > 1
    return f"{kind}{'grouped ' * grouped}w{_bits(weight)}a{_bits(x)}"


def stays_integer(node: fx.Node) -> bool:
    """Whether `node` is an activation's integers, or a weight that its layer never expands."""
    if node.target is QUANTIZE:
        return True
    source = _viewed(node)
    return source.target is DEQUANTIZE and not _is_activation(source)


def weight_expansions(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that lead from the integers of a layer or an embedding to its float weight."""
    if not graph.find_nodes(op="call_function", target=DEQUANTIZE):
        return []
    found = []
    for op, position in WEIGHTS.items():
        for layer in graph.find_nodes(op="call_function", target=op):
            chain = _views_back_from(layer.args[position])
            if chain[-1].target is DEQUANTIZE and not _is_activation(chain[-1]):
                found += chain
    return found


def _dequantization_of(node: object) -> fx.Node | None:
    source = _viewed(node)
    return source if source.target is DEQUANTIZE else None


def _viewed(node: object) -> fx.Node:
    return _views_back_from(node)[-1]


def _views_back_from(node: object) -> list[fx.Node]:
    assert isinstance(node, fx.Node)
    chain = [node]
    while is_view_or_part(node) or node.target in COPIES:
        chain.append(node := node.all_input_nodes[0])
    return chain


def _is_activation(dequantized: fx.Node) -> bool:
    return _viewed(dequantized.all_input_nodes[0]).target is QUANTIZE


def _is_computed(node: fx.Node) -> bool:
    return _viewed(node).op == "call_function" and bool(_viewed(node).all_input_nodes)


def _bits(dequantized: fx.Node) -> int:
    low, high = dequantized.args[3:5]
    assert isinstance(low, int) and isinstance(high, int)
    return next(bits for bits in (4, 8, 16, 32) if high - low < 2**bits)
