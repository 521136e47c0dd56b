"""The arguments of a graph's nodes, and expressions of sizes, as JSON that loses nothing."""

import functools
import struct
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx

from torch_npu_backend._base import torch_private
from torch_npu_backend._run.expressions import CONSTANTS, Json, torch_constant

_SYMPY = ("Add", "Mul", "Pow", "Abs", "floor", "ceiling", "And", "Or", "Not")
_RELATIONS = ("Equality", "Unequality", "LessThan", "GreaterThan")


class Unstorable(Exception):
    """Says what keeps a trace out of the cache. The graph is compiled all the same."""


def to_plain(value: Any) -> Json:
    """Values that compare equal but act differently, such as 0, 0.0 and -0.0, stay apart."""
    kind = type(value)
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if value is None or kind in (bool, int, str):
        return value
    if isinstance(value, list):
        return list(map(to_plain, value))
    if kind in (tuple, torch.Size):
        return {"tuple": list(map(to_plain, value))}
    if kind is float:
        return {"float": struct.pack("<d", value).hex()}
    if kind is complex:
        return {"complex": to_plain([value.real, value.imag])}
    if kind is slice:
        return {"slice": to_plain([value.start, value.stop, value.step])}
    if value is Ellipsis:
        return {"ellipsis": None}
    if isinstance(value, dict):
        return {"dict": [to_plain(list(pair)) for pair in value.items()]}
    for tag, constant in {**CONSTANTS, "device": torch.device}.items():
        if kind is constant:
            return {tag: str(value).removeprefix("torch.")}
    raise Unstorable(f"it has an argument of type {kind.__name__}")


def from_plain(data: Json, nodes: Mapping[str, fx.Node]) -> Any:
    if not isinstance(data, dict):
        return [from_plain(item, nodes) for item in data] if isinstance(data, list) else data
    ((tag, content),) = data.items()
    match tag:
        case "node":
            return nodes[content]
        case "float":
            return struct.unpack("<d", bytes.fromhex(content))[0]
        case "tuple":
            return tuple(from_plain(content, nodes))
        case "dict":
            return dict(from_plain(content, nodes))
        case "complex":
            return complex(*from_plain(content, nodes))
        case "slice":
            return slice(*from_plain(content, nodes))
        case "ellipsis":
            return Ellipsis
        case "device":
            return torch.device(content)
    return torch_constant(tag, content)


def to_tree(expr: Any) -> Json:
    """An integer, the name of a symbol, or a list of a class's name and its operands."""
    if isinstance(expr, int | sympy.Integer):
        return int(expr)
    if isinstance(expr, sympy.Symbol):
        return str(expr)
    if isinstance(expr, sympy.Rational):
        return ["Rational", int(expr.p), int(expr.q)]
    if isinstance(expr, sympy.Float):
        return ["Float", float(expr).hex()]
    return [type(expr).__name__, *map(to_tree, expr.args)]


def from_tree(tree: Json, symbols: Mapping[str, sympy.Symbol]) -> Any:
    if not isinstance(tree, list):
        return symbols[tree] if isinstance(tree, str) else sympy.Integer(tree)
    name, *operands = tree
    if name == "Rational":
        return sympy.Rational(*operands)
    if name == "Float":
        return sympy.Float(float.fromhex(*operands))
    if name in ("BooleanTrue", "BooleanFalse"):
        return sympy.true if name == "BooleanTrue" else sympy.false
    return _classes()[name](*(from_tree(item, symbols) for item in operands), evaluate=False)


def exact_tree(expr: Any, symbols: Mapping[str, sympy.Symbol]) -> Json:
    """A tree that is known to give `expr` back."""
    tree = to_tree(expr)
    try:
        if from_tree(tree, symbols) == expr:
            return tree
    except (KeyError, TypeError):
        pass
    raise Unstorable(f"it has the size {expr}, which depends on the data or can't be written down")


@functools.cache
def _classes() -> dict[str, Any]:
    names = (*_SYMPY, *_RELATIONS, "StrictLessThan", "StrictGreaterThan")
    added = vars(torch_private.sympy_functions).values()
    return {name: getattr(sympy, name) for name in names} | {
        kind.__name__: kind
        for kind in added
        if isinstance(kind, type) and issubclass(kind, sympy.Basic)
    }
