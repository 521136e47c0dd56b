"""Ops that choose among floats, such as argmax and topk, on a device that rounds in its own way.

Of two nearly equal elements it may rightly choose another than eager, and then all that follows
differs too. So a region returns its choices, and its trial has eager make the same ones.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torch_npu_backend._frontend.nodes import is_item, op_name, tensors_of
from torch_npu_backend._frontend.placement import ON_DEVICE, Placement
from torch_npu_backend._run.agreement import differences, magnitudes

CHOICES = ("aten.argmax.", "aten.argmin.", "aten.max.dim", "aten.min.dim", "aten.topk.")
IN_A_PACKAGE = "a package's trial couldn't tell another chip's choice between ties from a fault"


def may_tip(node: fx.Node, placement: Placement) -> bool:
    return (
        node in placement.rewritten
        and placement.places[node] in ON_DEVICE
        and op_name(node).startswith(CHOICES)
        and tensors_of(node.all_input_nodes[0])[0].is_floating_point()
    )


def chooser_of(node: fx.Node, placement: Placement) -> fx.Node | None:
    """The op that may tip, if `node` is its indices."""
    if is_item(node):
        source = node.all_input_nodes[0]
        return source if node.args[1] == 1 and may_tip(source, placement) else None
    return node if may_tip(node, placement) and len(tensors_of(node)) == 1 else None


def following(
    chosen: Mapping[fx.Node, torch.Tensor | None], share: float
) -> dict[fx.Node, Callable[..., Any]]:
    """Stand-ins for these ops. Each gives the device's indices if their elements are eager's to
    within a `share` of the largest, and else eager's own."""

    def stand_in(node: fx.Node, indices: torch.Tensor | None) -> Callable[..., Any]:
        def choose(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            assert callable(node.target)
            if node.target is torch.ops.aten.topk.default:  # the devices always sort
                args, kwargs = args[:3], kwargs | {"sorted": True}
                dim = _argument(args, kwargs, 1, -1)
            else:
                dim = _argument(args, kwargs, 0, None)
            own = node.target(x, *args, **kwargs)
            is_pair = isinstance(own, tuple)
            if indices is None or (theirs := _elements(x, dim, indices)) is None:
                return own
            apart = differences(theirs, _elements(x, dim, own[1] if is_pair else own))
            if apart.max() > share * magnitudes(x).max():
                return own
            return (own[0].copy_(theirs.view_as(indices)), indices) if is_pair else indices

        return choose

    return {node: stand_in(node, indices) for node, indices in chosen.items()}


def _argument(args: Sequence[Any], kwargs: Mapping[str, Any], at: int, default: Any) -> Any:
    return args[at] if at < len(args) else kwargs.get("dim", default)


def _elements(x: torch.Tensor, dim: int | None, indices: torch.Tensor) -> Any:
    """None if an index is out of range, or is repeated."""
    if dim is None or not x.dim():
        x, dim, indices = x.flatten(), 0, indices.flatten()
    indices = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    is_valid = indices.min() >= 0 and indices.max() < x.shape[dim]
    return x.gather(dim, indices) if is_valid and indices.sort(dim)[0].diff(dim=dim).all() else None
