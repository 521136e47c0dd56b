"""What a package says of itself. Its JSON has exactly the fields of these classes."""

import dataclasses
import functools
import typing
from collections import Counter
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any

import torch

from torch_npu_backend._base.report import Fallback
from torch_npu_backend._run.arguments import Signature
from torch_npu_backend._run.expressions import Json, decode, encode, torch_constant
from torch_npu_backend._run.plan import Plan

FORMAT = 2
FORWARD = "forward"  # the method that calling the model runs


@dataclass(frozen=True)
class Bucket:
    """The plan for some sizes, and what the report says of it."""

    # The least and the greatest value of each of the signature's symbols, or None for all sizes.
    sizes: list[list[int]] | None
    plan: Plan
    regions: int
    ops: dict[str, int]
    fallbacks: list[Fallback]


@dataclass(frozen=True)
class Trace:
    signature: Signature
    buckets: list[Bucket]


@dataclass(frozen=True)
class Variant:
    """For the calls in which some symbols are too small for a method's general trace."""

    fixed: dict[str, int]  # those symbols, with their values
    trace: Trace | None
    refusal: str | None  # why there is no trace


@dataclass(frozen=True)
class Method:
    general: Trace
    variants: list[Variant]

    def buckets(self) -> list[Bucket]:
        traces = (self.general, *(variant.trace for variant in self.variants))
        return [bucket for trace in traces if trace for bucket in trace.buckets]


@dataclass(frozen=True)
class StoredProgram:
    device: str
    example_sizes: list[int]
    files: dict[str, str]  # the member of the archive that holds each
    constants: dict[str, str]  # more of its files, each of which is the bytes of a stored tensor
    manifest: Json  # the device's own


@dataclass(frozen=True)
class WeightFile:
    path: str  # from the package's folder
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    made_with: dict[str, str]
    device: str
    options: dict[str, Json]  # those that apply on loading
    methods: dict[str, Method]
    programs: list[StoredProgram]
    state: list[str]  # the stored tensors that some method writes to
    zeros: dict[
        str, int
    ]  # those of them that start as zeros are not in a file, and have these bytes
    weight_files: list[WeightFile]

    def plans(self) -> list[Plan]:
        return [bucket.plan for method in self.methods.values() for bucket in method.buckets()]

    def placement(self) -> tuple[int, Counter[str], list[Fallback]]:
        """The regions, ops and fallbacks of one call of each method."""
        firsts = [method.general.buckets[0] for method in self.methods.values()]
        ops: Counter[str] = Counter()
        for bucket in firsts:
            ops.update(bucket.ops)
        return sum(b.regions for b in firsts), ops, [f for b in firsts for f in b.fallbacks]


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
