"""What is the same in every call.

A node is fixed if it depends only on frozen weights and plain numbers. It is constant if it depends
on no input at all and NumPy can compute it, for which its sizes must be plain numbers.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import sympy

from npu_codegen.ir.dtypes import HALVES, DType
from npu_codegen.ir.graph import Graph, Node, ancestors
from npu_codegen.ir.sizes import is_static

NUMPY_TYPES: dict[DType, Any] = {
    DType.bool: np.bool_,
    DType.u8: np.uint8,
    DType.i8: np.int8,
    DType.i16: np.int16,
    DType.i32: np.int32,
    DType.i64: np.int64,
    DType.f16: np.float16,
    DType.bf16: np.float32,
    DType.f32: np.float32,
    DType.f64: np.float64,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "abs", "maximum", "minimum", "sqrt", "where")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,  # toward zero
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "cast": np.asarray,
}
FOLDABLE = FUNCTIONS.keys() | {"constant", "full", "iota", "reshape", "permute", "slice", "expand"}
FOLDABLE |= {"integer_weight"}


def _is_repeatable(node: Node) -> bool:
    """Whether `node` has the same value whenever its operands do."""
    if node.op in ("input", "custom") or node.attrs.get("random") or "graphs" in node.attrs:
        return False
    return is_static(node.shape) and not any(map(has_symbols, node.attrs.values()))


def has_symbols(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(has_symbols, value))
    if hasattr(value, "__dataclass_fields__"):
        return any(map(has_symbols, vars(value).values()))
    return isinstance(value, sympy.Basic) and bool(value.free_symbols)


def fixed_nodes(
    graph: Graph, frozen: Collection[int] = (), accepts: Callable[[Node], bool] = _is_repeatable
) -> set[Node]:
    """The inputs at the positions `frozen`, and the accepted nodes that need no others."""
    fixed = {graph.inputs[position] for position in frozen}
    for node in graph.nodes:
        if fixed.issuperset(node.inputs) and accepts(node):
            fixed.add(node)
    return fixed


def find_constants(graph: Graph) -> set[Node]:
    return fixed_nodes(graph, accepts=lambda node: node.op in FOLDABLE)


def is_constant(node: Node) -> bool:
    """`find_constants` for a node that is in no Graph yet. It is quick to say no."""
    seen, pending = set(), [node]
    while pending:
        last = pending.pop()
        if last.op not in FOLDABLE:
            return False
        if last not in seen:
            seen.add(last)
            pending += last.inputs
    return True


def value_of(node: Node) -> np.ndarray:
    """The value of a constant node. Views and broadcasts of weights copy nothing."""
    values: dict[Node, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for part in ancestors([node]):
            value = _evaluate(part, [values[source] for source in part.inputs])
            values[part] = np.broadcast_to(value, part.shape)
    return values[node]


def compact(array: np.ndarray) -> np.ndarray:
    """`array` with size 1 on the axes along which it is broadcast."""
    return array[(*(slice(None) if stride else slice(0, 1) for stride in array.strides), ...)]


def scalar_of(node: Node) -> float | None:
    """The one number that `node` is a broadcast of, if it is."""
    while node.op in ("expand", "reshape"):
        node = node.inputs[0]
    if (node.op == "full" or node.numel == 1) and is_constant(node):
        return compact(value_of(node)).item()
    return None


def _evaluate(node: Node, operands: list[np.ndarray]) -> np.ndarray:
    attrs, dtype = node.attrs, NUMPY_TYPES[node.dtype]
    match node.op:
        case "constant" if node.dtype is DType.bf16:
            bits = np.frombuffer(attrs["blob"].data, np.uint16).astype(np.uint32) << 16
            return bits.view(np.float32).reshape(node.shape)
        case "constant":
            return np.frombuffer(attrs["blob"].data, dtype).reshape(node.shape)
        case "integer_weight":
            return attrs["weight"].floats()
        case "full":
            return np.asarray(attrs["value"]).astype(dtype)
        case "iota":
            return np.arange(node.shape[0], dtype=dtype)
        case "reshape":
            return operands[0].reshape(node.shape)
        case "permute":
            return operands[0].transpose(attrs["order"])
        case "expand":
            return operands[0]
        case "slice":
            axis = attrs["axis"]
            tail = operands[0][(*[slice(None)] * axis, slice(attrs["start"], None, attrs["step"]))]
            return tail[(*[slice(None)] * axis, slice(node.shape[axis]))]
        case "cast" if node.inputs[0].dtype in HALVES and node.dtype is DType.f32:
            return operands[0]  # exact, so a large weight need not be copied
    widened = (
        np.asarray(compact(operand), NUMPY_TYPES[source.dtype])
        for operand, source in zip(operands, node.inputs, strict=True)
    )
    return np.asarray(FUNCTIONS[node.op](*widened)).astype(dtype, copy=False)
