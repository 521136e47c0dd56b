"""Partitioning for a device that is costly to enter: few regions, and a helper for the rest."""

from collections.abc import Container, Mapping, Sequence

from torch import fx

from torch_npu_backend._devices.contract import Device
from torch_npu_backend._frontend.digits import keep_digits
from torch_npu_backend._frontend.freeze import is_computable
from torch_npu_backend._frontend.nodes import BY_ROWS, is_item, is_subgraph, mutates
from torch_npu_backend._frontend.partition import Region, partition, region_of
from torch_npu_backend._frontend.placement import (
    KEEPS_STATE,
    LISTED,
    MODULE_LISTED,
    ON_DEVICE,
    Place,
    Placement,
    place,
)


def partition_for_offload(
    placement: Placement, device: Device, min_region_size: int
) -> list[Region | fx.Node]:
    late = placement.late()
    tables = _tables(placement, late)
    if device.target.computes_in_float16:
        keep_digits(placement, late, device.options.fallback)
        for node in tables & placement.arithmetic:
            placement.move_to_cpu(node, "float16 would round it")
    _move_preparation(placement, late)
    for node in tables & placement.reasons.keys():
        placement.places[node] = Place.python
        del placement.reasons[node]
    _keep_updates_together(placement)
    steps = partition(placement, min_region_size)
    regions = [step for step in steps if isinstance(step, Region)]
    light = [region for region in regions if placement.heavy.isdisjoint(region.nodes)]
    if not placement.reasons or len(light) in (0, len(regions)):
        return steps
    # On the CPU, an update by rows would leave the device's copy of the state out of date.
    light = [region for region in light if not any(BY_ROWS in node.meta for node in region.nodes)]
    for node in (node for region in light for node in region.nodes):
        if placement.places[node] in ON_DEVICE:
            placement.move_to_cpu(node, "its region would hold no matmul, convolution or attention")
    return partition(placement, min_region_size)


def _tables(placement: Placement, late: Container[fx.Node]) -> set[fx.Node]:
    """The light ops that depend only on sizes and frozen weights. With exact sizes they would be
    constants, so those that the device can't compute exactly are no fallbacks."""
    known = set(filter(placement.is_size, placement.module.graph.find_nodes(op="placeholder")))
    for node, where in placement.places.items() if placement.sources else ():
        is_given = where is Place.size or node.op == "get_attr"
        if is_given or (node not in late and is_computable(node, known)):
            known.add(node)
    return known


def _move_preparation(placement: Placement, late: Container[fx.Node]) -> None:
    """A refused op that no heavy op leads to runs before the first region, with all that it reads.

    That keeps masks and indices from splitting a model, and gives sines their exact angles.
    """
    places = placement.places
    refused = (
        node
        for node, reason in placement.reasons.items()
        if reason not in (LISTED, MODULE_LISTED, KEEPS_STATE)
    )
    early = {node for node in refused if node not in late and not mutates(node)}
    for node in reversed(places):
        if node in early:
            early.update(node.all_input_nodes)
    for node, where in places.items():
        moves = node in early or (is_item(node) and node.all_input_nodes[0] in early)
        if moves and where in ON_DEVICE:
            placement.move_to_cpu(node, "it prepares the input of an op that runs on the CPU")


def _keep_updates_together(placement: Placement) -> None:
    """A part of an update by rows would return the whole tensor, and might round it."""
    members = [node for node in placement.places if BY_ROWS in node.meta]
    if any(node in placement.reasons for node in members):
        for node in members:
            if placement.places[node] in ON_DEVICE:
                placement.move_to_cpu(node, "another part of the state's update runs on the CPU")


def place_leftovers(
    placement: Placement, helper: Device, refused: Mapping[fx.Node, str], avoids_aten: bool
) -> Placement:
    """The same graph as `helper` sees it. It may take the ops that left the device, and no more."""
    taken = {node: "" for node, where in placement.places.items() if where in ON_DEVICE}
    module, sources, reason = placement.module, placement.sources, helper.info().reason
    leftovers = place(
        module, helper, helper.options, reason, sources, {**taken, **refused}, avoids_aten
    )
    for node in leftovers.places:
        # Frozen weights are passed in, or they would be copied into the program.
        if node.op == "get_attr" and not is_subgraph(node):
            leftovers.places[node] = Place.python
    return leftovers


def group_leftovers(
    steps: Sequence[Region | fx.Node], leftovers: Placement
) -> list[Region | fx.Node]:
    """`steps`, with each run of the helper's ops as a region."""
    grouped: list[Region | fx.Node] = []
    run: list[fx.Node] = []
    for step in (*steps, None):
        if isinstance(step, fx.Node):
            if leftovers.places[step] in ON_DEVICE:
                run.append(step)
                continue
            if step.op == "get_attr" or leftovers.places[step] is Place.free:
                continue  # made where it is needed, so it doesn't end a run
        grouped += [region_of(run, leftovers)] if run else []
        grouped += [step] if step else []
        run = []
    return grouped
