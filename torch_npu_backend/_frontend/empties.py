"""An NPU takes no empty tensor, yet models join them to others: a new cache, or an unused slice."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_npu_backend._frontend.nodes import is_view, value_of


def drop_empty_parts(module: fx.GraphModule) -> None:
    graph = module.graph
    for cat in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        parts: Any = cat.args[0]
        kept = [part for part in parts if not statically_known_true(value_of(part).numel() == 0)]
        if len(kept) < len(parts) and any(_sets_type(part, cat) for part in kept):
            cat.update_arg(0, kept)
            for part in dict.fromkeys(parts):
                if not part.users and is_view(part):
                    graph.erase_node(part)


def _sets_type(part: fx.Node, cat: fx.Node) -> bool:
    """Whether the result has its dtype and memory format, whatever the other parts have."""
    ours, result = value_of(part), value_of(cat)
    in_rows = all(statically_known_true(x.stride(-1) == 1) for x in (ours, result))
    return ours.dtype == result.dtype and (in_rows or result.dim() < 4)
