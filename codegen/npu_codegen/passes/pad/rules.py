"""The padded form of each op. A rule takes the original node, and then its padded operands."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from npu_codegen.analysis.constants import has_symbols, is_constant, scalar_of, value_of
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.ops import pointwise, where
from npu_codegen.ir.quantization import QUANTIZATION
from npu_codegen.ir.sizes import Size, canonical, exceeds, is_static, product
from npu_codegen.passes.pad.merged import aligned, arranged, made_plain, reshape
from npu_codegen.passes.pad.padder import Axis, NotPaddable, Padder, Value, along, fit, plain_axes


def _like(padder: Padder, node: Node, operands: Sequence[Node], **attrs: Any) -> Node:
    type = TensorType(node.dtype, padder.shape(node.shape))
    return Node(node.op, tuple(operands), type, node.attrs | attrs)


def _require_fixed(node: Node, what: str, sizes: Sequence[Size]) -> None:
    if not is_static(sizes):
        raise NotPaddable(node, f"the size of its {what} changes", sizes)


# Ops that never mix padding into real elements.


def full(padder: Padder, node: Node) -> Value:
    value, shape = node.attrs["value"], padder.shape(node.shape)
    axes = tuple(Axis((size,), is_uniform=True) for size in node.shape)
    if not has_symbols(value):
        return Value(_like(padder, node, ()), axes)
    if not value.is_integer:
        raise NotPaddable(node, "it holds a fraction of a size", [value])
    return Value(ops.expand(padder.number(value, node.dtype), shape), axes)


def iota(padder: Padder, node: Node) -> Value:
    return Value(_like(padder, node, ()), plain_axes(node.shape))


def elementwise(padder: Padder, node: Node, *operands: Value) -> Value:
    values = aligned(padder, operands, range(node.rank))
    nodes = [value.node for value in values]
    if node.op == "div" and (axes := _averaged_axes(node)):
        # As a mean over the room, since a sum alone may overflow where the mean doesn't.
        summed = node.inputs[0].inputs[0]
        mean = nodes[0] / math.prod(padder.shape(summed.shape[axis] for axis in axes))
        stretch = padder.stretch(Value(mean, plain_axes(summed.shape)), axes)
        return Value(mean * stretch, values[0].axes)
    if node.op == "div" and _is_count(node.inputs[1]):  # it may reach zero in the padding
        nodes[1] = padder.filled(values[1], range(node.rank), 1)
        return Value(_like(padder, node, nodes), _varying(values[0].axes))
    return Value(_like(padder, node, nodes), values[0].axes)


def _is_count(node: Node) -> bool:
    """Whether it is computed from positions and sizes alone."""
    seen, pending = {node}, [node]
    while pending:
        if (last := pending.pop()).op == "input":
            return False
        pending += set(last.inputs) - seen
        seen.update(last.inputs)
    return any(part.op == "iota" for part in seen)


def _averaged_axes(division: Node) -> Sequence[int]:
    """Those of a mean that has a changing number of elements."""
    total, count = division.inputs
    if total.op != "reduce" or total.attrs["kind"] != "sum" or count.op != "full":
        return ()
    size = product(total.inputs[0].shape[axis] for axis in total.attrs["axes"])
    is_mean = not isinstance(size, int) and count.attrs["value"] == size
    return total.attrs["axes"] if is_mean and total.dtype in FLOATS else ()


def quantization(padder: Padder, node: Node, x: Value, *parameters: Value) -> Value:
    grid = node.inputs[1].shape
    # Along these axes each element has its own scale, as each row that an embedding reads does.
    own = [
        at for at, count in enumerate(grid) if count == node.shape[at] and not is_static([count])
    ]
    blocked = [node.shape[at] for at, count in enumerate(grid) if count != 1 and at not in own]
    _require_fixed(node, "scales", [*blocked, *node.shape[-1:] * node.attrs.get("packed", 0)])
    if own:
        x, *others = aligned(padder, [x, *parameters], own)
        parameters = tuple(others)
    axes = plain_axes(node.shape) if is_static(node.shape) else x.axes
    if node.attrs.get("packed"):
        axes = (*axes[:-1], Axis(node.shape[-1:]))
    return Value(_like(padder, node, [value.node for value in (x, *parameters)]), axes)


def permute(padder: Padder, node: Node, x: Value) -> Value:
    return Value(_like(padder, node, [x.node]), tuple(x.axes[at] for at in node.attrs["order"]))


def expand(padder: Padder, node: Node, x: Value) -> Value:
    pairs = zip(x.axes, node.shape, strict=True)
    axes = (axis if axis.size == size else Axis((size,), is_uniform=True) for axis, size in pairs)
    return Value(ops.expand(x.node, padder.shape(node.shape)), tuple(axes))


def slice_(padder: Padder, node: Node, x: Value) -> Value:
    at, start, step = (node.attrs[name] for name in ("axis", "start", "step"))
    x, size = made_plain(padder, x, [at]), node.shape[at]
    room = padder.room(size)
    if is_static((start, step)) and (step > 0 or isinstance(size, int)):
        reach = max(start + (room - 1) * step + 1, x.node.shape[at])
        made = ops.slice_axis(fit(x.node, at, reach), at, start, room, step)
    else:  # it counts from the true end
        index = padder.positions(size) * padder.number(step) + padder.number(start)
        made = ops.gather(x.node, [index], at)
    return x.with_axis(made, at, Axis((size,)))


def unfold(padder: Padder, node: Node, x: Value) -> Value:
    at, step, length = node.attrs["axis"], node.attrs["step"], node.shape[-1]
    _require_fixed(node, "windows", (step, length))
    x, count = made_plain(padder, x, [at]), padder.room(node.shape[at])
    made = ops.unfold(fit(x.node, at, (count - 1) * step + length), at, count, length, step)
    return Value(made, (*x.with_axis(made, at, Axis((node.shape[at],))).axes, Axis((length,))))


def concat(padder: Padder, node: Node, *parts: Value) -> Value:
    at = node.attrs["axis"]
    others = [axis for axis in range(node.rank) if axis != at]
    first, *rest = aligned(padder, [made_plain(padder, part, [at]) for part in parts], others)
    if is_static(part.axes[at].size for part in parts[:-1]):
        made = ops.concat([part.node for part in (first, *rest)], at)
    else:  # each part starts at the true end of the one before
        room, start = padder.room(node.shape[at]), first.axes[at].size
        made = fit(first.node, at, room)
        for part in rest:
            steps = ops.iota(room) - padder.number(start)
            size = part.axes[at].size
            if size == 1 or scalar_of(part.node) is not None:
                moved = ops.slice_axis(part.node, at, 0, 1)
            else:
                index = pointwise("minimum", steps, padder.number(size - 1))
                moved = ops.gather(part.node, [pointwise("maximum", index, 0)], at)
            made = where(along(steps < 0, at, node.rank), made, moved)
            start = canonical(start + size)
    made = fit(made, at, padder.room(node.shape[at]))
    return first.with_axis(made, at, Axis((node.shape[at],)))


# Indices.


def check_index(padder: Padder, node: Node, index: Value) -> Value:
    size, wrap, made = node.attrs["size"], node.attrs["wrap"], index.node
    room = padder.room(size)
    if not isinstance(size, int):
        true = padder.number(size)
        made = where(made < 0, made + true, made) if wrap else made
        made, wrap = where(made < true, made, room), False
    if not (is_constant(made) and ((value_of(made) >= 0) & (value_of(made) < room)).all()):
        made = padder.filled(Value(made, index.axes), range(node.rank), 0)
    return Value(ops.check_index(made, room, wrap), _varying(index.axes))


def _indexing(
    padder: Padder, node: Node, x: Value, indices: Sequence[Value]
) -> tuple[Value, list[Value]]:
    """An index that needed no check is in range only where it is real."""
    first = node.attrs["axis"]
    x = made_plain(padder, x, range(first, first + len(indices)))
    safe = []
    for at, index in enumerate(aligned(padder, indices, range(len(indices[0].axes))), first):
        if any(axis.is_padded for axis in index.axes) and not _is_checked(index.node):
            inside = pointwise("minimum", index.node, x.node.shape[at] - 1)
            index = Value(pointwise("maximum", inside, 0), index.axes)
        safe.append(index)
    return x, safe


def _is_checked(index: Node) -> bool:
    return index.op == "check_index" or (index.op in ops.VIEWS and _is_checked(index.inputs[0]))


def gather(padder: Padder, node: Node, x: Value, *indices: Value) -> Value:
    at, (x, safe) = node.attrs["axis"], _indexing(padder, node, x, indices)
    made = ops.gather(x.node, [index.node for index in safe], at)
    return Value(made, (*x.axes[:at], *safe[0].axes, *x.axes[at + len(safe) :]))


def scatter(padder: Padder, node: Node, x: Value, values: Value, *indices: Value) -> Value:
    """The padding repeats the last real write, or adds zeros."""
    at, add, rank = node.attrs["axis"], node.attrs["add"], len(indices[0].axes)
    x, safe = _indexing(padder, node, x, [made_plain(padder, index) for index in indices])
    x = Value(x.node, _varying(x.axes))
    for position, axis in enumerate((*x.axes[:at], *safe[0].axes, *x.axes[at + len(safe) :])):
        values = arranged(padder, values, position, axis)
    written = range(at, at + rank)
    rows = padder.filled(values, written, 0) if add else padder.filled_from_end(values, written)
    places = [padder.filled_from_end(index, range(rank)) for index in safe]
    return Value(ops.scatter(x.node, places, at, rows, add), x.axes)


def _varying(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(Axis(axis.parts) for axis in axes)


# Ops that combine the elements along an axis.


def reduce(padder: Padder, node: Node, x: Value) -> Value:
    kind, axes = node.attrs["kind"], node.attrs["axes"]
    if kind in ("sum", "prod"):
        hidden = padder.filled(x, axes, ops.identity_of(kind, node.dtype))
    else:  # not an infinity, which some devices lack
        hidden = padder.filled_from_start(x, axes)
    kept = (Axis((1,)) if at in axes else axis for at, axis in enumerate(x.axes))
    return Value(ops.reduce(hidden, kind, axes), tuple(kept))


def softmax(padder: Padder, node: Node, x: Value) -> Value:
    axes, kept = node.attrs["axes"], _varying(x.axes)
    if node.op == "softmax" or not any(x.axes[at].is_padded for at in axes):
        return Value(_like(padder, node, [padder.filled(x, axes, -math.inf)]), kept)
    rows = padder.filled_from_start(x, axes)
    shifted = rows - ops.reduce(rows, "maximum", axes)
    weights = padder.filled(Value(pointwise("exp", shifted), kept), axes, 0)
    return Value(shifted - pointwise("log", ops.reduce(weights, "sum", axes)), kept)


def norm(padder: Padder, node: Node, x: Value, *parameters: Value) -> Value:
    """It stays a norm, whose squares can't overflow. The rows are scaled up so that their mean
    square over the room is the true one."""
    axes, kept = node.attrs["axes"], _varying(x.axes)
    if not any(x.axes[at].is_padded for at in axes):
        return Value(_like(padder, node, [value.node for value in (x, *parameters)]), kept)
    rows, stretch = padder.filled(x, axes, 0), padder.stretch(x, axes)
    if node.op == "layer_norm":
        mean = ops.reduce(rows, "sum", axes) / product(rows.shape[at] for at in axes) * stretch
        rows = padder.filled(Value(rows - mean, kept), axes, 0)
    scale = pointwise("sqrt", stretch)
    made = composites.rms_norm(rows * scale, axes, node.attrs["eps"]) / scale
    for op, parameter in zip(("mul", "add"), parameters, strict=False):
        for position, at in enumerate(axes):
            parameter = arranged(padder, parameter, position, kept[at])
        made = pointwise(op, made, parameter.node)
    return Value(made, kept)


def top_k(padder: Padder, node: Node, x: Value) -> Value:
    _require_fixed(node, "rows", [node.inputs[0].shape[-1], node.shape[-1]])
    return x.with_axis(_like(padder, node, [x.node]), node.rank - 1, Axis(node.shape[-1:]))


def matmul(padder: Padder, node: Node, a: Value, b: Value) -> Value:
    """Both are zeroed, since zero times NaN is NaN."""
    last = node.rank - 1
    a, b = aligned(padder, (a, b), range(last - 1))
    b = arranged(padder, b, last - 1, Axis(a.axes[last].parts))
    operands = padder.filled(a, [last], 0), padder.filled(b, [last - 1], 0)
    return Value(_like(padder, node, operands), (*a.axes[:last], b.axes[last]))


def attention(padder: Padder, node: Node, *operands: Value) -> Value:
    queries, keys, values = (source.shape for source in node.inputs[:3])
    _require_fixed(node, "heads", [queries[3], values[3], *keys[1:2] * (queries[1] != keys[1])])
    query, key, value, *masks = (made_plain(padder, operand) for operand in operands)
    mask = ops.unexpanded(masks[0].node) if masks else None
    shown = padder.is_real(key, [2])
    if shown and not (node.attrs["causal"] and queries[2] == keys[2]):
        visible = along(shown, 3, 4)
        mask = where(visible, mask or ops.full((), 0, query.node.dtype), -math.inf)
    zeroed = padder.filled(key, [2], 0), padder.filled(value, [2], 0)
    output, _ = composites.attention(query.node, *zeroed, mask, **node.attrs)
    return Value(output.inputs[0], ())


def result(padder: Padder, node: Node, source: Value) -> Value:
    return Value(_like(padder, node, [source.node]), plain_axes(node.shape))


def window(padder: Padder, node: Node, x: Value, *weights: Value) -> Value:
    """A window that hangs over the true edge must find there what it would find at the edge."""
    settings, spatial = node.attrs["window"], range(2, node.rank)
    _require_fixed(node, "window", [size for sizes in vars(settings).values() for size in sizes])
    if weights:
        _require_fixed(node, "filters", node.inputs[1].shape)
    x = made_plain(padder, x, spatial)
    overhung = [at for at in spatial if x.axes[at].is_padded and _may_overhang(node, at)]
    if node.attrs.get("kind") != "maximum":
        hidden = padder.filled(x, overhung, 0)
    elif any(settings.dilation[at - 2] != 1 for at in overhung):
        raise NotPaddable(node, "its window has gaps", node.shape[2:])
    else:  # such a window also holds the last real element
        hidden = padder.filled_from_end(x, overhung)
    channels = Axis(node.shape[1:2]) if weights else x.axes[1]
    made = _like(padder, node, [hidden, *(weight.node for weight in weights)])
    return Value(made, (x.axes[0], channels, *plain_axes(node.shape[2:])))


def _may_overhang(node: Node, at: int) -> bool:
    kernel, stride, padding, dilation = (
        sizes[at - 2] for sizes in vars(node.attrs["window"]).values()
    )
    reach = canonical((node.shape[at] - 1) * stride + (kernel - 1) * dilation + 1 - padding)
    size = node.inputs[0].shape[at]
    return reach != size and not exceeds(size, reach)


RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(ops.POINTWISE, elementwise),
    **dict.fromkeys(QUANTIZATION, quantization),
    **dict.fromkeys(("softmax", "log_softmax"), softmax),
    **dict.fromkeys(("layer_norm", "rms_norm"), norm),
    **dict.fromkeys(("convolution", "pool"), window),
    **{rule.__name__: rule for rule in (full, iota, reshape, permute, expand, unfold, concat)},
    **{rule.__name__: rule for rule in (check_index, gather, scatter)},
    **{rule.__name__: rule for rule in (reduce, top_k, matmul, attention, result)},
    "slice": slice_,
}
