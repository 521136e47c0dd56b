"""The `_foreach_` ops that optimisers use, as one plain op per tensor."""

from collections.abc import Callable
from typing import Any

import torch

from torch_npu_backend._base.torch_private import OpOverload

NAMES = (
    *("add", "sub", "mul", "div", "pow", "lerp", "addcmul", "addcdiv", "clamp_min", "clamp_max"),
    *("neg", "abs", "sign", "sqrt", "rsqrt", "reciprocal", "exp", "log"),
)
# The plain op takes its fourth argument by keyword alone.
KEYWORDS = {"addcmul": "value", "addcdiv": "value"}
# These also take numbers, which the plain op of the same name doesn't.
TWINS = {"maximum": "clamp_min", "minimum": "clamp_max"}


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    table = {}
    for name in (*NAMES, *TWINS):
        packet = getattr(torch.ops.aten, f"_foreach_{name}")
        for overload in packet.overloads():
            op = getattr(packet, overload)
            # That overload packs a number for each tensor into one tensor.
            if not op._schema.is_mutable and not (name in KEYWORDS and overload == "Tensor"):
                table[op] = _each(getattr(torch, TWINS.get(name, name)), KEYWORDS.get(name))
    return table


def _each(function: Callable[..., Any], keyword: str | None) -> Callable[..., Any]:
    def decompose(*arguments: Any, **options: Any) -> list[torch.Tensor]:
        count = next(len(x) for x in arguments if isinstance(x, list | tuple))
        columns = [x if isinstance(x, list | tuple) else [x] * count for x in arguments]
        return [
            function(*row[:3], **options, **({keyword: row[3]} if keyword and row[3:] else {}))
            for row in zip(*columns, strict=True)
        ]

    return decompose
