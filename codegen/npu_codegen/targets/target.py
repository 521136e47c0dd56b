"""What a device can do, as data. The rest of the compiler asks this record, and never a name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.opset import OpSet
from npu_codegen.ir.sizes import Size


@dataclass(frozen=True)
class Limit:
    """The most that a device allows for some setting of an op."""

    op: str
    setting: str  # as a user would call it
    most: int
    values: Callable[[Node], Sequence[Size]]


@dataclass(frozen=True, kw_only=True)
class Target:
    """The defaults describe a CPU: any op, at any size, in the model's own types."""

    ops: OpSet | None = None
    max_rank: int | None = None
    limits: tuple[Limit, ...] = ()
    # The type that it computes all floats in, whatever the model's types are.
    float_type: DType | None = None
    # The schemes of the quantized layers that it runs, such as "w8a8", or None for all.
    schemes: tuple[str, ...] | None = ()

    # Each set of sizes needs a program of its own.
    fixed_sizes: bool = False
    # Weights become constants of its programs, unless the option `freeze` is False.
    bakes_weights: bool = False
    inference_only: bool = False
    # It is costly to enter, so it gets few, large regions. The default device compiles the rest.
    few_regions: bool = False
    # A new program must give PyTorch's answers before it is used.
    needs_trial: bool = False
    # It finds overflow by itself. Otherwise `check_overflow` adds ops that look for inf and NaN.
    finds_overflow: bool = False

    # Of the options that only some devices have a use for, those that it heeds.
    options: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if (self.bakes_weights or self.needs_trial) and not self.fixed_sizes:
            raise ValueError("a target that bakes weights or needs a trial must have fixed sizes")

    @property
    def computes_in_float16(self) -> bool:
        return self.float_type is DType.f16
