"""Rewrites what the NPU lacks, or gets wrong, into what it has."""

import math
from collections.abc import Callable

from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, rewrite
from npu_codegen.ir.ops import cast, pointwise, where
from npu_codegen.ir.sizes import Shape, inverse, product
from npu_codegen.passes.constants import is_constant, scalar_of, value_of
from npu_codegen.render.onnx.integer_layers import find_integer_layers
from npu_codegen.render.onnx.patterns import find_patterns
from npu_codegen.render.onnx.ranges import LARGEST_HALF, MASKED, MASKED_INFINITELY
from npu_codegen.render.onnx.support import LOWEST_EXPONENT, finds_masked_rows


def legalize(graph: Graph) -> Graph:
    def replace(node: Node) -> Node:
        if is_constant(node):
            return node
        return next(filter(None, (rule(node) for rule in RULES)), node)

    return rewrite(find_patterns(find_integer_layers(graph)), replace)


def _clamp(x: Node, low: float, high: float) -> Node:
    return pointwise("minimum", pointwise("maximum", x, low), high)


def _exp(x: Node) -> Node:
    """The NPU's gives NaN for -100, and 0 for 100. exp(12) overflows, and so gets noticed."""
    return pointwise("exp", _clamp(x, LOWEST_EXPONENT, 12))


def _log(x: Node, base: int | None = None) -> Node:
    """The NPU's gives about -8 for 0 and below."""
    natural = pointwise("log", x)
    return where(x > 0, natural * (1 / math.log(base)) if base else natural, -LARGEST_HALF)


def _gelu(x: Node) -> Node:
    """relu(x) - |x| * Phi(-|x|), with a cubic fitted to log(2 * Phi): within 3e-4 below zero.

    The NPU's Gelu is a table that is five times further off there, and more after a matmul, always
    to the same side. Deep models add that up. The tanh form differs from GELU by less than it does.
    """
    shape, x = x.shape, ops.reshape(x, _tiled(x.shape))
    size = pointwise("minimum", pointwise("abs", x), 6)
    tail = pointwise("exp", size * (size * (size * -0.01866 - 0.34001) - 0.78971))
    return ops.reshape(pointwise("maximum", x, 0) - tail * size * 0.5, shape)


