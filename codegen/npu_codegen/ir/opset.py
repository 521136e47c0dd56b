"""The ops that a device has, by the kind of type that they work on."""

from collections.abc import Set
from dataclasses import dataclass

from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import COMPARISONS

# NPUs hold these in wider types or saturate them, where PyTorch's arithmetic wraps around.
NARROW_INTEGERS = frozenset({DType.u8, DType.i8, DType.i16})
UP_TO_FLOAT32 = frozenset(DType) - {DType.f64, DType.c64, DType.c128}


@dataclass(frozen=True, kw_only=True)
class OpSet:
    """Ops are named as `op_of` names them. Constants need none: they are computed beforehand."""

    dtypes: Set[DType] = UP_TO_FLOAT32
    on_all: Set[str]
    on_floats: Set[str]
    on_integers: Set[str] = frozenset()
    on_narrow_integers: Set[str] = frozenset()
    on_booleans: Set[str] = frozenset()
    booleans_as: DType = DType.f32  # the numbers that stand in for booleans in an op that has none

    def has(self, op: str, dtype: DType) -> bool:
        if dtype in FLOATS:
            own = self.on_floats
        elif dtype is DType.bool:
            own = self.on_booleans
        else:
            own = self.on_narrow_integers if dtype in NARROW_INTEGERS else self.on_integers
        return dtype in self.dtypes and (op in own or op in self.on_all)


def op_of(node: Node) -> tuple[str, DType]:
    """The op that `node` needs, and its type. A form that devices often lack has its own name."""
    match node.op:
        case "reduce" if node.attrs["kind"] == "prod":
            return "product", node.dtype
        case "scatter" if node.attrs["add"]:
            return "scatter_add", node.dtype
        case "pool" if set(node.attrs["window"].dilation) != {1}:
            return "dilated_pool", node.dtype
        case "top_k":
            return "top_k", node.inputs[0].dtype
        case "result" if node.attrs["index"]:
            return "later_result", node.dtype
    return node.op, node.inputs[0].dtype if node.op in COMPARISONS else node.dtype
