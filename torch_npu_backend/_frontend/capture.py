"""From Dynamo's graph to functional ATen graphs, through AOTAutograd."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base import torch_private
from torch_npu_backend._frontend.corrections import corrected_tracing, equate_attention_sizes
from torch_npu_backend._frontend.draws import return_unused_draws, without_last
from torch_npu_backend._frontend.nodes import NAME, is_item, is_tagged_random
from torch_npu_backend._frontend.ops import foreach
from torch_npu_backend._frontend.overlap import guard_overlap
from torch_npu_backend._frontend.quantized import pt2e
from torch_npu_backend._frontend.shortcut import Wrapping, shortcut, wrapping_of

# Dynamo calls the input `fc.weight` L_self_modules_fc_parameters_weight_.
_NAME_JOINTS = re.compile(r"^[LG]_(self_)?|_?(modules|parameters|buffers)_|_$")


@dataclass(frozen=True)
class AtenGraph:
    module: fx.GraphModule
    role: str  # "inference", "forward" or "backward"
    weights: frozenset[int]  # the positions of parameters and buffers among the inputs
    is_all_dynamic: bool = False  # as with dynamic=True, where a symbol's size may never change


@dataclass(frozen=True)
class Captured:
    function: Callable[..., Any]  # takes the place of Dynamo's graph
    # What a stored trace needs besides.
    graph: AtenGraph  # the inference or the forward one
    wrapping: Wrapping | None
    written: Sequence[int]
    draws: int


@dataclass
class _Tracing:
    """Takes AOTAutograd's graphs, and notes what it found out about the function."""

    inputs: Sequence[Any]
    names: Sequence[str]  # of the inputs
    compile_graph: Callable[[AtenGraph], Callable[[list[Any]], Any]]
    plain_mode: bool
    written: Sequence[int] = ()  # the positions of the inputs that the graph writes to
    merged: bool = False  # whether inputs that overlap have become views of one
    graph: AtenGraph | None = None
    wrapping: Wrapping | None = None
    short: Callable[..., Any] | None = None  # the graph with that around it

    def compile(self, role: str, module: fx.GraphModule, _inputs: Sequence[Any]) -> Any:
        context = torch_private.TracingContext.try_get()
        metadata = context.fw_metadata if context and role != "backward" else None
        weights = frozenset(metadata.static_input_indices if metadata else ())
        parameters = module.graph.find_nodes(op="placeholder")
        if metadata and len(parameters) == len(self.names):  # else inputs were merged or split
            for parameter, name in zip(parameters, self.names, strict=True):
                parameter.meta[NAME] = _NAME_JOINTS.sub(".", name).strip(".")
        is_all_dynamic = not torch_private.dynamo_config.assume_static_by_default
        graph = AtenGraph(module, role, weights, is_all_dynamic)
        self.graph = self.graph or graph
        compiled: Any = self.compile_graph(graph)
        compiled._boxed_call = True
        if metadata is None:
            return compiled
        if written := [at for at, info in enumerate(metadata.input_info) if info.mutates_data]:
            # Inputs that already overlap are merged, and then positions no longer match.
            self.merged = len(metadata.input_info) != len(self.inputs)
            self.written = range(len(self.inputs)) if self.merged else written
        if role == "inference":
            self.wrapping = wrapping_of(module, metadata, self.inputs, self.plain_mode)
            self.short = self.wrapping.around(compiled) if self.wrapping else None
        return compiled


@contextlib.contextmanager
def tracing_rules() -> Iterator[dict[Any, Callable[..., Any]]]:
    """How both `torch.compile` and `export` trace. It gives our decompositions, and none of
    PyTorch's: tracing those is slow, and some accept what eager refuses."""
    with corrected_tracing():
        yield foreach.decompositions() | pt2e.decompositions()


def aot_settings() -> Any:
    """We never overwrite saved tensors, and donating them would forbid retain_graph=True. The
    others are set by `aot_compile`, for a cache that suits only Inductor."""
    caching = ("force", "strict", "bundled")
    return torch_private.aot_config.patch(
        donated_buffer=False,
        bypass_autograd_cache_key=False,
        **{f"{word}_autograd_cache": False for word in caching},
    )


def capture(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: Callable[[AtenGraph], Callable[[list[Any]], Any]],
) -> Captured:
    """`compile_graph` returns a function of one list of arguments, which it may empty."""

    # The wrappers turn these off for the ops that PyTorch runs. Dynamo guards both.
    plain_mode = not (torch.is_grad_enabled() or torch_private.is_any_autocast_enabled())
    names = [str(node.target) for node in module.graph.find_nodes(op="placeholder")]
    tracing = _Tracing(example_inputs, names, compile_graph, plain_mode)
    equate_attention_sizes(module)
    draws = return_unused_draws(module)
    with aot_settings(), tracing_rules() as decompositions:
        traced = torch_private.aot_autograd(
            decompositions=decompositions,
            inference_compiler=partial(tracing.compile, "inference"),
            fw_compiler=partial(tracing.compile, "forward"),
            bw_compiler=partial(tracing.compile, "backward"),
            partition_fn=_split_joint_graph,
            keep_inference_input_mutations=True,
        )(module, example_inputs)
    if tracing.short:
        traced = shortcut(traced, tracing.short)
    if tracing.written:
        traced = guard_overlap(traced, module, example_inputs, tracing.written, tracing.merged)
    assert tracing.graph
    return Captured(
        without_last(draws, traced), tracing.graph, tracing.wrapping, tracing.written, draws
    )


def _split_joint_graph(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Under activation checkpointing, keep what was drawn at random. Drawing it again would mean
    saving and restoring the generator, in Python, in the middle of both graphs."""
    from torch.utils.checkpoint import CheckpointPolicy

    for node in joint.graph.nodes:
        if "recompute" in node.meta and is_tagged_random(node):
            for drawn in (node, *filter(is_item, node.users)):
                drawn.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return torch_private.min_cut_partition(joint, *args, **kwargs)
