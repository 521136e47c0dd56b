"""Keeps the random draws that nothing uses. AOTAutograd would drop them, and every later draw would
then differ from eager's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base import torch_private


def return_unused_draws(module: fx.GraphModule) -> int:
    """Appends them to the results of Dynamo's graph, and returns how many there are."""
    graph, output = module.graph, module.graph.output_node()
    results = output.args[0]
    draws = [node for node in graph.nodes if _draws(node)]
    if not draws or not isinstance(results, tuple | list):
        return 0
    used = {output}
    for node in reversed(graph.nodes):
        if node.op == "placeholder" or not used.isdisjoint(node.users):
            used.add(node)
    unused = [node for node in draws if node not in used and _written_by(node) not in used]
    if unused:
        with graph.inserting_before(output):
            output.args = ((*results, *(graph.call_method("detach", (n,)) for n in unused)),)
        module.recompile()
    return len(unused)


def without_last(count: int, function: Callable[..., Any]) -> Callable[..., Any]:
    return (lambda *arguments: function(*arguments)[:-count]) if count else function


def _draws(node: fx.Node) -> bool:
    if not node.op.startswith("call_") or not _may_draw(_name(node)):
        return False
    if not isinstance(node.meta.get("example_value"), torch.Tensor):
        return False
    if "attention" in _name(node):  # the dropout is its fifth argument
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    if "dropout" in _name(node):  # whether it trains is its third
        training = node.kwargs.get("training", node.kwargs.get("train", True))
        return bool(node.args[2] if len(node.args) > 2 else training)
    return True


@functools.cache
def _may_draw(name: str) -> bool:
    """PyTorch's functions and methods are named after their ops, but for a few made of others."""
    if "dropout" in name or name == "gumbel_softmax":
        return True
    packet = getattr(torch.ops.aten, name, None)
    return isinstance(packet, torch_private.OpOverloadPacket) and any(
        torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags
        for overload in packet.overloads()[:1]
    )


def _name(node: fx.Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0]


def _written_by(node: fx.Node) -> fx.Node | None:
    return node.all_input_nodes[0] if _name(node).endswith("_") and node.all_input_nodes else None
