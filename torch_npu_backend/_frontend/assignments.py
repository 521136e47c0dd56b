"""A model may keep state by assignment, as in `self.cache = new`. `torch.export` records that only
for the buffers of the outermost module, and forgets the rest."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_npu_backend._base.torch_private import fake_tensor, pytree


@dataclass(frozen=True)
class Attribute:
    owner: torch.nn.Module
    name: str
    tensor: torch.Tensor

    @property
    def is_buffer(self) -> bool:
        return self.name in self.owner._buffers


@contextlib.contextmanager
def keeping_assignments(root: torch.nn.Module) -> Iterator[dict[str, Attribute]]:
    """While `root` is traced, a call of it ends by copying into each buffer what was assigned to
    it. The result collects the attributes that were replaced, and can't be copied into."""
    real, calls = _attributes(root), []
    lost: dict[str, Attribute] = {}

    def start(*_: Any) -> None:
        calls.append(_attributes(root))  # tracing has put tensors of its own there

    def finish(module: Any, args: Any, result: Any) -> Any:
        before, after = calls.pop(), _attributes(root)
        writes = []
        for path in () if calls else real:
            old, new = before[path], after.get(path)
            if new and new.tensor is old.tensor:
                continue
            if new and old.is_buffer and _is_like(old.tensor, new.tensor):
                writes.append((old, new.tensor.clone()))  # it may be another one's old value
            else:
                lost[path] = real[path]
        if not writes:
            return result
        changing = {id(old.tensor) for old, _ in writes}
        result = pytree.tree_map_only(
            torch.Tensor, lambda x: x.clone() if changing & {id(x), id(x._base)} else x, result
        )
        for old, value in writes:
            if old.owner is root:
                setattr(root, old.name, value)
            else:
                old.tensor.copy_(value)
        return result

    # A function may call modules that are not under `root`. Tracing would leave its fakes in them.
    inside = {id(vars(module)) for module in root.modules()}
    outside: dict[str, Attribute] = {}

    def assigned(owner: torch.nn.Module, name: str) -> None:
        old = owner._buffers.get(name, vars(owner).get(name))
        if isinstance(old, torch.Tensor) and id(vars(owner)) not in inside:
            path = f"<{type(owner).__name__} at {id(owner):#x}>.{name}"
            lost[path] = outside.setdefault(path, Attribute(owner, name, old))

    def set_attribute(owner: torch.nn.Module, name: str, value: Any) -> None:
        if calls and isinstance(value, torch.Tensor) and fake_tensor.is_fake(value):
            assigned(owner, name)
        plain_set(owner, name, value)

    def register_buffer(owner: torch.nn.Module, name: str, value: Any) -> None:
        if calls and fake_tensor.is_fake(value):
            assigned(owner, name)

    plain_set = torch.nn.Module.__setattr__

    with (
        root.register_forward_pre_hook(start, prepend=True),
        root.register_forward_hook(finish),
        torch.nn.modules.module.register_module_buffer_registration_hook(register_buffer),
        mock.patch.object(torch.nn.Module, "__setattr__", set_attribute),
    ):
        try:
            yield lost
        finally:
            for old in outside.values():
                (old.owner._buffers if old.is_buffer else vars(old.owner))[old.name] = old.tensor


def _attributes(root: torch.nn.Module) -> dict[str, Attribute]:
    return {
        f"{path}.{name}".lstrip("."): Attribute(module, name, value)
        for path, module in root.named_modules()
        for name, value in (*module._buffers.items(), *vars(module).items())
        if isinstance(value, torch.Tensor)
    }


def _is_like(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (
        a.dtype == b.dtype
        and a.dim() == b.dim()
        and statically_known_true(sym_eq(a.shape, b.shape))
    )
