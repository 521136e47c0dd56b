"""The one table of ops. A rule is both the check and the lowering: it may raise `Unsupported`.

A rule takes the `Call`, then the op's arguments in schema order with defaults filled in; it may
leave out trailing ones. Tensors arrive as nodes, and symbolic integers as sizes. It returns a node,
or a sequence with None for each result that it can't give. Results are cast to the op's dtypes.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import fx

from npu_codegen.errors import Unsupported
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, HALVES, DType, arithmetic_type
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.sizes import Shape, Size
from torch_npu_backend._base.torch_private import OpOverload
from torch_npu_backend._frontend.nodes import TORCH_DTYPES
from torch_npu_backend._frontend.ops.numbers import fitting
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

    def giving(self, type: TensorType) -> "Call":
        """For a rule that uses another on its way."""
        return replace(self, results=[type])


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    arguments: int | None  # how many it takes; None for all
    runtime_scalars: bool  # whether a number that changes between calls may arrive as a 0-d node
    moves: bool  # whether it only moves elements, and so takes complex ones too


RULES: dict[str, Rule] = {}
# For an NPU that refuses an op's rule, or has none: a test of the node, and another rule.
Rewrites = dict[str, tuple[Callable[[fx.Node], bool], Rule]]
REWRITES: Rewrites = {}
# The same for a package's programs for the CPU, in place of ATen's kernels.
STANDALONE: Rewrites = {}
# For a CPU, where it would call ATen: forms that are faster, but that would not suit an NPU.
CPU_FORMS: Rewrites = {}


def rule_name(op: OpOverload) -> str:
    return str(op).removeprefix("aten.").removesuffix(".default")


def lowers(
    *names: str, runtime_scalars: bool = False, moves: bool = False
) -> Callable[[Function], Function]:
    """Register a rule for ATen overloads, named like "add.Tensor" or "relu"."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, _rule(function, runtime_scalars, moves)))
        return function

    return register


def rewrites(
    *names: str, when: Callable[[fx.Node], bool] = lambda _: True, table: Rewrites = REWRITES
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names, (when, _rule(function, False, False))))
        return function

    return register


standalone = functools.partial(rewrites, table=STANDALONE)
on_cpu = functools.partial(rewrites, table=CPU_FORMS)


def rewrite_of(node: fx.Node, table: Rewrites = REWRITES) -> Rule | None:
    found = table.get(rule_name(node.target)) if isinstance(node.target, OpOverload) else None
    return found[1] if found and found[0](node) else None


def _rule(function: Callable[..., Any], runtime_scalars: bool, moves: bool) -> Rule:
    code = function.__code__
    count = None if code.co_flags & inspect.CO_VARARGS else code.co_argcount - 1
    return Rule(function, count, runtime_scalars, moves)


def rearranges(*names: str) -> Callable[[Function], Function]:
    return lowers(*names, moves=True)


def elementwise(
    *names: str,
    floats: bool = False,
    bools: bool = False,
    subtracts: bool = False,
    rounds: bool = False,
) -> Callable[[Function], Function]:
    """Register a function of operands that have been promoted as eager promotes them.

    Each tensor and number arrives as a node of the result's type, or of float32 for halves.
    With `floats` it takes no other type. Few ops take booleans; those that do say `bools`.
    One that `subtracts` takes none beside another type either, and eager negates its `alpha`.
    One that `rounds` holds its numbers in the result's type, even if that is a half.
    """

    def register(function: Function) -> Function:
        def lower(call: Call, *arguments: Any) -> Node:
            if floats:
                require_floats(call.type, *(x for x in arguments if isinstance(x, Node)))
            given_bool = any(isinstance(x, Node) and x.dtype is DType.bool for x in arguments)
            if (call.dtype is DType.bool and not bools) or (given_bool and subtracts):
                raise Unsupported("it doesn't take booleans")
            held = call.dtype if rounds else arithmetic_type(call.dtype)
            operands = [promoted(x, call.dtype) for x in _checked(call, arguments, held, subtracts)]
            if rounds:
                operands = [_rounded(operand, call.dtype) for operand in operands]
            return function(*operands)

        lowers(*names, runtime_scalars=True)(lower)
        return function

    return register


def primitive(op: str, *names: str, rounds: bool = False) -> None:
    """Register overloads that are the pointwise primitive `op`."""
    elementwise(*names, bools=True, rounds=rounds)(functools.partial(ops.pointwise, op))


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


def _checked(call: Call, arguments: Sequence[Any], dtype: DType, subtracts: bool) -> list[Any]:
    """Eager converts an op's settings, such as `alpha` or `min`, and wraps its operands around."""
    checked = list(arguments)
    for at, parameter in enumerate(call.op._schema.arguments):
        is_number = str(parameter.type) in ("number", "Optional[number]")
        if not is_number or parameter.name in ("self", "other"):
            continue
        if not subtracts:
            checked[at] = fitting(arguments[at], dtype)
        elif not isinstance(arguments[at], bool):
            checked[at] = fitting(arguments[at] * -1, dtype) * -1
    return checked


def widened(x: Node) -> Node:
    return ops.cast(x, arithmetic_type(x.dtype))


def require_floats(*operands: Node | TensorType) -> None:
    for operand in operands:
        if operand.dtype not in FLOATS:
            raise Unsupported(f"{operand.dtype} is not a floating-point type")


def require_same_dtype(*operands: Node | None) -> None:
    if len({operand.dtype for operand in operands if operand}) > 1:
        raise Unsupported("the operands' dtypes differ")


def fixed(*sizes: Size) -> list[int]:
    if not all(isinstance(size, int) for size in sizes):
        raise Unsupported("its form for an NPU needs a size to be fixed, and that changes")
    return list(map(int, sizes))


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
