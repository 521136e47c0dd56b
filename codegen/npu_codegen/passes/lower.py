"""From a Graph to kernels. Pointwise ops, views and gathers are inlined into their readers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from npu_codegen.ir import ops
from npu_codegen.ir.composites import ROW_OPS, SEVERAL
from npu_codegen.ir.control import CONTROL
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, TensorType, ancestors, users_of
from npu_codegen.ir.kernels import Kernel, KernelList, View
from npu_codegen.ir.loops import (
    Affine,
    Buffer,
    Expr,
    Nest,
    NotAffine,
    apply,
    const,
    convert,
    is_plain_load,
    load,
    readdress,
    walk,
)
from npu_codegen.ir.sizes import (
    Shape,
    Size,
    canonical,
    dense_strides,
    may_be_negative,
    nominal,
    product,
)
from npu_codegen.passes.control import lower_control
from npu_codegen.passes.indices import indexed
from npu_codegen.passes.inlining import shared_nodes
from npu_codegen.passes.row_ops import reduction, row_expression
from npu_codegen.passes.values import Values, memory_order, temporary

# Larger expressions are cut, which keeps lowering linear and the C++ compiler quick.
MAX_INLINED = 96
# Arithmetic on counters alone, up to this size, is cheaper to repeat than to load.
MAX_REPEATED = 5
MIN_TRANSPOSED_SIDE = 192

# What positions are computed with. These can run in any order.
LIGHT = ops.POINTWISE | ops.VIEWS | {"input", "constant", "full", "iota", "check_index"}

# Emits the kernels that leave a node's value in memory.
Lowering = Callable[[Values, Node], None]


def lower(graph: Graph, own_ops: Mapping[str, Lowering] | None = None) -> KernelList:
    """`own_ops` lowers the ops that only one target has."""
    values = Values()
    inputs = [Buffer(node.dtype) for node in graph.inputs]
    for node, buffer in zip(graph.inputs, inputs, strict=True):
        values.define(node, load(buffer, Affine.of(node.shape, node.attrs["strides"])))
    targets = {update.target: values.view(update.target) for update in graph.updates}
    outputs = [Buffer(output.value.dtype) for output in graph.outputs]
    for output, buffer in zip(graph.outputs, outputs, strict=True):
        shape = output.value.shape
        view = View(buffer, shape, Affine.of(shape, output.strides))
        values.outputs.setdefault(output.value, []).append(view)
    _lower_nodes({**STORED, **(own_ops or {})}, values, graph)

    values.overwrite(
        [
            (update.value, targets[update.target])
            for update in graph.updates
            if not values.is_in(update.value, targets[update.target])
        ]
    )
    return KernelList(values.kernels, inputs, outputs, values.constants, graph.symbols)


def scattered_in_place(graph: Graph) -> set[Node]:
    """Scatters that update an input whose old value nothing else reads, such as a KV cache."""
    users = users_of(graph) if graph.updates else {}
    return {
        update.value
        for update in graph.updates
        if update.value.op == "scatter"
        and users[update.target] == [update.value]
        and update.target not in (*update.value.inputs[1:], *graph.results)
    }


def _checks_first(graph: Graph, in_place: set[Node]) -> list[Node]:
    """The nodes, with the positions of all writes in place ahead of the first. So a prompt that is
    too long for one layer's cache changes no other layer's."""
    first: dict[Node, None] = {}
    for scatter in sorted(in_place, key=lambda node: node.serial):
        needed = ancestors(scatter.inputs[2:])
        if all(n.op in LIGHT for n in needed):
            first |= dict.fromkeys(needed)
    return [*first, *(node for node in graph.nodes if node not in first)]


def _lower_nodes(stored: Mapping[str, Lowering], values: Values, graph: Graph) -> None:
    shared, users = shared_nodes(graph), users_of(graph)
    in_place = scattered_in_place(graph)
    for node in _checks_first(graph, in_place):
        if node.op == "constant":
            buffer = values.constants.setdefault(node.attrs["blob"], Buffer(node.dtype))
            values.define(node, load(buffer, Affine.of(node.shape, dense_strides(node.shape))))
        elif node.op == "scatter":
            _scatter(values, node, node in in_place)
        elif node.op in CONTROL:
            lower_control(values, node, users[node], functools.partial(_lower_nodes, stored))
        elif node.type is SEVERAL:
            _whole_op(values, node, users[node])
        elif node.op in stored:
            stored[node.op](values, node)
        elif node.op not in ("input", "result"):
            values.define(node, _inline(values, node))
            if _worth_storing(values[node], node in shared):
                values.view(node)
        # At once, while its operands are in cache, and so that they need not outlive it.
        for view in values.outputs.get(node, ()):
            values.write(node, view)


def _worth_storing(expr: Expr, shared: bool) -> bool:
    if is_plain_load(expr):
        return False
    parts = list(walk(expr))
    repeatable = len(parts) <= MAX_REPEATED and not any(part.buffer for part in parts)
    return len(parts) > MAX_INLINED or (shared and not repeatable)


def _inline(values: Values, node: Node) -> Expr:
    attrs = node.attrs
    if node.op == "full":
        return const(attrs["value"], node.dtype)
    if node.op == "iota":
        return Expr("index", DType.i64, address=Affine.of(node.shape, (1,)))
    if node.op in ops.POINTWISE:
        return Expr(node.op, node.dtype, tuple(values[source] for source in node.inputs))
    source, *indices = node.inputs
    if node.op == "gather":
        places = [values[index] for index in indices]
        return indexed(values.view(source), places, indices[0].shape, attrs["axis"], opaque=True)
    if node.op == "expand":
        return values[source]  # axes of size 1 already have stride 0
    if node.op == "permute":
        return readdress(values[source], lambda address: address.permute(attrs["order"]))
    if node.op == "slice":
        cut = attrs["axis"], attrs["start"], node.shape[attrs["axis"]], attrs["step"]
        return readdress(values[source], lambda address: address.slice(*cut))
    if node.op == "unfold":
        values.view(source)  # windows overlap
        windows = attrs["axis"], node.shape[attrs["axis"]], node.shape[-1], attrs["step"]
        return readdress(values[source], lambda address: address.unfold(*windows))

    def reshaped() -> Expr:
        return readdress(values[source], lambda a: a.reshape(source.shape, node.shape))

    try:
        return reshaped()
    except NotAffine:
        values.view(source, range(source.rank))
        return reshaped()


def _check(values: Values, node: Node) -> None:
    """A check is a kernel of its own, so that it sees every element and stops what follows."""
    value = values[node.inputs[0]]
    if node.op == "check_index":
        size = const(node.attrs["size"], DType.i64)
        value = apply("wrap_index", value, size) if node.attrs["wrap"] else value
        value = apply("check_index", value, size)
    else:
        value = apply(node.op, value)
    # An index that is broadcast is checked once, and its readers see that it is.
    varies = [part.address.strides for part in walk(value) if part.address]
    shape = tuple(
        size if size == 0 or any(strides[axis] != 0 for strides in varies) else 1
        for axis, size in enumerate(node.shape)
    )
    target = temporary(TensorType(node.dtype, shape))
    nest = Nest(shape, load(target.buffer, target.address), value)
    values.emit(Kernel("loops", [nest]), node, target)


def _reduce(values: Values, node: Node) -> None:
    (source,) = node.inputs
    value = convert(reduction(node.attrs["kind"], values[source]), node.dtype)
    _emit_rows(values, node, value, reduces=True)


def _row_op(values: Values, node: Node) -> None:
    source, *parameters = node.inputs
    if node.op not in ("softmax", "log_softmax") or not _is_cheap_to_reread(values[source]):
        values.view(source)  # it is read in every pass
    broadcast = [
        readdress(values[parameter], lambda a: a.surround(node.rank - len(a.strides), 0))
        for parameter in parameters
    ]
    _emit_rows(values, node, row_expression(node, values[source], *broadcast), reduces=False)


def _is_cheap_to_reread(expr: Expr) -> bool:
    """A few plain ops on the caller's own memory, so that no kernel could take them as its own."""
    parts = list(walk(expr))
    is_plain = not any(p.op in ops.FLOAT_FUNCTIONS or (p.buffer and p.args) for p in parts)
    is_given = all(part.buffer.numel == 0 for part in parts if part.buffer)
    return len(parts) <= MAX_REPEATED and is_plain and is_given


