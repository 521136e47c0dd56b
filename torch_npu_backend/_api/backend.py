"""What `torch.compile(backend="npu")` calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from torch_npu_backend._base.options import read_options
from torch_npu_backend._base.resetting import reset
from torch_npu_backend._compile.pipeline import compile_graph, on_first_call
from torch_npu_backend._frontend.capture import AtenGraph, capture
from torch_npu_backend._run.runner import Compiled


class Backend:
    __name__ = "npu"

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        def compile_later(graph: AtenGraph) -> Compiled:
            return on_first_call(lambda: compile_graph(graph, read_options(options, mode)))

        return capture(module, example_inputs, compile_later)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        reset()


backend = Backend()
