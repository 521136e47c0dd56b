"""The containers around a model's arguments and results, kept without the model's source."""

import dataclasses
import functools
import sys
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.torch_private import pytree
from torch_npu_backend._run.expressions import Json


class Record(OrderedDict[str, Any]):
    """Stands in for a dataclass whose module is not imported. Like transformers' `ModelOutput`, it
    is read by key, attribute or position, and fields that are None are attributes only."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}, only {', '.join(self)}")
        return self[name]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


pytree.register_pytree_node(
    Record,
    lambda record: (list(record.values()), list(record)),
    lambda values, keys: Record(zip(keys, values, strict=True)),
    serialized_type_name="torch_npu_backend.Record",
)


def describe(spec: Any) -> Json:
    """A PyTorch `TreeSpec` as JSON. Leaves are null."""
    if spec.is_leaf():
        return None
    kind, context, items = spec.type, spec.context, [describe(child) for child in spec.children()]
    if kind in (tuple, list):
        return {"type": kind.__name__, "items": items}
    if kind in (dict, OrderedDict, defaultdict):
        keys = list(context[1] if kind is defaultdict else context)
        if odd := [key for key in keys if type(key) not in (str, int, bool)]:
            raise UnsupportedError(
                f"a package's dicts have strings or ints as keys, not {odd[0]!r}"
            )
        return {"type": "dict", "keys": keys, "items": items}
    kind = context if kind is namedtuple else kind
    named = {"class": [kind.__module__, kind.__qualname__], "items": items}
    if issubclass(kind, tuple) and hasattr(kind, "__match_args__"):
        return {"type": "namedtuple", "keys": list(kind.__match_args__), **named}
    if dataclasses.is_dataclass(kind):
        # transformers lists the fields that are set, and PyTorch lists those and the others.
        keys = list(context[0] if context and isinstance(context[0], list) else context or ())
        fields = [field.name for field in dataclasses.fields(kind)]
        if len(keys) == len(items) and all(key in fields for key in keys):
            unset = [name for name in fields if name not in keys]
            return {"type": "record", "keys": keys, "unset": unset, **named}
    raise UnsupportedError(
        f"a package can't take or return a {kind.__qualname__}: "
        "use tuples, lists, dicts, named tuples or dataclasses"
    )


def leaf_names(tree: Json, name: str) -> Iterator[str]:
    if tree is None:
        yield name
        return
    for key, item in zip(_keys(tree), tree["items"], strict=True):
        yield from leaf_names(item, _child_name(tree, name, key))


def flatten(tree: Json, value: Any, name: str) -> Iterator[Any]:
    """The leaves of the argument `name`, which must have the form of `tree`."""
    if tree is None:
        yield value
        return
    keys = _keys(tree)
    given: Any
    if tree["type"] in ("tuple", "list", "namedtuple"):
        given = dict(enumerate(value)) if isinstance(value, tuple | list) else None
        wanted, fits = f"a {tree['type']} of {len(keys)}", list(range(len(keys)))
    else:
        wanted, fits = f"a {tree['type']} with the keys {keys}", keys
        given = dict(value) if isinstance(value, Mapping) else _fields(value)
    if given is None or given.keys() != set(fits):
        found = "" if given is None else f" with {list(given)}"
        found = f" of {len(value)}" if isinstance(value, tuple | list) else found
        raise TypeError(f"argument {name!r} must be {wanted}, not a {type(value).__name__}{found}")
    for key, place, item in zip(keys, fits, tree["items"], strict=True):
        yield from flatten(item, given[place], _child_name(tree, name, key))


def unflatten(tree: Json, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    items = [unflatten(item, leaves) for item in tree["items"]]
    if tree["type"] in ("tuple", "list"):
        return tuple(items) if tree["type"] == "tuple" else items
    fields = dict(zip(tree["keys"], items, strict=True))
    if tree["type"] == "dict":
        return fields
    own = _imported(*tree["class"])
    if tree["type"] == "namedtuple":
        if getattr(own, "__match_args__", None) != tuple(fields) or not issubclass(own, tuple):
            own = _named_tuple(tree["class"][1].rpartition(".")[2], tuple(fields))
        return getattr(own, "_make", own)(items)  # PyTorch's own take one sequence
    unset = dict.fromkeys(tree["unset"])
    if isinstance(own, type) and dataclasses.is_dataclass(own):
        accepted = {field.name for field in dataclasses.fields(own) if field.init}
        if accepted == {*fields, *unset}:
            return own(**fields, **unset)
    record = Record(fields)
    vars(record).update(unset)
    return record


def _keys(tree: Json) -> list[Any]:
    return tree.get("keys") or list(range(len(tree["items"])))


def _child_name(tree: Json, name: str, key: Any) -> str:
    return f"{name}.{key}" if "class" in tree else f"{name}[{key!r}]"


def _fields(value: Any) -> dict[str, Any] | None:
    if not dataclasses.is_dataclass(value):
        return None
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {name: item for name, item in fields.items() if item is not None}


def _imported(module: str, name: str) -> Any:
    """The class itself, if the caller already has its module. A package imports nothing."""
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Callable[..., Any]:
    return namedtuple(name, fields, rename=True)
