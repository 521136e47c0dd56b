"""The stored trace of an inference graph, and finding it in the cache."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import sympy
import torch
from torch import fx

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.carrying import offer
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.options import Options
from torch_npu_backend._frontend.capture import AtenGraph, Captured
from torch_npu_backend._frontend.draws import without_last
from torch_npu_backend._frontend.nodes import Stack
from torch_npu_backend._frontend.overlap import guard_overlap
from torch_npu_backend._frontend.shortcut import Wrapping
from torch_npu_backend._frontend.stored.assumptions import Assumptions
from torch_npu_backend._frontend.stored.graphs import read_graph, write_graph
from torch_npu_backend._frontend.stored.keys import module_keys, storage_numbers, trace_key
from torch_npu_backend._frontend.stored.values import Unstorable
from torch_npu_backend._run.runner import Compiled

log = logging.getLogger(__name__)

MAX_VARIANTS = 8  # of one key, which differ in what they assume of the sizes


@dataclass(frozen=True)
class Trace:
    """All that AOTAutograd made of a graph. The ATen graph itself is read only if it is needed."""

    artifact: Artifact
    module_keys: Sequence[str]  # this process's, for the numbers in the artifact

    @property
    def digest(self) -> str:
        return str(self.artifact.manifest["digest"])

    def stacks(self) -> list[Stack]:
        return [
            tuple((self.module_keys[number], path) for number, path in stack)
            for stack in self.artifact.manifest["stacks"]
        ]

    def symbols(self) -> dict[str, sympy.Symbol]:
        stored = self.artifact.manifest["symbols"]
        return {name: sympy.Symbol(name, **facts) for name, facts in stored.items()}

    def graph(self) -> AtenGraph:
        manifest = self.artifact.manifest
        module = read_graph(self.artifact.files, self.stacks(), self.symbols())
        weights = frozenset(manifest["weights"])
        return AtenGraph(module, "inference", weights, manifest["is_all_dynamic"])

    def function(self, compiled: Compiled, original: Callable[..., Any]) -> Callable[..., Any]:
        """What `capture` would have given. `original` takes the calls whose inputs overlap."""
        manifest = self.artifact.manifest
        function = without_last(
            manifest["draws"], Wrapping(**manifest["wrapping"]).around(compiled)
        )
        if not (written := manifest["written"]):
            return function
        apart = [torch.empty(1, device="cpu") if tensor else None for tensor in manifest["tensors"]]
        return guard_overlap(function, original, apart, written, merged=False)


class Lookup:
    """For one graph of Dynamo's. It must be made before anything traces or changes that."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> None:
        self._inputs, self._cache, self._module_keys = inputs, options.cache, module_keys(module)
        self._context = context = torch_private.TracingContext.try_get()
        environment = context and context.fake_mode and context.fake_mode.shape_env
        self._assumptions = Assumptions(environment) if environment else None
        self._input_guards = len(context.guards_context.aotautograd_guards) if context else 0
        self._variant, self.key = 0, None
        trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in inputs)
        if options.cache_dir and self._assumptions and not trains:
            try:
                self.key = trace_key(module, inputs, self._assumptions) + options.cache_version
            except Unstorable as reason:
                log.info("a graph is traced in each process, since %s", reason)

    def find(self) -> Trace | None:
        """A trace whose assumptions hold, and are now guarded. Raises as tracing did, if that had
        Dynamo start again."""
        if not (self.key and self._assumptions):
            return None
        for self._variant in range(MAX_VARIANTS):
            if not (artifact := self._cache.get(self._entry())):
                break
            if floats := artifact.manifest.get("specializes"):
                offer(self._cache, self._entry())
                torch_private.TensorifyState.force_specializations.update(floats)
                raise torch_private.RestartForFloats
            if self._assumptions.hold(added := artifact.manifest["assumptions"]):
                if not self._assumptions.install(added):
                    break
                offer(self._cache, self._entry())
                return Trace(artifact, self._module_keys)
        return None

    def keep_restart(self) -> None:
        """Tracing has found floats that must be constants, and Dynamo will now make them so."""
        floats = sorted(torch_private.TensorifyState.force_specializations)
        if floats:
            self._put(Artifact({"specializes": floats}, {}))

    def keep(self, captured: Captured) -> Trace:
        """Raises `Unstorable`. A trace that has no key isn't cached, but PyTorch may store it."""
        graph, assumptions = captured.graph, self._assumptions
        if graph.role != "inference":
            raise Unstorable("it needs gradients: call it under torch.no_grad()")
        if not (assumptions and captured.wrapping) or self._writes_shared_memory(captured.written):
            raise Unstorable(
                "its inputs or results are tensor subclasses, or share memory that it writes to"
            )
        files, stacks, symbols = write_graph(
            graph.module, assumptions.environment, assumptions.symbols
        )
        numbers = {key: number for number, key in enumerate(self._module_keys)}
        if any(key not in numbers for stack in stacks for key, _ in stack):
            raise Unstorable("it calls modules that Dynamo has not looked into")
        manifest: dict[str, Any] = {
            "stacks": [[(numbers[key], path) for key, path in stack] for stack in stacks],
            "symbols": {symbol.name: symbol.assumptions0 for symbol in symbols},
            "weights": sorted(graph.weights),
            "is_all_dynamic": graph.is_all_dynamic,
            "draws": captured.draws,
            "wrapping": asdict(captured.wrapping),
            "written": list(captured.written),
            "tensors": [isinstance(given, torch.Tensor) for given in self._inputs],
        }
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        manifest["digest"] = cache_key(json.dumps([manifest, hashes], sort_keys=True))
        manifest["assumptions"] = assumptions.added()
        self._put(artifact := Artifact(manifest, files))
        return Trace(artifact, self._module_keys)

    def _writes_shared_memory(self, written: Sequence[int]) -> bool:
        """AOTAutograd then adds guards of its own, on how the inputs overlap."""
        if len(self._context.guards_context.aotautograd_guards) != self._input_guards:
            return True
        numbers = storage_numbers(self._inputs) if written else []
        return any(numbers.count(numbers[position]) > 1 for position in written)

    def _put(self, artifact: Artifact) -> None:
        if self.key:
            self._cache.put(self._entry(), artifact)
            offer(self._cache, self._entry())

    def _entry(self) -> str:
        return cache_key(str(self.key), str(self._variant))
