"""What waits for a graph's first call: reading the options, naming its modules, and compiling."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from torch_npu_backend._base.options import Options, read_options
from torch_npu_backend._compile.pipeline import compile_graph, compile_stored, on_first_call
from torch_npu_backend._compile.plan_cache import StoredGraph
from torch_npu_backend._frontend.capture import AtenGraph
from torch_npu_backend._frontend.naming import (
    Site,
    apply_names,
    call_site,
    copy_of,
    name_as_in,
    name_modules,
    names_of,
)
from torch_npu_backend._frontend.stored.traces import Trace
from torch_npu_backend._run.runner import Compiled


def from_trace(
    trace: Trace, original: Callable[..., Any], settings: Mapping[str, Any]
) -> Callable[..., Any]:
    """What the backend returns, with no tracing. `original` takes the calls that it can't."""
    return trace.function(Compilation(settings, trace).later(None), original)


@dataclass
class Compilation:
    """Of the ATen graphs that one graph of Dynamo's becomes."""

    settings: Mapping[str, Any]  # the backend's `options` and `mode`
    trace: Trace | None = None
    forward: fx.GraphModule | None = (
        None  # it has the names for a backward graph, which has no stack
    )

    def later(self, graph: AtenGraph | None) -> Compiled:
        """With no `graph`, it is the one in the trace."""
        given, mode = self.settings.get("options"), self.settings.get("mode")
        return on_first_call(lambda: self._compile(graph, read_options(given, mode)))

    def _compile(self, graph: AtenGraph | None, options: Options) -> Compiled:
        if graph and graph.role == "backward":
            assert self.forward
            name_as_in(graph.module, self.forward)
            return compile_graph(graph, options)
        if not options.cpu_modules:
            return self._compile_at(call_site(), graph, options)
        # Layers that share this graph may differ in whether they are listed.
        by_site: dict[Hashable, Compiled] = {}
        lock = threading.Lock()

        def run(arguments: list[Any]) -> Any:
            site = call_site()
            with lock:
                if (key := site.key) not in by_site:
                    own = graph and replace(graph, module=copy_of(graph.module))
                    by_site[key] = self._compile_at(site, own, options)
            return by_site[key](arguments)

        return run

    def _compile_at(self, site: Site, graph: AtenGraph | None, options: Options) -> Compiled:
        if not (trace := self.trace):
            assert graph
            name_modules(graph.module, site, options.cpu_modules)
            self.forward = graph.module
            return compile_graph(graph, options)
        names = names_of(trace.stacks(), site, options.cpu_modules)

        def read() -> AtenGraph:
            found = graph or trace.graph()
            apply_names(found.module, names)
            return found

        digest = trace.digest + repr([names[stack] for stack in trace.stacks()])
        return compile_stored(StoredGraph(digest, trace.symbols(), read), options)
