"""Who reads the result of each layer, found by watching the model run: any model can be run, and
not every one can be traced."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from torch_npu_backend._base.torch_private import TorchDispatchMode, pytree

RELUS = (torch.ops.aten.relu.default, torch.ops.aten.relu_.default)
RELU, OTHER = "relu", "other"

# A module's result, or with True the ReLU of that.
Result = tuple[nn.Module, bool]


class Flow(TorchDispatchMode):
    def __init__(self, modules: Collection[nn.Module]) -> None:
        super().__init__()
        self.readers: dict[Result, set[nn.Module | str]] = defaultdict(set)
        self.sources: dict[nn.Module, set[Result | None]] = defaultdict(set)
        self.borrowed: set[nn.Module] = set()  # those whose weights are read outside any of them
        self._owners = {x: m for m in modules for x in (*m.parameters(), *m.buffers())}
        self._results = WeakTensorKeyDictionary()
        self._depth = 0  # what a watched module does inside is its own reading

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self._depth:
            return result
        source = self._results.get(args[0]) if op in RELUS else None
        self.read((args, kwargs), RELU if source else OTHER)
        if source:
            self._results[result] = source[0], True
        return result

    def read(self, values: Any, reader: nn.Module | str) -> None:
        for value in pytree.tree_leaves(values):
            source = self._results.get(value) if isinstance(value, Tensor) else None
            if isinstance(value, Tensor) and value in self._owners:
                self.borrowed.add(self._owners[value])
            if source:
                self.readers[source].add(reader)
            if isinstance(reader, nn.Module):
                self.sources[reader].add(source)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.read((args, kwargs), module)
        self._depth += 1

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        self._depth -= 1
        if isinstance(result, Tensor):
            self._results[result] = module, False


def watch(runs: Iterator[Any], modules: Collection[nn.Module]) -> Flow:
    """Each step of `runs` calls the model, and gives its result."""
    flow = Flow(modules)
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(flow.enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(flow.leave, prepend=True))
        with flow:
            for result in runs:
                flow.read(result, OTHER)
    return flow