def _emit_rows(values: Values, node: Node, value: Expr, reduces: bool) -> None:
    source, axes = node.inputs[0], node.attrs["axes"]
    order = memory_order(values[source], source.shape) or list(range(source.rank))
    target = temporary(node.type, order)
    nest = Nest(source.shape, load(target.buffer, target.address), value, len(axes), reduces)
    inner_last = sorted(order, key=lambda axis: axis in axes)
    values.emit(Kernel("loops", [nest.permute(inner_last)]), node, target)


def _concat(values: Values, node: Node) -> None:
    axis, target = node.attrs["axis"], temporary(node.type)
    start: Size = 0
    nests = []
    for part in node.inputs:
        address = target.address.slice(axis, start, part.shape[axis])
        nests.append(Nest(part.shape, load(target.buffer, address), values[part]))
        start = canonical(start + part.shape[axis])
    values.emit(Kernel("loops", nests), node, target)


def _scatter(values: Values, node: Node, in_place: bool) -> None:
    base, written, *indices = node.inputs
    target = values.view(base) if in_place else temporary(node.type)
    nests = [] if in_place else values.copy(base, target).nests
    places = [values[index] for index in indices]
    place = indexed(target, places, indices[0].shape, node.attrs["axis"], opaque=in_place)
    value = apply("add", place, values[written]) if node.attrs["add"] else values[written]
    values.emit(Kernel("loops", [*nests, Nest(written.shape, place, value)]), node, target)


