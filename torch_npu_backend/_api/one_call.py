"""Calls a model once, and hands each of its graphs to a tool."""

import copy
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.uncompiled import Uncompiled, follow, set_apart
from torch_npu_backend._frontend.capture import AtenGraph, capture
from torch_npu_backend._frontend.modules import unwrapped
from torch_npu_backend._frontend.naming import call_site, name_modules
from torch_npu_backend._frontend.nodes import written_in


def call_once(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    run_graph: Callable[[AtenGraph, list[Any]], Any],
) -> list[Uncompiled]:
    """Without gradients. `run_graph` takes a graph and its arguments, and gives its result.
    Returns the places that no graph holds."""

    def run(graph: AtenGraph, arguments: list[Any]) -> Any:
        name_modules(graph.module, call_site(), options.cpu_modules)
        return run_graph(graph, arguments)

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        follow()
        return capture(module, examples, lambda graph: functools.partial(run, graph)).function

    compile_: Any = torch.compile
    with torch.no_grad(), set_apart() as left:
        compile_(model, backend=backend, dynamic=False, isolate_recompiles=True)(*args, **kwargs)
    return left


def written_inputs(module: fx.GraphModule) -> list[int]:
    """The positions of those that the graph writes to."""
    written = set(written_in(module.graph))
    inputs = module.graph.find_nodes(op="placeholder")
    return [position for position, node in enumerate(inputs) if node in written]


def in_eager(model: Any) -> Any:
    """A module that was compiled in place would run with its own backend, and not with ours."""
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    model = unwrapped(model)
    if not isinstance(model, torch.nn.Module):
        return model

    function = getattr(model.forward, "__func__", model.forward)
    inner, bound = (
        torch_private.eval_frame.innermost_fn(function),
        getattr(model.forward, "__self__", None),
    )
    if inner is not function or model._compiled_call_impl:
        model = copy.copy(model)  # shares the weights, and drops what `model.compile()` did
    if inner is not function:
        model.forward = inner if bound is None else types.MethodType(inner, bound)
    return model