def _tiled(shape: Shape) -> Shape:
    """A shape for a long run of elementwise ops. The NPU works on whole tiles of an image's height,
    width and channels. It takes a matrix for an image of height 1, whose tiles are mostly padding.
    """
    if len(shape) not in (2, 3):
        return shape
    rows, channels = product(shape[:-1]), shape[-1]
    if rows % 4 == 0:
        return (1, rows // 4, 4, channels)
    return (1, rows, 8, channels // 8) if channels % 256 == 0 else shape


def _unfused(op: str) -> Callable[[Node], Node]:
    """The vendor's compiler merges an activation into the matmul before it, as a coarse table.
    A clamp that changes no result keeps them apart."""
    return lambda x: pointwise(op, pointwise("maximum", x, LOWEST_EXPONENT))


def _erf(x: Node) -> Node:
    """Within 4e-4, which is float16's own spacing near 1."""
    x = _clamp(x, -4, 4)
    return pointwise("tanh", x * (x * x * 0.10278 + 1.12838))


FORMULAS: dict[str, Callable[[Node], Node]] = {
    "exp": _exp,
    "exp2": lambda x: _exp(x * math.log(2)),
    "expm1": lambda x: _exp(x) - 1,
    "log": _log,
    "log2": lambda x: _log(x, 2),
    "log10": lambda x: _log(x, 10),
    "log1p": lambda x: _log(x + 1),
    "atan": lambda x: pointwise("atan", _clamp(x, -1e4, 1e4)),  # NaN from 32800
    "trunc": lambda x: where(x < 0, pointwise("ceil", x), pointwise("floor", x)),
    "tanh": _unfused("tanh"),
    "sigmoid": _unfused("sigmoid"),
    "gelu": _gelu,
    "gelu_tanh": _gelu,
    "erf": _erf,
    "erfc": lambda x: 1 - _erf(x),
}


def use_formula(node: Node) -> Node | None:
    if node.op == "neg" and node.dtype not in FLOATS:
        return 0 - node.inputs[0]
    return FORMULAS[node.op](node.inputs[0]) if node.op in FORMULAS else None


def use_logic(node: Node) -> Node | None:
    """Booleans can be combined and moved, but not compared, selected or reduced."""
    if node.dtype is not DType.bool or not node.inputs:
        return None
    x = node.inputs[0]
    match node.op:
        case "add" | "maximum":
            return x | node.inputs[1]
        case "mul" | "minimum":
            return x & node.inputs[1]
        case "where":
            return (x & node.inputs[1]) | (_not(x) & node.inputs[2])
        case "cast":  # the NPU's own cast makes negative numbers false
            return _compare("ne", x, ops.full(x.shape, 0, x.dtype))
        case "reduce":
            kind = "maximum" if node.attrs["kind"] in ("sum", "maximum") else "minimum"
            return ops.reduce(cast(x, DType.i32), kind, node.attrs["axes"]) > 0
        case "xor" if scalar_of(node.inputs[1]):
            return _not(x)
        case _ if finds_masked_rows(node):
            return _not(_exceeds(x, (MASKED + MASKED_INFINITELY) / 2))
        case op if op in ops.COMPARISONS:
            return _compare(op, x, node.inputs[1])
    return None


def _not(x: Node) -> Node:
    return Node("not", (x,), x.type)


def _compare(op: str, a: Node, b: Node) -> Node:
    dtype = DType.f32 if a.dtype in FLOATS else DType.i32 if a.dtype is DType.bool else a.dtype
    a, b = cast(a, dtype), cast(b, dtype)
    return _not(pointwise("eq", a, b)) if op == "ne" else pointwise(op, a, b)


def _exceeds(largest: Node, level: float) -> Node:
    """A comparison that knows how masks are clamped."""
    test = largest > level
    return Node(test.op, test.inputs, test.type, {"of_mask": True})


def split_attention(node: Node) -> Node | None:
    if node.op != "result":
        return None
    attention = node.inputs[0]
    query, key, value, *masks = attention.inputs
    batch, heads, length, depth = query.shape
    groups, keys = key.shape[1:3]
    mask = ops.unexpanded(masks[0]) if masks else None
    if attention.attrs["causal"]:
        grid = (1, 1, length, keys)
        visible = ops.positions(grid, 3) <= ops.positions(grid, 2)
        mask = where(visible, mask or ops.full((), 0, query.dtype), -math.inf)

    # In eager, a row that is all -inf gives zeros, and in one that is all finfo.min the scores are
    # rounded away. Clamped masks would do neither.
    largest = ops.reduce(mask, "maximum", [3]) if mask and masks else None
    scale = ops.full((), attention.attrs["scale"], query.dtype)
    query = query * (where(_exceeds(largest, MASKED / 2), scale, 0) if largest else scale)

    # The heads that share a key become rows of one product, so keys are never repeated.
    rows = (batch, groups, heads // groups * length)
    scores = composites.matmul(ops.reshape(query, (*rows, depth)), ops.permute(key, (0, 1, 3, 2)))
    scores = ops.reshape(scores, (batch, heads, length, keys))
    weights = composites.softmax(scores + mask if mask else scores, 3)
    output = ops.reshape(composites.matmul(ops.reshape(weights, (*rows, keys)), value), node.shape)
    if largest is None:
        return output
    return output * cast(_exceeds(largest, (MASKED + MASKED_INFINITELY) / 2), output.dtype)


def normalize_last_axis(node: Node) -> Node | None:
    """Norms and softmax work on the last axis of at most four."""
    if node.op not in composites.ROW_OPS:
        return None
    (x, *parameters), axes = node.inputs, list(node.attrs["axes"])
    if axes == [x.rank - 1] and 2 <= x.rank <= 4:
        return None
    order = [axis for axis in range(x.rank) if axis not in axes] + axes
    moved, width = ops.permute(x, order), product(x.shape[axis] for axis in axes)
    rows = ops.reshape(moved, (x.numel // width, width))
    inputs = (rows, *(ops.reshape(parameter, (width,)) for parameter in parameters))
    result = Node(node.op, inputs, rows.type, node.attrs | {"axes": (1,)})
    return ops.permute(ops.reshape(result, moved.shape), inverse(order))


def check_constant_index(node: Node) -> Node | None:
    """A constant index that is in range needs no check when the model runs."""
    if node.op != "check_index" or not is_constant(index := node.inputs[0]):
        return None
    values, size = value_of(index), node.attrs["size"]
    if values.min() < (-size if node.attrs["wrap"] else 0) or values.max() >= size:
        return None
    return where(index < 0, index + size, index)


def index_one_axis(node: Node) -> Node | None:
    """Several indices become one, into their axes merged."""
    if node.op not in ("gather", "scatter"):
        return None
    x, axis = node.inputs[0], node.attrs["axis"]
    indices = node.inputs[1 if node.op == "gather" else 2 :]
    end = axis + len(indices)
    index = ops.flat_index(indices, x.shape[axis:end])
    before, size, after = map(product, (x.shape[:axis], x.shape[axis:end], x.shape[end:]))
    if node.op == "gather":
        merged = ops.reshape(x, (size, after) if before == 1 else (before, size, after))
        return ops.reshape(ops.gather(merged, [index], merged.rank - 2), node.shape)

    def index_first(tensor: Node, count: int) -> Node:
        moved = ops.permute(ops.reshape(tensor, (before, count, after)), (1, 0, 2))
        rows = ops.reshape(moved, (count, before * after))
        return cast(rows, DType.i32) if x.dtype is DType.bool else rows

    rows = ops.scatter(index_first(x, size), [index], 0, index_first(node.inputs[1], index.numel))
    rows = rows > 0 if x.dtype is DType.bool else rows
    return ops.reshape(ops.permute(ops.reshape(rows, (size, before, after)), (1, 0, 2)), x.shape)


RULES: list[Callable[[Node], Node | None]] = [
    split_attention,
    normalize_last_axis,
    check_constant_index,
    index_one_axis,
    use_formula,
    use_logic,
]
