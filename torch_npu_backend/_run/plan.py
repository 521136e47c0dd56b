"""The order of things in one call. `torch.compile` runs a plan, and `export` stores it."""

from dataclasses import dataclass

import torch

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.layout import Layout
from torch_npu_backend._run.expressions import Call, Expr, Values, evaluate, function_name

VIEWS = {
    *("aten.view.default", "aten._unsafe_view.default", "aten.alias.default"),
    *("aten.permute.default", "aten.transpose.int", "aten.t.default", "aten.expand.default"),
    *("aten.squeeze.dim", "aten.squeeze.dims", "aten.unsqueeze.default"),
    *("aten.select.int", "aten.slice.Tensor"),
}
COPIES = {"aten.clone.default", "aten.copy_.default", "aten.scalar_tensor.default"}


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: list[Expr]
    strides: list[Expr]

    def layout(self, symbols: Values) -> Layout:
        shape, strides = evaluate(self.shape, symbols), evaluate(self.strides, symbols)
        return Layout(tuple(map(int, shape)), tuple(map(int, strides)), self.dtype)


@dataclass(frozen=True)
class Compute:
    """A step that gives `value` a name."""

    name: str
    value: Expr
    fallback: Origin | None = None  # the user's op, if it left the device. A profile shows it


class Size(Compute):
    """Arithmetic on the sizes of the plan's inputs."""


class View(Compute):
    """One of `VIEWS`: the same memory, with another shape, strides and offset."""


class Copy(Compute):
    """One of `COPIES`: moves a tensor's values, or a number, into a tensor."""


class Aten(Compute):
    """The escape to PyTorch, for all else. A plan that isn't stored may call any function."""


def step_kind(call: Call) -> type[View | Copy | Aten]:
    name = function_name(call.function)
    return View if name in VIEWS else Copy if name in COPIES else Aten


@dataclass(frozen=True)
class InputCheck:
    """An input of a launch that PyTorch computes, so that it may differ from its trace."""

    position: int
    spec: TensorSpec
    maker: str  # the op that computes it, and where


@dataclass(frozen=True)
class Launch:
    """A step that runs a region's program on fresh outputs."""

    # A package's program, or None if there is nothing to compute. A plan that isn't stored has
    # the number of the region here, and chooses a program and its `sizes` for each call.
    program: int | None
    sizes: list[Expr]  # the value of each of the program's size symbols
    symbols: list[str]  # those that `sizes`, `checks` and `outputs` read
    inputs: list[Expr]
    checks: list[InputCheck]
    outputs: dict[str, TensorSpec]
    source: str  # the user's line at which the region starts
    # The region's ops, for a machine that can't build the CPU program of an NPU's package.
    in_pytorch: list[Size | View | Copy | Aten] | None = None
    bad_index_hint: str = ""  # what to tell the user of the caches that it writes to


@dataclass(frozen=True)
class Weight:
    """A view of one of a package's stored tensors."""

    tensor: str
    dtype: torch.dtype
    shape: list[int]
    strides: list[int]
    offset: int


def input_name(position: int) -> str:
    return f"input{position}"


@dataclass(frozen=True)
class Plan:
    inputs: list[str]
    weights: dict[str, Weight]  # those that are not among the inputs
    steps: list[Launch | Size | View | Copy | Aten]
    results: Expr
