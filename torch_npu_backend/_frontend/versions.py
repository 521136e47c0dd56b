"""A write to a tensor subclass, such as torchao's weights, counts a version on it alone. Graphs
take the tensors inside it, so what was frozen from those would never learn of the write."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakTensorKeyDictionary

_passed_on = WeakTensorKeyDictionary()  # each wrapper's version, when its parts last learned of it


def pass_on_versions(traced: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
    positions = [
        position
        for position, x in enumerate(examples)
        if is_traceable_wrapper_subclass(x)
        and isinstance(x, torch.nn.Parameter)
        and not x.is_inference()
    ]
    last: list[tuple[int, int]] = []

    def run(*arguments: Any) -> Any:
        nonlocal last
        wrappers = list(map(arguments.__getitem__, positions))
        with torch._C.DisableTorchFunctionSubclass():
            stamps = [(id(wrapper), wrapper._version) for wrapper in wrappers]
        if stamps != last:
            for wrapper, (_, version) in zip(wrappers, stamps, strict=True):
                if _passed_on.get(wrapper, 0) != version:
                    _count_write(wrapper)
                    _passed_on[wrapper] = version
            last = stamps
        return traced(*arguments)

    return run if positions else traced


def _count_write(tensor: Any) -> None:
    if not is_traceable_wrapper_subclass(tensor):
        return torch.autograd.graph.increment_version(tensor)
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(part := getattr(tensor, name), torch.Tensor):
            _count_write(part)
