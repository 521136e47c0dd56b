"""A model may reach its buffers through plain objects, as it does a cache. `torch.export` looks
only in modules, so it would take such a buffer for a constant, and miss an assignment to it."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch

from torch_npu_backend._base.torch_private import fake_tensor, pytree

Holder = dict[Any, Any] | list[Any]
NOT_DATA = (torch.Tensor, torch.nn.Module, type, types.ModuleType, types.FunctionType)
MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


@contextlib.contextmanager
def tracing_holders(root: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """While `root` is traced, the objects under it hold the tracer's stand-ins for its buffers.
    Afterwards they are as they were, and the result has the tensors whose changes were missed."""
    before = [(path, holder, holder.copy()) for path, holder in _holders(root)]
    held = [
        (f"{path}.{key}", holder, key, value)
        for path, holder, _ in before
        for key, value in _entries(holder).items()
        if isinstance(value, torch.Tensor)
    ]
    buffers = {id(x): (m, name) for m in root.modules() for name, x in m._buffers.items()}
    known = buffers.keys() | set(map(id, root.parameters()))
    # The tracer really runs some writes to a tensor that it doesn't know, such as `count += 1`.
    loose = {
        path: (x, x._version, x.detach().clone())
        for path, _, _, x in held
        if id(x) not in known and not x.is_inference()
    }
    stand_ins: dict[int, Any] = {}
    missed: dict[str, torch.Tensor] = {}

    def start(*_: Any) -> None:
        for _path, holder, key, tensor in held:
            if id(tensor) in buffers:
                module, name = buffers[id(tensor)]
                holder[key] = stand_ins[id(tensor)] = module._buffers[name]

    try:
        with root.register_forward_pre_hook(start, prepend=True):
            yield missed
    finally:
        for path, holder, key, tensor in held:
            if _entries(holder).get(key) is not stand_ins.get(id(tensor), tensor):
                missed[path] = tensor
        for path, (tensor, version, values) in loose.items():
            if tensor._version != version:
                missed[path] = tensor.detach().copy_(values)
        for _, holder, old in before:
            if any(map(_is_traced, pytree.tree_leaves(list(_entries(holder).values())))):
                holder.clear()
                holder.update(old) if isinstance(holder, dict) else holder.extend(old)


def _holders(root: torch.nn.Module) -> Iterator[tuple[str, Holder]]:
    pending = [
        (f"{path}.{name}".lstrip("."), value)
        for path, module in root.named_modules()
        for name, value in vars(module).items()
        if name not in MODULE_FIELDS
    ]
    seen = set()
    for path, value in pending:  # it grows as it is walked
        if isinstance(value, NOT_DATA) or id(value) in seen:
            continue
        seen.add(id(value))
        is_container = isinstance(value, dict | list | tuple)
        holder: Any = value if is_container else getattr(value, "__dict__", ())
        if type(holder) in (dict, list):
            yield path, holder
        pending += [(f"{path}.{key}", member) for key, member in _entries(holder).items()]


def _entries(holder: Any) -> dict[Any, Any]:
    return dict(holder if isinstance(holder, dict) else enumerate(holder))


def _is_traced(value: Any) -> bool:
    is_fake = isinstance(value, torch.Tensor) and fake_tensor.is_fake(value)
    return is_fake or isinstance(value, torch.SymInt)
