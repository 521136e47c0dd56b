"""Recognises the commonest epilogues, which `Finish` of `native/tiled.h` describes as data."""

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.loops import Expr, Nest, is_plain_load
from npu_codegen.targets.host.expressions import Pointers, is_plain_number, literal, size_code


def finish_fields(nest: Nest, pointers: Pointers) -> list[str] | None:
    """None unless the epilogue adds a bias, adds a matrix and clamps, or does some of those."""
    if nest.shape[0] != 1 or not _has_adjacent_columns(nest.target):
        return None
    value, high = _without_bound(nest.value, "minimum")
    value, low = _without_bound(value, "maximum")
    terms: list[Expr] = []  # in the order in which they are added
    while value.op == "add" and any(map(_has_adjacent_columns, value.args)):
        term, value = sorted(value.args, key=_has_adjacent_columns, reverse=True)
        terms.insert(0, term)
    if value.op != "tile" or any(term.buffer is nest.target.buffer for term in terms):
        return None
    bias = terms.pop(0) if terms and _rows(terms[0], pointers)[1] == "0" else None
    if len(terms) > 1:
        return None
    return [
        *_rows(nest.target, pointers),
        _rows(bias, pointers)[0],
        *_rows(terms[0] if terms else None, pointers),
        *low,
        *high,
    ]


def _has_adjacent_columns(expr: Expr) -> bool:
    is_floats = is_plain_load(expr) and expr.dtype is DType.f32
    return bool(is_floats and expr.address and expr.address.strides[2] == 1)


def _without_bound(value: Expr, op: str) -> tuple[Expr, list[str]]:
    if value.op == op and is_plain_number(value.args[1]):
        return value.args[0], ["true", literal(value.args[1].value, DType.f32)]
    return value, ["false", "0"]


def _rows(matrix: Expr | None, pointers: Pointers) -> list[str]:
    """Its start, and the stride of its rows."""
    if not (matrix and matrix.buffer and matrix.address):
        return ["nullptr", "0"]
    address = matrix.address
    return [
        f"{pointers[matrix.buffer]} + {size_code(address.offset)}",
        size_code(address.strides[1]),
    ]
