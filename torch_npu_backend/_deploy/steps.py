"""A plan as the body of a C++ function, which calls the `Run` of native/run.h."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from npu_codegen.errors import Unsupported
from npu_codegen.formats.cpp import Tables, braces, string_literal
from torch_npu_backend._deploy.values import (
    Names,
    integer_code,
    meaning_of,
    number_code,
    number_type,
    sizes_code,
    type_code,
)
from torch_npu_backend._run.arguments import Signature
from torch_npu_backend._run.expressions import (
    Call,
    Expr,
    Ref,
    format_size,
    function_name,
    symbols_in,
)
from torch_npu_backend._run.plan import Launch, Plan, Size, TensorSpec, Weight

# The axes of each memory format, from the outermost in.
ORDERS = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}


WeightNumbers = Mapping[tuple[Any, ...], int]  # by `weight_key`


@dataclass(frozen=True)
class Numbering:
    """A call's values are the weights of all plans, then its inputs, then what its steps make."""

    weights: WeightNumbers
    ports: Mapping[int, int]  # the C interface's position for each of the signature's inputs

    def input(self, position: int) -> int:
        return len(self.weights) + self.ports[position]


def weight_key(weight: Weight) -> tuple[Any, ...]:
    return weight.tensor, weight.dtype, (*weight.shape,), (*weight.strides,), weight.offset


def is_output(result: Expr) -> bool:
    """None and text have no tensor."""
    return isinstance(result, Ref | Call | int | float)


def _symbol_names(signature: Signature) -> dict[str, str]:
    return {name: f"run.symbol({at})" for at, name in enumerate(signature.symbols)}


def binding_lines(signature: Signature, numbering: Numbering) -> list[str]:
    """What `Signature.bind` does."""
    names, lines = _symbol_names(signature), []
    for position, port in numbering.ports.items():
        entry = signature.inputs[position]
        if entry.tensor:
            layout = _layout_code(entry.tensor, names)
            lines.append(f"run[{numbering.input(position)}] = run.input({port}, {layout});")
        else:
            lines.append(f"run.require_integer({port}, {integer_code(entry.value, names)});")
    for condition in signature.conditions:
        meanings = (f"{s} is {meaning_of(signature, s)}" for s in sorted(symbols_in(condition)))
        text = string_literal(f"{format_size(condition)}, where {' and '.join(meanings)}")
        lines.append(f"run.require({number_code(condition, names)}, {text});")
    return lines


def _layout_code(spec: TensorSpec, names: Names) -> str:
    return f"{sizes_code(spec.shape, names)}, {sizes_code(spec.strides, names)}"


