"""For the tools that call a model, and must leave it as it was."""

import contextlib
import functools
import logging
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_npu_backend._api.quantization.layers import QuantizedLayer

CONTAINERS = (dict, list, set, deque)
NOT_STATE = (type, types.ModuleType, types.FunctionType, logging.Logger, str, int, float)


@contextlib.contextmanager
def keeping_state(*roots: Any) -> Iterator[Callable[[Tensor], None]]:
    """Undoes what a call does to the objects under `roots`, such as a model and its arguments.

    Parameters are too large to copy in case. Give one to the function that this yields, before
    it is written to.
    """
    found = list(_reachable(roots))
    containers = [(x, _members(x)) for x in found if isinstance(x, CONTAINERS)]
    contents: dict[Tensor, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        if tensor not in contents and tensor.layout == torch.strided and not tensor.is_meta:
            contents[tensor] = tensor.detach().clone()

    integers = {x.weight_integers for x in found if isinstance(x, QuantizedLayer)}
    for x in found:
        if type(x) is Tensor and x not in integers:
            keep(x)
    try:
        yield keep
    finally:
        for container, members in containers:
            _refill(container, members)
        for tensor, before in reversed(contents.items()):  # of two views, the older copy wins
            if not _is_same(tensor, before):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    (tensor if tensor.shape == before.shape else tensor.resize_as_(before)).copy_(
                        before
                    )


def _reachable(roots: tuple[Any, ...]) -> Iterator[Any]:
    pending, seen = [inner for root in roots for inner in _behind(root)], set()
    for value in pending:  # it grows as it is walked
        if id(value) in seen or isinstance(value, NOT_STATE):
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, (*CONTAINERS, tuple)):
            pending += _members(value)
        if not isinstance(value, Tensor) and type(getattr(value, "__dict__", None)) is dict:
            pending.append(vars(value))


def _behind(root: Any) -> list[Any]:
    """A function's state is in what it is bound to, closes over, or names."""
    if isinstance(root, functools.partial):
        return [*_behind(root.func), root.args, root.keywords]
    if isinstance(root, types.MethodType):
        return [root.__self__]
    if not isinstance(root, types.FunctionType):
        return [root]
    named = [root.__globals__.get(name) for name in root.__code__.co_names]
    found = [x for x in named if isinstance(x, nn.Module | Tensor)]
    for cell in root.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            found.append(cell.cell_contents)
    return found


def _members(container: Any) -> list[Any]:
    """A dict's keys and values, in turn."""
    if isinstance(container, dict):
        return [member for pair in container.items() for member in pair]
    return list(container)


def _refill(container: Any, members: list[Any]) -> None:
    if list(map(id, _members(container))) == list(map(id, members)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(members[::2], members[1::2], strict=True):
            container[key] = value
    else:
        container.update(members) if isinstance(container, set) else container.extend(members)


def _is_same(tensor: Tensor, before: Tensor) -> bool:
    """A needless write would make a frozen weight be checked again, or fail on an expanded one."""
    if torch.equal(tensor, before):
        return True
    alike = tensor.shape == before.shape
    return alike and bool(((tensor == before) | (tensor.isnan() & before.isnan())).all())
