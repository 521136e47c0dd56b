"""What this target's passes add to the IR. `ops.py` makes these ops, and explains them."""

from npu_codegen.ir.composites import Window
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.schemas import require, require_like, schema
from npu_codegen.ir.sizes import Shape, product
from npu_codegen.targets.host.ops import INPUT_TYPES, channelwise, pack


@schema("dense")
def _dense(node: Node, x: Node) -> TensorType:
    return x.type


@schema("pack")
def _pack(node: Node, matrices: Node, *, format: str) -> TensorType:
    require(matrices.rank == 3, "it needs [count, depth, columns]")
    return pack(matrices, format).type


@schema("packed_product")
def _packed_product(
    node: Node,
    x: Node,
    *packed: Node,
    format: str,
    depth: int,
    group: int,
    extras: tuple[str, ...],
    points: int,
    window: Window | None,
    output: Shape,
    filled: bool,
    function: str,
) -> TensorType:
    dtypes = [part.dtype for part in packed]
    require(dtypes == [DType.u8] * (1 + len(extras) + filled), "its weights are not all packed")
    dtype = INPUT_TYPES.get(format, DType.f32)
    channels = depth // product(window.kernel) if window else depth
    require_like(x, dtype, (*x.shape[: 3 if window else 1], channels))
    return TensorType(DType.f32, (product((x.shape[0], *output)), node.shape[1]))


@schema("direct_product")
def _direct_product(
    node: Node,
    x: Node,
    *packed: Node,
    groups: int,
    depth: int,
    points: int,
    window: Window,
    output: Shape,
) -> TensorType:
    require(
        [p.dtype for p in packed] == [DType.u8] * (2 if points else 1),
        "its weights are not all packed",
    )
    require_like(x, DType.f32, (*x.shape[:3], groups * depth // product(window.kernel)))
    return TensorType(DType.f32, (product((x.shape[0], *output)), node.shape[1]))


@schema("sampled_product")
def _sampled_product(node: Node, a: Node, b: Node, picks: Node) -> TensorType:
    require_like(b, DType.f32, (a.shape[0], b.shape[1], a.shape[2]))
    require_like(picks, DType.i64, (*a.shape[:2], picks.shape[2]))
    return TensorType(a.dtype, picks.shape)


@schema("channelwise")
def _channelwise(
    node: Node, x: Node, weight: Node | None = None, *, kind: str, window: Window, output: Shape
) -> TensorType:
    require((kind == "product") == bool(weight), "a product, and only that, has a weight")
    if weight:
        require_like(weight, x.dtype, (product(window.kernel), x.shape[3]))
    return channelwise(x, kind, window, output).type
