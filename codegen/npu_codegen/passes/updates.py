"""Finds the updates that change only some rows of an input, such as a KV cache.

A device with memory of its own then returns just those rows, and the caller writes them in place.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npu_codegen.analysis.constants import NUMPY_TYPES, is_constant, value_of
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, Output, Update
from npu_codegen.ir.loops import Affine, NotAffine
from npu_codegen.ir.sizes import Shape, dense_strides, inverse
from npu_codegen.passes.legalize.indices import check_constant_index

Json = dict[str, Any]
Held = dict[Node, Affine]  # the nodes whose values are now in an input's memory, and where


@dataclass(frozen=True)
class Write:
    """`view[:, ..., *indices] = values`, for a view of the target. There may be no indices."""

    shape: Shape
    address: Affine
    axis: int
    indices: list[Node]
    values: Node


def return_rows(graph: Graph) -> tuple[Graph, Json]:
    """`graph` without its updates by rows, and those as a manifest describes them. The indices and
    values that only the device knows have become outputs, after the Graph's own."""
    added: dict[Node, int] = {}

    def operand(node: Node, is_index: bool) -> Json:
        node = ops.unexpanded(node)
        if is_index and (known := _known_index(node)) is not None:
            return {"numbers": known.tolist()}
        if found := _in_input(node):  # which also keeps all its digits
            return {"view": _view(graph, found[0], node.shape, found[1])}
        return {"output": added.setdefault(node, len(added))}

    found = {update.target: writes_of(update) for update in graph.updates}
    writes = [
        {
            "target": _view(graph, target, write.shape, write.address),
            "axis": write.axis,
            "grid": list(write.indices[0].shape) if write.indices else [],
            "indices": [operand(index, is_index=True) for index in write.indices],
            "values": operand(write.values, is_index=False),
        }
        for target, own in found.items()
        for write in own
    ]
    whole = [update for update in graph.updates if not found[update.target]]
    if writes and not (graph.outputs or whole or added):  # a program can't be empty
        added[next(iter(found.values()))[0].values] = 0
    outputs = [Output(node, dense_strides(node.shape)) for node in added]
    types = [{"dtype": _type_name(node.dtype), "shape": list(node.shape)} for node in added]
    returning = replace(graph, outputs=graph.outputs + outputs, updates=whole)
    return returning, {"writes": writes, "outputs": types}


def writes_of(update: Update) -> list[Write]:
    """The writes that make the update, in order. Empty if the device must return all of it."""
    target = update.target
    if not target.numel:
        return []
    address = Affine.of(target.shape, target.attrs["strides"])
    writes = _writes(update.value, address, {target: address})
    is_whole = len(writes) == 1 and writes[0].values is update.value
    return [] if is_whole and not _in_input(update.value) else writes


def rounding_state(graph: Graph) -> dict[Node, str]:
    """The updates by rows that would still take a wide tensor's old rows through float16. This is
    for the Graph before it is legalized."""
    found = {}
    for update in graph.updates:
        if update.target.dtype in (DType.f32, DType.bf16):
            for values in [write.values for write in writes_of(update)] or [update.value]:
                if scatter := _scatter_into(update.target, values):
                    found[scatter] = "the NPU would round the rows of the state that it keeps"
    return found


def _scatter_into(target: Node, node: Node) -> Node | None:
    """A scatter through which `node` holds elements of `target`."""
    scatter = None
    while node.op in ops.VIEWS or node.op == "scatter":
        scatter, node = scatter or (node if node.op == "scatter" else None), node.inputs[0]
    return scatter if node is target else None


def is_row_major(tensor: Node) -> bool:
    """For an input."""
    dense = Affine.of(tensor.shape, dense_strides(tensor.shape))
    return Affine.of(tensor.shape, tensor.attrs["strides"]) == dense


def _writes(value: Node, address: Affine, held: Held) -> list[Write]:
    """What leaves `value` at `address`. `held` is brought up to date."""
    scatters, node, place = [], value, address
    try:
        while _address(node, held) != place:
            if node.op == "permute":
                place = place.permute(inverse(node.attrs["order"]))
            elif node.op == "reshape":
                place = place.reshape(node.shape, node.inputs[0].shape)
            elif node.op == "scatter" and not node.attrs["add"]:
                scatters.append((node, place))
            else:
                raise NotAffine
            node = node.inputs[0]
    except NotAffine:
        return [Write(value.shape, address, 0, [], value)]
    writes = []
    for scatter, place in reversed(scatters):
        (_, values, *indices), axis = scatter.inputs, scatter.attrs["axis"]
        if (part := _as_slice(scatter, place)) is not None:
            writes += _writes(values, part, held)  # they may be that slice, with some rows changed
        elif values.numel:
            writes.append(Write(scatter.shape, place, axis, indices, values))
        held.clear()
        held[scatter] = place
    return writes


def _as_slice(scatter: Node, place: Affine) -> Affine | None:
    """Where the values go, if the index is a constant that counts upwards in equal steps."""
    (_, values, index, *others), axis = scatter.inputs, scatter.attrs["axis"]
    if others or index.rank > 1 or not values.numel or (known := _known_index(index)) is None:
        return None
    known = known.reshape(-1)
    step = int(known[1] - known[0]) if len(known) > 1 else 1
    if step < 1 or (np.diff(known) != step).any():
        return None
    part = place.slice(axis, int(known[0]), len(known), step)
    return part.reshape(ops.resized(scatter.shape, axis, len(known)), values.shape)


def _known_index(index: Node) -> np.ndarray | None:
    views = []
    while index.op in ops.VIEWS:
        views.append(index)
        index = index.inputs[0]
    index = check_constant_index(index) or index
    for view in reversed(views):
        index = Node(view.op, (index,), view.type, view.attrs)
    return value_of(index) if is_constant(index) else None


def _in_input(node: Node) -> tuple[Node, Affine] | None:
    """The input that `node` is a view of, and its place in that."""
    root = node
    while root.op in ops.VIEWS:
        root = root.inputs[0]
    if root.op != "input":
        return None
    address = _address(node, {root: Affine.of(root.shape, root.attrs["strides"])})
    return None if address is None else (root, address)


def _address(node: Node, held: Held) -> Affine | None:
    """Where `node` lies, if it is a view that PyTorch's strides can give of one that is held."""
    views = []
    while node not in held and node.op in ops.VIEWS:
        views.append(node)
        node = node.inputs[0]
    if (address := held.get(node)) is None:
        return None
    for view in reversed(views):
        attrs = view.attrs
        if view.op == "permute":
            address = address.permute(attrs["order"])
        elif view.op == "slice" and attrs["step"] > 0:
            axis = attrs["axis"]
            address = address.slice(axis, attrs["start"], view.shape[axis], attrs["step"])
        elif view.op == "reshape":
            try:
                address = address.reshape(view.inputs[0].shape, view.shape)
            except NotAffine:
                return None
        elif view.op != "expand":
            return None
    return address


def _view(graph: Graph, tensor: Node, shape: Shape, address: Affine) -> Json:
    return {
        "input": graph.inputs.index(tensor),
        "shape": list(shape),
        "strides": list(map(int, address.strides)),
        "offset": int(address.offset),
    }


def _type_name(dtype: DType) -> str:
    return "bfloat16" if dtype is DType.bf16 else np.dtype(NUMPY_TYPES[dtype]).name
