"""From Dynamo's graph to functional ATen graphs, through AOTAutograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch.partitioners import min_cut_rematerialization_partition


@dataclass(frozen=True)
class AtenGraph:
    module: fx.GraphModule
    role: str  # "inference", "forward" or "backward"
    weights: frozenset[int]  # the positions of parameters and buffers among the inputs


def capture(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: Callable[[AtenGraph], Callable[[list[Any]], Any]],
) -> Callable[..., Any]:
    """`compile_graph` returns a function of one list of arguments, which it may empty."""

    def compiler(role: str) -> Callable[..., Any]:
        def compile_aten(aten_module: fx.GraphModule, _inputs: Sequence[Any]) -> Any:
            context = torch._guards.TracingContext.try_get()
            metadata = context.fw_metadata if context and role != "backward" else None
            weights = frozenset(metadata.static_input_indices if metadata else ())
            compiled: Any = compile_graph(AtenGraph(aten_module, role, weights))
            compiled._boxed_call = True
            return compiled

        return compile_aten

    # No decompositions: tracing them is slow, and some accept what eager refuses.
    trace = aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    # We never overwrite saved tensors, and donating them would forbid retain_graph=True.
    with aot_config.patch(donated_buffer=False):
        return trace(module, example_inputs)
