"""Dataclasses as JSON, by the types of their fields. Reading checks every one."""

import dataclasses
import functools
import typing
from types import NoneType, UnionType
from typing import Annotated, Any

import torch

from torch_npu_backend._run.expressions import Json, decode, encode, torch_constant


def to_json(kind: Any, value: Any) -> Json:
    """`value`, whose type is `kind`. Where that leaves a choice of classes, "kind" names one."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return encode(value)
    if origin is list:
        return [to_json(members[0], item) for item in value]
    if origin is dict:
        return {key: to_json(members[1], item) for key, item in value.items()}
    if origin is UnionType and value is not None:
        if NoneType in members:
            return to_json(members[0], value)
        return {"kind": type(value).__name__.lower()} | to_json(type(value), value)
    if dataclasses.is_dataclass(value):
        return {name: to_json(field, getattr(value, name)) for name, field in _fields(kind)}
    return encode(value)["dtype"] if kind is torch.dtype else value


def from_json(kind: Any, data: Json) -> Any:
    """Raises `KeyError` or `TypeError` if `data` is not a `kind`."""
    if type(data) is kind or kind is Any or (kind is float and isinstance(data, int)):
        return data
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return decode(data)
    if origin is list:
        return [from_json(members[0], item) for item in from_json(list, data)]
    if origin is dict:
        return {key: from_json(members[1], item) for key, item in from_json(dict, data).items()}
    if origin is UnionType and NoneType in members:
        return None if data is None else from_json(members[0], data)
    if origin is UnionType:
        return from_json({m.__name__.lower(): m for m in members}[data["kind"]], data)
    if kind is torch.dtype:
        return torch_constant("dtype", data)
    if type(data) is not dict or not _fields(kind):
        raise TypeError(f"{data!r:.40} is no {kind.__name__}")
    return kind(**{name: from_json(field, data[name]) for name, field in _fields(kind)})


@functools.cache
def _fields(kind: Any) -> list[tuple[str, Any]]:
    return list(typing.get_type_hints(kind, include_extras=True).items())
