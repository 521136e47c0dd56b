"""Groups the device's nodes into few regions, in time linear in the graph.

Stages alternate between the device (even) and the CPU (odd). A node takes the first stage of its
kind that is not before any node that it depends on, so regions can't form a cycle.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import fx

from torch_npu_backend._frontend.choices import chooser_of
from torch_npu_backend._frontend.nodes import (
    BY_ROWS,
    is_item,
    is_random,
    may_raise,
    mutates,
    op_name,
    value_of,
    with_views,
)
from torch_npu_backend._frontend.placement import ON_DEVICE, Place, Placement


@dataclass(frozen=True, eq=False)
class Region:
    nodes: list[fx.Node]  # in order, with the views and constants that they need
    inputs: list[fx.Node]
    outputs: list[fx.Node]  # never views: those are taken outside, so they alias as in eager


def partition(placement: Placement, min_region_size: int) -> list[Region | fx.Node]:
    """Regions, and the nodes that run between them, in order of execution."""
    stages = _stages(placement)
    small = [
        node
        for stage, members in stages.items()
        if stage % 2 == 0 and sum(not is_item(node) for node in members) < min_region_size
        for node in members
    ]
    for node in small:
        placement.move_to_cpu(node, f"its region is below min_region_size={min_region_size}")
    steps: list[Region | fx.Node] = []
    for _, members in sorted(stages.items()):
        if placement.places[members[0]] in ON_DEVICE:
            steps.append(region_of(members, placement))
        else:
            steps += members
    return steps


def _stages(placement: Placement) -> dict[int, list[fx.Node]]:
    stage_of: dict[fx.Node, int] = {}
    stages: dict[int, list[fx.Node]] = defaultdict(list)
    # The CPU goes first, so that what it prepares from the inputs doesn't split a region.
    latest = after_write = after_effect = 1
    updates = [n for n, at in placement.places.items() if BY_ROWS in n.meta and at in ON_DEVICE]
    for node, place in placement.places.items():
        if place is Place.size:
            continue
        if updates and node is updates[0]:
            after_write = max(after_write, _stage_of_updates(placement, stage_of, stages))
        stage = max([after_write, *(stage_of.get(source, 0) for source in node.all_input_nodes)])
        if place is not Place.free:
            # Random draws keep their order, and stay behind assertions and unknown ops, which
            # may draw too.
            ordered = is_random(node) or place is Place.cpu
            if mutates(node) and not (updates and BY_ROWS in node.meta):
                stage = latest
            elif ordered:
                stage = max(stage, after_effect)
            stage += stage % 2 == (place in ON_DEVICE)
            after_write = stage if mutates(node) else after_write
            after_effect = stage if ordered else after_effect
            latest = max(latest, stage)
            stages[stage].append(node)
        stage_of[node] = stage
    return stages


def _stage_of_updates(
    placement: Placement, stage_of: dict[fx.Node, int], stages: dict[int, list[fx.Node]]
) -> int:
    """Updates by rows share the last region, so that a bad index stops them all. They don't wait
    for the CPU's ops after that, unless those compute their operands, read the old state, or may
    raise an error, which would leave only some of the state written."""
    members = [node for node in placement.places if BY_ROWS in node.meta]
    before = [source for node in members for source in node.all_input_nodes]
    before += [
        node for stage, own in stages.items() if stage % 2 for node in own if may_raise(node)
    ]
    old = (node.all_input_nodes[0] for node in members if mutates(node))
    before += [user for state in old for view in with_views(state) for user in view.users]
    regions = [stage for stage in stages if stage % 2 == 0]
    stage = max([1, *regions, *(stage_of.get(node, 0) for node in before)])
    return stage + stage % 2


def region_of(members: list[fx.Node], placement: Placement) -> Region:
    own = set(members)
    inside, inputs = set(members), set()
    pending = [source for node in members for source in node.all_input_nodes]
    while pending:
        node = pending.pop()
        if node in inside or placement.is_size(node):
            continue
        if placement.places.get(node) is Place.free:
            inside.add(node)
            pending += node.all_input_nodes
        else:
            inputs.add(node)

    def escapes(node: fx.Node) -> bool:
        pending = list(node.users)
        while pending:
            user = pending.pop()
            place = placement.places.get(user)
            if place is Place.free:
                pending += user.users
            elif user.op == "output" or (place not in (None, Place.size) and user not in own):
                return True
        return False

    def draws(node: fx.Node) -> bool:  # it moves the generator on, even if its values go unread
        return is_random(node) and isinstance(value_of(node), torch.Tensor)

    outputs = [
        node
        for node in members
        if not mutates(node) and (escapes(node) or draws(node) or chooser_of(node, placement))
    ]
    return Region(sorted(inside), sorted(inputs), outputs)  # nodes compare by their position


def format_partition(placement: Placement, steps: list[Region | fx.Node]) -> str:
    def line(node: fx.Node) -> str:
        reason = f": {placement.reasons[node]}" if node in placement.reasons else ""
        return f"{node.name} = {op_name(node)}  [{placement.places[node]}{reason}]"

    lines = []
    for step in steps:
        if isinstance(step, Region):
            lines += [
                f"region {step.inputs} -> {step.outputs}",
                *(f"  {line(n)}" for n in step.nodes),
            ]
        else:
            lines.append(line(step))
    return "\n".join(lines) + "\n"
