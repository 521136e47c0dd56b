"""What `torch.compile(backend="npu")` calls."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from torch_npu_backend._base.options import Options, read_options
from torch_npu_backend._base.resetting import reset
from torch_npu_backend._base.uncompiled import follow
from torch_npu_backend._compile.pipeline import compile_graph, on_first_call
from torch_npu_backend._frontend.capture import AtenGraph, capture
from torch_npu_backend._frontend.naming import Site, call_site, copy_of, name_as_in, name_modules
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
        follow()
        forward: list[fx.GraphModule] = []

        def compile_later(graph: AtenGraph) -> Compiled:
            return on_first_call(lambda: _compile(graph, read_options(options, mode), forward))

        return capture(module, example_inputs, compile_later)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        reset()


def _compile(graph: AtenGraph, options: Options, forward: list[fx.GraphModule]) -> Compiled:
    """`forward` passes the names from a forward graph to its backward one, which has no stack."""
    if graph.role == "backward":
        name_as_in(graph.module, forward[0])
        return compile_graph(graph, options)

    def compile_at(site: Site, module: fx.GraphModule) -> Compiled:
        name_modules(module, site, options.cpu_modules)
        forward[:] = [module]
        return compile_graph(replace(graph, module=module), options)

    if not options.cpu_modules:
        return compile_at(call_site(), graph.module)
    # Layers that share this graph may differ in whether they are listed.
    by_site: dict[Hashable, Compiled] = {}
    lock = threading.Lock()

    def run(arguments: list[Any]) -> Any:
        site = call_site()
        with lock:
            if (key := site.key) not in by_site:
                by_site[key] = compile_at(site, copy_of(graph.module))
        return by_site[key](arguments)

    return run


backend = Backend()