class PlanWriter:
    """`lines` hold only names that are made up here, and use `value_count` values."""

    def __init__(
        self, plan: Plan, signature: Signature, numbering: Numbering, tables: Tables
    ) -> None:
        self.lines: list[str] = []
        self.value_count = len(numbering.weights) + len(numbering.ports)
        self._tables, self._numbers = tables, _symbol_names(signature)
        self._values = {name: numbering.weights[weight_key(w)] for name, w in plan.weights.items()}
        self._number_types: dict[str, torch.dtype] = {}
        for position, entry in enumerate(signature.inputs):
            if entry.tensor:
                self._values[entry.name] = numbering.input(position)
            elif is_output(entry.value):
                self._name_number(entry.name, entry.value)
        for step in plan.steps:
            if isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, Size):
                self._name_number(step.name, step.value)
            else:
                self._values[step.name] = self._define(self._call(step.value))
        for at, result in enumerate(filter(is_output, plan.results)):
            self.lines.append(f"run.result({at}, {self._result(result)});")

    def _name_number(self, name: str, value: Expr) -> None:
        self._numbers[name] = number_code(value, self._numbers)
        self._number_types[name] = number_type(value)

    def _define(self, code: str) -> int:
        self.lines.append(f"run[{self.value_count}] = {code};")
        self.value_count += 1
        return self.value_count - 1

    def _value(self, expr: Expr) -> int:
        if isinstance(expr, Ref) and expr.name in self._values:
            return self._values[expr.name]
        name = function_name(expr.function) if isinstance(expr, Call) else "one of its values"
        raise Unsupported(f"only PyTorch can compute {name}")

    def _result(self, result: Expr) -> str:
        if isinstance(result, Ref) and result.name in self._values:
            return f"run[{self._value(result)}]"
        named = self._number_types.get(result.name) if isinstance(result, Ref) else None
        return self._scalar(named or number_type(result), result)

    def _scalar(self, dtype: torch.dtype, value: Expr) -> str:
        return f"run.scalar({type_code(dtype)}, {number_code(value, self._numbers)})"

    def _launch(self, step: Launch) -> None:
        names, tensors = self._numbers, list(map(self._value, step.inputs))
        for check in step.checks:
            strides = sizes_code(check.spec.strides, names)
            code = f"run.conform(run[{tensors[check.position]}], {strides})"
            tensors[check.position] = self._define(code)
        for name, spec in step.outputs.items():
            code = f"run.fresh({type_code(spec.dtype)}, {_layout_code(spec, names)})"
            self._values[name] = self._define(code)
            tensors.append(self._values[name])
        if step.program is None:
            return
        texts = map(string_literal, (step.source, step.bad_index_hint))
        row = braces(step.program, self._tables.add("int", tensors), len(step.inputs), *texts)
        sizes = braces(*(integer_code(size, names) for size in step.sizes))
        self.lines.append(f"run.launch(*{self._tables.add('Launch', [row])}, {sizes});")

    def _call(self, call: Call) -> str:
        """One of the plan's `VIEWS` or `COPIES`."""
        op, given = str(function_name(call.function)).split(".")[1], arguments_of(call)
        if op == "scalar_tensor":
            return self._scalar(given["dtype"] or torch.float32, given["s"])
        x = f"run[{self._value(given['self'])}]"

        def integer(name: str, default: int = 0) -> str:
            return integer_code(default if given[name] is None else given[name], self._numbers)

        def sizes(name: str) -> str:
            listed = given[name] if isinstance(given[name], list) else [given[name]]
            return sizes_code(listed, self._numbers)

        match op:
            case "alias":
                return x
            case "view" | "_unsafe_view":
                return f"view({x}, {sizes('size')})"
            case "expand":
                return f"expand({x}, {sizes('size')})"
            case "permute":
                return f"permute({x}, {sizes('dims')})"
            case "t":
                return f"transpose({x}, 0, 1)"
            case "transpose":
                return f"transpose({x}, {integer('dim0')}, {integer('dim1')})"
            case "squeeze":
                return f"squeeze({x}, {sizes('dim')})"
            case "unsqueeze":
                return f"unsqueeze({x}, {integer('dim')})"
            case "select":
                return f"select({x}, {integer('dim')}, {integer('index')})"
            case "slice":
                ends = f"{integer('start')}, {integer('end', 2**63)}"
                return f"slice({x}, {integer('dim')}, {ends}, {integer('step')})"
            case "diagonal":
                return f"diagonal({x}, {integer('offset')}, {integer('dim1')}, {integer('dim2')})"
            case "unfold":
                return f"unfold({x}, {integer('dimension')}, {integer('size')}, {integer('step')})"
            case "copy_":
                return f"run.assign({x}, run[{self._value(given['src'])}])"
            case "clone":
                return _clone_code(x, given["memory_format"])
        raise Unsupported(f"only PyTorch can compute {op}")


def arguments_of(call: Call) -> dict[str, Expr]:
    """Those of an ATen op, by name, with its defaults."""
    op: Any = call.function
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), call.args, strict=False))
    return {p.name: p.default_value for p in parameters} | given | dict(call.kwargs)


def _clone_code(x: str, memory_format: torch.memory_format | None) -> str:
    if memory_format in (None, torch.preserve_format):
        return f"run.clone({x}, strides_like({x}))"
    if not (order := ORDERS.get(memory_format)):
        return f"run.clone({x}, dense_strides({x}.shape))"
    moved, back = f"permute({x}, {braces(*order)})", braces(*map(order.index, range(len(order))))
    return f"permute(run.clone({moved}, dense_strides({moved}.shape)), {back})"
