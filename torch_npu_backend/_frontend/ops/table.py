"""The one table of ops. A rule is both the check and the lowering: it may raise `Unsupported`.

A rule takes the `Call`, then the op's arguments in schema order with defaults filled in; it may
leave out trailing ones. Tensors arrive as nodes, and symbolic integers as sizes. It returns a node,
or a sequence with None for each result that it can't give. Results are cast to the op's dtypes.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx
from torch._ops import OpOverload

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import COMPLEX, FLOATS, HALVES, DType, arithmetic_type, limits
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.sizes import Shape
from torch_npu_backend._frontend.nodes import TORCH_DTYPES
from torch_npu_backend._frontend.symbols import Sizes

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Call:
    op: OpOverload
    traced: fx.Node  # for the few ops whose meaning depends on strides
    results: list[TensorType | None]
    sizes: Sizes

    @property
    def type(self) -> TensorType:
        return next(result for result in self.results if result)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def shape_of(self, index: int) -> Shape:
        result = self.results[index]
        return result.shape if result else ()


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    arguments: int | None  # how many it takes; None for all
    runtime_scalars: bool  # whether a number that changes between calls may arrive as a 0-d node
    moves: bool  # whether it only moves elements, and so takes complex ones too


RULES: dict[str, Rule] = {}


def rule_name(op: OpOverload) -> str:
    return str(op).removeprefix("aten.").removesuffix(".default")


def lowers(
    *names: str, runtime_scalars: bool = False, moves: bool = False
) -> Callable[[Function], Function]:
    """Register a rule for ATen overloads, named like "add.Tensor" or "relu"."""

    def register(function: Function) -> Function:
        code = function.__code__
        count = None if code.co_flags & inspect.CO_VARARGS else code.co_argcount - 1
        RULES.update(dict.fromkeys(names, Rule(function, count, runtime_scalars, moves)))
        return function

    return register


def rearranges(*names: str) -> Callable[[Function], Function]:
    return lowers(*names, moves=True)


def elementwise(
    *names: str,
    floats: bool = False,
    bools: bool = False,
    promotes_bools: bool = True,
    numbers: str = "exact",
) -> Callable[[Function], Function]:
    """Register a function of operands that have been promoted as eager promotes them.

    Each tensor and number arrives as a node of the result's type, or of float32 for halves.
    With `floats` it takes no other type. Few ops take booleans; those that do say `bools`.
    Most take one beside another type; subtraction, without `promotes_bools`, doesn't.
    `numbers` is what eager does with a scalar: it may keep it "exact" for halves, use it "rounded"
    to them, or also refuse one that is not "fitting" the dtype.
    """

    def register(function: Function) -> Function:
        def lower(call: Call, *arguments: Any) -> Node:
            if floats:
                require_floats(call.type, *(x for x in arguments if isinstance(x, Node)))
            given_bool = any(isinstance(x, Node) and x.dtype is DType.bool for x in arguments)
            if (call.dtype is DType.bool and not bools) or (given_bool and not promotes_bools):
                raise Unsupported("it doesn't take booleans")
            if numbers == "fitting":
                arguments = tuple(fitting(argument, call.dtype) for argument in arguments)
            operands = [promoted(argument, call.dtype) for argument in arguments]
            if numbers != "exact":
                operands = [_rounded(operand, call.dtype) for operand in operands]
            return function(*operands)

        lowers(*names, runtime_scalars=True)(lower)
        return function

    return register


def primitive(op: str, *names: str, numbers: str = "exact") -> None:
    """Register overloads that are the pointwise primitive `op`."""
    elementwise(*names, bools=True, numbers=numbers)(functools.partial(ops.pointwise, op))


def promoted(value: Any, dtype: DType) -> Any:
    """`value` ready for arithmetic whose operands are of `dtype`."""
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, Node):
        return ops.full((), value, arithmetic_type(dtype))
    # A scalar isn't rounded to a half on its way to float32.
    return ops.cast(ops.cast(value, dtype) if value.rank else value, arithmetic_type(dtype))


def _rounded(value: Any, dtype: DType) -> Any:
    if not isinstance(value, Node) or dtype not in HALVES or value.rank:
        return value
    if isinstance(number := value.attrs.get("value"), float):
        half = torch.tensor(number, dtype=torch.float32, device="cpu").to(TORCH_DTYPES[dtype])
        return ops.full((), half.item(), value.dtype)
    return widened(ops.cast(value, dtype))


def fitting(value: Any, dtype: DType) -> Any:
    """`value`, unless it is a number that `dtype` can't hold. Eager then decides."""
    if not isinstance(value, int | float) or dtype is DType.bool:
        return value
    if dtype in FLOATS or dtype in COMPLEX:
        fits = not math.isfinite(value) or abs(value) <= torch.finfo(TORCH_DTYPES[dtype]).max
    else:
        fits = limits(dtype)[0] <= value <= limits(dtype)[1]
    if not fits:
        raise Unsupported(f"{value} is out of range for {dtype}")
    return value


def widened(x: Node) -> Node:
    return ops.cast(x, arithmetic_type(x.dtype))


def require_floats(*operands: Node | TensorType) -> None:
    for operand in operands:
        if operand.dtype not in FLOATS:
            raise Unsupported(f"{operand.dtype} is not a floating-point type")


def require_same_dtype(*operands: Node | None) -> None:
    if len({operand.dtype for operand in operands if operand}) > 1:
        raise Unsupported("the operands' dtypes differ")


def axis_of(dim: int, x: Node | TensorType) -> int:
    return dim % max(1, len(x.shape))


def axes_of(dims: Sequence[int] | int | None, x: Node) -> list[int]:
    """The axes that a reduction names: none means all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted({dim % x.rank for dim in listed}) if x.rank else []


def at_least_1d(x: Node) -> Node:
    return x if x.rank else ops.reshape(x, (1,))


def per_channel(values: Node, rank: int) -> Node:
    """`values` laid along axis 1 of a tensor of `rank` axes."""
    return ops.reshape(values, (values.numel, *[1] * (rank - 2)))
