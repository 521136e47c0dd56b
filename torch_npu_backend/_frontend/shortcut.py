"""Leaves out AOTAutograd's wrappers where they have nothing to do: a small model feels them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base import torch_private

PLAIN = (torch.Tensor, torch.nn.Parameter, torch_private.fake_tensor.FakeTensor, torch.SymInt, int)


def needs_no_wrappers(module: fx.GraphModule, metadata: Any, inputs: Sequence[Any]) -> bool:
    """Whether the inference graph `module` takes `inputs` and gives its results as they are."""
    outputs = module.graph.output_node().args[0]
    return (
        isinstance(outputs, tuple | list)
        and len(outputs) == len(metadata.output_info)
        and len(module.graph.find_nodes(op="placeholder")) == len(inputs)
        and all(type(given) in PLAIN for given in inputs)
        and not any(info.mutates_data or info.mutates_metadata for info in metadata.input_info)
        and all(
            info.output_type is torch_private.OutputType.non_alias for info in metadata.output_info
        )
        and not any(hasattr(meta, "attrs") for meta in metadata.subclass_fw_graph_out_meta)
        and not (metadata.tokens or metadata.dynamic_outputs)
        and metadata.grad_enabled_mutation is None
    )


def shortcut(wrapped: Callable[..., Any], bare: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """The first call keeps the wrappers, which check then that custom ops obey their schemas."""
    checked = False

    def run(*arguments: Any) -> Any:
        nonlocal checked
        if checked:
            return bare(list(arguments))
        results = wrapped(*arguments)
        checked = True
        return results

    return run
