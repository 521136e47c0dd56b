"""Stands in for AOTAutograd's wrappers around an inference graph, where they have little to do. A
small model feels them, and a trace from the cache comes without them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base import torch_private

PLAIN = (torch.Tensor, torch.nn.Parameter, torch_private.fake_tensor.FakeTensor, torch.SymInt, int)


@dataclass(frozen=True)
class Wrapping:
    """What is left to do around a call of the graph."""

    plain_mode: bool  # whether gradients and autocast are off already. Dynamo guards both
    versioned: list[int]  # the inputs that autograd must be told of a write to
    returned: list[list[int]]  # each result that is an input, and that input
    dynamic: list[list[int]]  # each result, and its axes that the next graph is to keep symbolic
    grad_after: bool | None  # if the graph ends in another mode than it started in

    def around(self, bare: Callable[[list[Any]], Any]) -> Callable[..., Any]:
        versioned, returned, grad_after = self.versioned, self.returned, self.grad_after
        dynamic = [(at, set(axes)) for at, *axes in self.dynamic]
        mark_dynamic, call = torch_private.mark_dynamic, bare
        if not self.plain_mode:

            def call(arguments: list[Any]) -> Any:
                with torch.no_grad(), torch_private.DisableAutocast():
                    return bare(arguments)

        if not (versioned or returned or dynamic) and grad_after is None:
            return lambda *arguments: call(list(arguments))

        def run(*arguments: Any) -> Any:
            if versioned:
                torch.autograd.graph.increment_version([arguments[at] for at in versioned])
            results = list(call(list(arguments)))
            for at, position in returned:
                results[at] = arguments[position]
            for at, axes in dynamic:
                mark_dynamic(results[at], axes)
            if grad_after is not None:
                torch.set_grad_enabled(grad_after)
            return results

        return run


def wrapping_of(
    module: fx.GraphModule, metadata: Any, inputs: Sequence[Any], plain_mode: bool
) -> Wrapping | None:
    """None if the inference graph `module` needs AOTAutograd's own."""
    outputs, results = module.graph.output_node().args[0], list(enumerate(metadata.output_info))
    if not (
        isinstance(outputs, tuple | list)
        and len(outputs) == len(results)
        and len(module.graph.find_nodes(op="placeholder")) == len(inputs)
        and len(metadata.input_info) == len(inputs)
        and all(type(given) in PLAIN for given in inputs)
        and not any(i.mutates_metadata or i.mutates_storage_metadata for i in metadata.input_info)
        and all(_is_finished(result, metadata, plain_mode) for _, result in results)
        and not any(hasattr(meta, "attrs") for meta in metadata.subclass_fw_graph_out_meta)
        and not (metadata.tokens or metadata.mutated_inp_runtime_indices)
    ):
        return None
    is_input, marks = torch_private.OutputType.is_input, results if metadata.dynamic_outputs else []
    return Wrapping(
        plain_mode,
        list(metadata.mutated_graph_handled_indices_seen_by_autograd),
        [[at, result.base_idx] for at, result in results if result.output_type is is_input],
        [[at, *sorted(r.dynamic_dims)] for at, r in marks if r.dynamic_dims is not None],
        metadata.grad_enabled_mutation,
    )


def _is_finished(result: Any, metadata: Any, plain_mode: bool) -> bool:
    """A plan takes the views of an input as eager does, unless it may have a copy in its place.
    It takes them with gradients off, and autograd would refuse a later write to such a view."""
    kinds = torch_private.OutputType
    if result.output_type is not kinds.alias_of_input:
        return result.output_type in (kinds.non_alias, kinds.is_input)
    base = metadata.input_info[result.base_idx]
    is_weight = result.base_idx in metadata.static_input_indices
    return plain_mode and not (base.mutates_data or base.requires_grad or is_weight)


def shortcut(wrapped: Callable[..., Any], short: Callable[..., Any]) -> Callable[..., Any]:
    """The first call keeps the wrappers, which check then that custom ops obey their schemas."""
    checked = False

    def run(*arguments: Any) -> Any:
        nonlocal checked
        if checked:
            return short(*arguments)
        results = wrapped(*arguments)
        checked = True
        return results

    return run
