"""From the ops that only `host` has to kernels."""

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.ir.loops import load
from npu_codegen.ir.sizes import Size, product
from npu_codegen.passes.lower import Lowering, emit_tiled, with_adjacent_rows
from npu_codegen.passes.values import Values, temporary
from npu_codegen.targets.host.sequences import SEQUENCE_OPS


def _dense(values: Values, node: Node) -> None:
    stored = values.view(node.inputs[0], range(node.rank))
    values.define(node, load(stored.buffer, stored.address))


def _pack(values: Values, node: Node) -> None:
    target, operands = temporary(node.type), [values.view(node.inputs[0])]
    values.emit(Kernel("pack", [], operands, {0: target}, node.attrs), node, target)


def _sequence(values: Values, node: Node) -> None:
    target, operands = temporary(node.type), [values.view(node.inputs[0], range(node.rank))]
    values.emit(Kernel(node.op, [], operands, {0: target}, node.attrs), node, target)


def _window_product(values: Values, node: Node) -> None:
    rows, windows = node.inputs
    operands = [with_adjacent_rows(values, rows), values.view(windows)]
    emit_tiled(values, node, node.shape, operands, node.attrs, 2 * rows.shape[-1])


def _packed_product(values: Values, node: Node) -> None:
    _emit_rows(values, node, 2 * node.attrs["depth"])


def _direct_product(values: Values, node: Node) -> None:
    if node.attrs["points"]:  # Winograd's method needs adjacent channels
        return _packed_product(values, node)
    operands = [values.view(source) for source in node.inputs]
    emit_tiled(values, node, (1, *node.shape), operands, node.attrs, 2 * node.attrs["depth"])


def _sampled_product(values: Values, node: Node) -> None:
    a, b, picks = node.inputs
    operands = [
        _with_adjacent_floats(values, a),
        _with_adjacent_floats(values, b),
        values.view(picks),
    ]
    emit_tiled(values, node, node.shape, operands, node.attrs, 2 * a.shape[2])


def _channelwise(values: Values, node: Node) -> None:
    _emit_rows(values, node, product(node.attrs["window"].kernel) * len(node.inputs))


def _emit_rows(values: Values, node: Node, flops: Size) -> None:
    x, *rest = node.inputs
    operands = [_with_adjacent_floats(values, x), *map(values.view, rest)]
    emit_tiled(values, node, (1, *node.shape), operands, node.attrs, flops)


def _with_adjacent_floats(values: Values, x: Node) -> View:
    """Narrow types are read by words, so they must be dense."""
    in_place = x.dtype is DType.f32 and values.view(x).address.strides[-1] == 1
    return values.view(x, None if in_place else range(x.rank))


OWN_OPS: dict[str, Lowering] = {
    "dense": _dense,
    "pack": _pack,
    "window_product": _window_product,
    "packed_product": _packed_product,
    "direct_product": _direct_product,
    "sampled_product": _sampled_product,
    "channelwise": _channelwise,
    **dict.fromkeys(SEQUENCE_OPS, _sequence),
}