def _tiled(values: Values, node: Node) -> None:
    first, *rest = node.inputs
    if node.op != "matmul" and product(node.attrs["window"].kernel) != 1:
        # Every tap reads the input again, so one transpose costs less than gathering each time.
        with_adjacent_rows(values, first)
    elif node.op == "matmul" and _rereads_across_rows(values, first, rest[0]):
        with_adjacent_rows(values, first)
    weight_order = range(node.rank) if node.op == "convolution" else None
    operands = [values.view(first), *(values.view(x, weight_order) for x in rest)]
    attrs = dict(node.attrs)
    if node.op == "matmul":
        shape, flops = (1, *node.shape)[-3:], 2 * first.shape[-1]
    else:
        shape = (*node.shape[:2], product(node.shape[2:]))
        attrs["output"] = node.shape[2:]
        flops = 2 * product(rest[0].shape[1:]) if rest else product(attrs["window"].kernel)
    emit_tiled(values, node, shape, operands, attrs, flops)


def with_adjacent_rows(values: Values, node: Node) -> View:
    """`node` in memory, with the elements of each row side by side."""
    adjacent = values.view(node).address.strides[-1] in (0, 1)
    return values.view(node, None if adjacent else range(node.rank))


def _rereads_across_rows(values: Values, left: Node, right: Node) -> bool:
    """Whether neither operand lies along the depth, as in a weight's gradient, and both are so
    wide that one would be transposed again for each block of the other."""
    is_wide = min(nominal(left.shape[-2]), nominal(right.shape[-1])) >= MIN_TRANSPOSED_SIDE
    return is_wide and left.dtype is DType.f32 and values.view(right).address.strides[-2] != 1


def emit_tiled(
    values: Values,
    node: Node,
    shape: Shape,
    operands: list[View],
    attrs: dict[str, Any],
    flops: Size,
) -> None:
    """A hand-written kernel that takes `flops` operations for each element, and its epilogue."""
    attrs = attrs | {"flops_per_element": flops}
    target = temporary(node.type)
    place = load(target.buffer, Affine.of(shape, dense_strides(shape)))
    epilogue = Nest(shape, place, Expr("tile", node.dtype))
    values.emit(Kernel(node.op, [epilogue], operands, attrs=attrs), node, target)


def _before_widening(node: Node) -> Node:
    is_widened = node.op == "cast" and node.inputs[0].dtype in (DType.f16, DType.bf16)
    return node.inputs[0] if is_widened else node


def _whole_op(values: Values, node: Node, results: list[Node]) -> None:
    orders = node.attrs.get("orders", [None] * len(node.inputs))
    inputs = list(node.inputs)
    if node.op == "attention":  # it widens keys and values as it reads them
        inputs[1:3] = map(_before_widening, inputs[1:3])
    operands = [values.view(x, order) for x, order in zip(inputs, orders, strict=True)]
    for position, source in enumerate(node.inputs if node.op == "library" else ()):
        if any(map(may_be_negative, operands[position].address.strides)):  # ATen has no such
            operands[position] = values.view(source, range(source.rank))
    kernel = Kernel(node.op, operands=operands, attrs=node.attrs)
    for result in results:
        # Models merge the heads next, which this layout makes a view.
        order = [0, 2, 1, 3][: result.rank] if node.op.startswith("attention") else None
        target = temporary(result.type, order)
        if 0 not in result.shape:
            kernel.results[result.attrs["index"]] = target
        values.define(result, load(target.buffer, target.address))
    if node.op == "custom":
        function = values.constants.setdefault(node.attrs["function"], Buffer(DType.u8))
        kernel.operands.append(View(function, (), Affine(())))
        for index, type in enumerate(node.attrs["results"]):
            kernel.results.setdefault(index, temporary(type))
    values.emit(kernel, node)


STORED: dict[str, Lowering] = {
    "reduce": _reduce,
    "concat": _concat,
    **dict.fromkeys(ops.CHECKS, _check),
    **dict.fromkeys(ROW_OPS, _row_op),
    **dict.fromkeys(("matmul", "convolution", "pool"), _tiled),
}
