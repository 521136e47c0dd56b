"""Prepares a graph's writes to its inputs for a device that has memory of its own."""

from collections.abc import Collection, Container, Iterable, Sequence

import torch
from torch import fx

from npu_codegen.ir.graph import Role
from torch_npu_backend._frontend import digits, nodes
from torch_npu_backend._frontend.lower import WRITE_INPUT
from torch_npu_backend._frontend.nodes import BY_ROWS, IS_STATE, base_of, is_view, tensors_of
from torch_npu_backend._frontend.placement import ON_DEVICE, Place, Placement

aten = torch.ops.aten
# Each gives its first argument with some elements replaced. The value is where the new ones are.
REPLACING: dict[object, int] = {
    aten.index_copy.default: 3,
    aten.index_put.default: 2,
    aten.scatter.src: 3,
    aten.slice_scatter.default: 1,
    aten.select_scatter.default: 1,
    aten.copy.default: 1,
}
# These add a product to their first operand.
ACCUMULATING = frozenset({"addmm", "addmv", "addbmm", "baddbmm"})


def separate_state(placement: Placement, computes_in_float16: bool) -> bool:
    """Gives some writes their own copy of the ops that carry the old values into them. The device
    may still compute the new state for its own use, but never has to return all of it.

    - An update by rows stays in one piece, in the last region, where the device can recognise it.
    - Other updates of state that float16 can't hold are marked to stay off such a device.

    Returns whether the graph has changed.
    """
    graph = placement.module.graph
    writes = graph.find_nodes(op="call_function", target=WRITE_INPUT)
    if not writes or any(IS_STATE in write.meta or BY_ROWS in write.meta for write in writes):
        return False
    wide = [w for w in writes if computes_in_float16 and tensors_of(w)[0].dtype in digits.WIDE]
    carriers = _carriers(graph, wide, placement.heavy)
    computed = placement.late() - carriers  # rounding these to float16 loses nothing more
    by_rows: dict[fx.Node, set[fx.Node]] = {}
    for write in writes:
        chain, new_values = _update_by_rows(write, placement, writes)
        is_exact = all(x in computed or base_of(x).op == "placeholder" for x in new_values)
        if chain and (write not in wide or (is_exact and placement.heavy)):
            by_rows[write] = chain
    if exact := [write for write in wide if write not in by_rows]:
        _keep_off_device(graph, exact, _carriers(graph, exact, placement.heavy))
    if by_rows:
        _gather_before(writes[0], by_rows)
    return bool(exact or by_rows)


def leaves_state_to_aten(placement: Placement) -> bool:
    """Whether new values go into exact state by more than a copy, which a deployed plan lacks."""
    left = (node for node, place in placement.places.items() if place is Place.python)
    return any(IS_STATE in node.meta and node.target is not WRITE_INPUT for node in left)


def _update_by_rows(
    write: fx.Node, placement: Placement, writes: Sequence[fx.Node]
) -> tuple[set[fx.Node], list[fx.Node]]:
    """The ops from the old state to the new, and the new values that they put in. Both are empty
    unless the ops only replace some elements, and the device takes them all."""
    target, value = write.args[:2]
    chain: set[fx.Node] = set()
    new_values: list[fx.Node] = []
    pending = [value]
    while pending:
        node = pending.pop()
        if node is target or node in chain:
            continue
        if not isinstance(node, fx.Node) or not (is_view(node) or _replaces(node)):
            return set(), []
        chain.add(node)
        pending.append(node.args[0])
        if not is_view(node):
            new = node.args[REPLACING[node.target]]
            assert isinstance(new, fx.Node)
            # A write through a view gives the view's new value, which is then put back.
            is_nested = _replaces(base_of(new)) and _first_operand(new) is target
            (pending if is_nested else new_values).append(new)
    places = {placement.places[node] for node in (*chain, write)}
    handed_on = [*write.graph.output_node().all_input_nodes]
    handed_on += [other.all_input_nodes[-1] for other in writes if other is not write]
    if (
        not places <= {*ON_DEVICE, Place.free}
        or all(is_view(node) or node.target is aten.copy.default for node in chain)
        or any(base_of(node) in chain or base_of(node) is target for node in handed_on)
    ):
        return set(), []
    return chain, new_values


def indexed_state(ops: Iterable[fx.Node]) -> list[fx.Node]:
    """The inputs in which `ops` replace rows at positions that a tensor gives."""
    indexing = (aten.index_copy.default, aten.index_put.default, aten.scatter.src)
    bases = dict.fromkeys(_first_operand(node) for node in ops if node.target in indexing)
    return [x for x in bases if any(u.target is WRITE_INPUT and u.args[0] is x for u in x.users)]


def _replaces(node: fx.Node) -> bool:
    adds = node.target is aten.index_put.default and any([*node.args[3:], *node.kwargs.values()])
    return node.target in REPLACING and not adds


def _first_operand(node: fx.Node) -> fx.Node:
    while is_view(node) or _replaces(node):
        node = node.all_input_nodes[0]
    return node


def _gather_before(first: fx.Node, chains: dict[fx.Node, set[fx.Node]]) -> None:
    """Puts copies of the chains, and then their writes, ahead of all other writes."""
    graph, originals = first.graph, sorted(set().union(*chains.values()))
    copies: dict[fx.Node, fx.Node] = {}
    with graph.inserting_before(first):
        for node in (*originals, *chains):
            copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
            copies[node].meta[BY_ROWS] = True
    for write in chains:
        write.all_input_nodes[0].meta[nodes.ROLE] = Role.state
        write.replace_all_uses_with(copies[write])
    _erase_unused([*originals, *chains])


def _carriers(
    graph: fx.Graph, writes: Iterable[fx.Node], heavy: Container[fx.Node]
) -> set[fx.Node]:
    """The nodes that hold digits of the state that `writes` update."""
    carriers = {write.all_input_nodes[0] for write in writes}
    for node in graph.nodes:
        carried = node.all_input_nodes
        if node in heavy:
            carried = carried[:1] if nodes.short_name(node) in ACCUMULATING else []
        if not carriers.isdisjoint(carried):
            carriers.update([node] if nodes.has_floats(node) and not nodes.is_random(node) else [])
    return carriers


def _keep_off_device(graph: fx.Graph, writes: Collection[fx.Node], carriers: set[fx.Node]) -> None:
    needed = set(writes)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(filter(carriers.__contains__, node.all_input_nodes))
    chain = [n for n in graph.nodes if n in needed and n.op != "placeholder" and n not in writes]
    copies: dict[fx.Node, fx.Node] = {}
    for node in chain:
        with graph.inserting_after(node):
            copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
    for reader in (*writes, graph.output_node()):
        reader.args = fx.node.map_arg(reader.args, lambda source: copies.get(source, source))
    for node in (*copies.values(), *writes):
        node.meta[IS_STATE] = True
    _erase_unused(chain)


def _erase_unused(in_order: Sequence[fx.Node]) -> None:
    for node in reversed(in_order):
        if not node.users:
            node.graph.erase_node(node)
