"""Some views are calls of ATen in a plan, though they compute nothing. Here they become `View`s."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_npu_backend._deploy.steps import arguments_of
from torch_npu_backend._deploy.values import MAX_RANK
from torch_npu_backend._run.expressions import Call, Expr, Ref, function_name
from torch_npu_backend._run.plan import Aten, View

aten = torch.ops.aten

SEVERAL = ("aten.split.Tensor", "aten.split_with_sizes.default", "aten.unbind.int")


def with_plain_views(steps: Sequence[Any]) -> Iterator[Any]:
    several: dict[str, Call] = {}
    for step in steps:
        op = function_name(step.value.function) if isinstance(step, Aten) else None
        source = step.value.args[0] if op and step.value.args else None
        if op in SEVERAL:
            several[step.name] = step.value
        elif op == "getitem" and isinstance(source, Ref) and source.name in several:
            yield View(step.name, _part(several[source.name], step.value.args[1]))
        elif op == "aten.squeeze.default":
            yield View(step.name, Call(aten.squeeze.dims, [source, list(range(MAX_RANK))]))
        elif op == "aten.detach.default":
            yield View(step.name, Call(aten.alias.default, [source]))
        elif op in ("aten.diagonal.default", "aten.unfold.default"):
            yield View(step.name, step.value)
        else:
            yield step


def _part(call: Call, at: int) -> Call:
    given = arguments_of(call)
    if call.function is aten.unbind.int:
        return Call(aten.select.int, [given["self"], given["dim"], at])
    sizes = given.get("split_sizes") or [given["split_size"]] * (at + 1)
    ends = _total(sizes[:at]), _total(sizes[: at + 1])
    return Call(aten.slice.Tensor, [given["self"], given["dim"], *ends])


def _total(sizes: Sequence[Expr]) -> Expr:
    if all(isinstance(size, int) for size in sizes):
        return sum(sizes)
    return functools.reduce(lambda a, b: Call(operator.add, [a, b]), sizes)
