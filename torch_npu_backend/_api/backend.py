"""What `torch.compile(backend="npu")` calls."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torch_npu_backend._api import precompile
from torch_npu_backend._base import torch_private
from torch_npu_backend._base.errors import OptionError
from torch_npu_backend._base.options import Options, read_options
from torch_npu_backend._base.resetting import reset
from torch_npu_backend._base.uncompiled import follow
from torch_npu_backend._compile.first_call import Compilation, from_trace
from torch_npu_backend._frontend.capture import aot_settings, capture
from torch_npu_backend._frontend.stored.traces import Lookup, Trace
from torch_npu_backend._frontend.stored.values import Unstorable

log = logging.getLogger(__name__)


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
        settings, precompiles = {"options": options, "mode": mode}, precompile.is_wanted(module)
        with aot_settings():
            lookup = Lookup(module, example_inputs, _options_for_traces(options))
        trace: Trace | Unstorable | None
        if trace := lookup.find():
            function = from_trace(trace, module, settings)
        else:
            compilation = Compilation(settings)
            try:
                captured = capture(module, example_inputs, compilation.later)
            except torch_private.RestartForFloats:
                lookup.keep_restart()
                raise
            function = captured.function
            try:
                if lookup.key or precompiles:
                    trace = compilation.trace = lookup.keep(captured)
            except Unstorable as reason:
                log.info("a graph is traced in each process, since %s", reason)
                trace = reason
        return (
            precompile.offered(module, function, trace, settings)
            if precompiles and trace
            else function
        )

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        reset()


def _options_for_traces(given: Mapping[str, Any] | None) -> Options:
    """Only the cache's matter here, and `Options()` has no cache."""
    try:
        options = read_options(given)
    except OptionError:  # the first call raises it, where Dynamo doesn't wrap it
        return Options()
    # A stored trace has no stack traces for a dump to show.
    return Options() if options.dump_dir or torch.compiler.config.force_disable_caches else options


backend = Backend()
