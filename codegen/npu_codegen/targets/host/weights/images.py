"""Keeps a graph's images with their channels adjacent, from its first convolution to its last.

Only convolutions, pools and joins are rewritten. Their results are permuted back as views, and the
loops between them follow the layout of what they read.
"""

from collections.abc import Collection, Mapping

from npu_codegen.analysis.constants import fixed_nodes
from npu_codegen.ir import composites, ops
from npu_codegen.ir.composites import Window
from npu_codegen.ir.graph import Graph, Node, rebuild
from npu_codegen.ir.sizes import Shape, inverse, is_static, nominal, product
from npu_codegen.targets.host.ops import (
    MAX_WINDOW_FLOATS,
    MIN_CHANNELS,
    channelwise,
    dense,
    direct_product,
    packed_product,
)
from npu_codegen.targets.host.weights.integers import quantized_operands
from npu_codegen.targets.host.weights.storage import float_weights
from npu_codegen.targets.host.weights.winograd import transformed_filters

# With fewer filters in a group, most lanes of a vector would be idle.
MIN_GROUP_FILTERS = 4
FEW_FILTERS, MIN_DIRECT_PIXELS = 48, 96
# The pixels that repay packing a layer's filters in each call, and transforming them too.
MANY_PIXELS, MIN_TRANSFORMING_PIXELS = 128, 1024


def channels_last(graph: Graph, frozen: Collection[int], halve: bool, vnni: bool) -> Graph:
    fixed = fixed_nodes(graph, frozen)
    learned = fixed_nodes(graph, [at for at, x in enumerate(graph.inputs) if x.role == "weight"])
    found = [node for node in graph.nodes if node.op == "convolution" and node not in fixed]
    # One convolution in the other layout would cost two transposes, so it is all or none.
    if not all(map(_has_kernel, found)):
        return graph
    # Weights that are packed in each call repay it only where there are depthwise layers, or many
    # pixels that already have this layout, as in training with `torch.channels_last`.
    pays = any(node.inputs[1] in fixed or _is_depthwise(node) for node in found)
    is_given = (
        any(map(_arrives_last, graph.inputs)) and min(map(_pixels, found), default=0) >= MANY_PIXELS
    )
    if not (is_given or (pays and all(node.inputs[1] in learned for node in found))):
        return graph
    images: set[Node] = set()

    def rewritten(old: Node, copy: Node, _: Mapping[Node, Node]) -> Node:
        follows = any(source in images and source.rank == old.rank for source in old.inputs)
        if old in fixed:
            return copy
        if old.op == "expand" and _is_per_channel(old) and old.inputs[0] not in fixed:
            # With channels innermost, inlining would compute it again at every position.
            return ops.expand(dense(copy.inputs[0]), old.shape)
        if old.op == "convolution":
            copy = _as_image(_convolution(copy, old.inputs[1] in fixed, halve, vnni), old.shape)
        elif follows and old.op == "pool" and _has_lanes(old):
            x, window, output = _planar(copy)
            copy = _as_image(channelwise(x, old.attrs["kind"], window, output), old.shape)
        elif follows and old.op == "concat":
            order = _order(old.rank)
            parts = [ops.permute(part, order) for part in copy.inputs]
            copy = ops.permute(ops.concat(parts, order.index(old.attrs["axis"])), inverse(order))
        elif old.op == "reshape" and _spreads_channels(old, images):
            copy = _as_image(ops.permute(copy.inputs[0], _order(old.inputs[0].rank)), old.shape)
        elif old.op == "reshape" and old.inputs[0] in images and _only_adds_or_drops_ones(old):
            pass  # as around a pooling of one axis
        elif not (follows and old.op in ops.POINTWISE | {"slice", "quantize", "dequantize"}):
            return copy
        images.add(old)
        return copy

    return rebuild(graph, rewritten)


def _arrives_last(x: Node) -> bool:
    is_image = x.rank == 4 and x.role != "weight" and 1 not in x.shape[1:]
    return is_image and x.attrs["strides"][1] == 1


def _pixels(node: Node) -> int:
    return nominal(product((node.shape[0], *node.shape[2:])))


def _spreads_channels(merged: Node, images: Collection[Node]) -> bool:
    """Whether it ends a move of an image's channels into its pixels, as a transposed convolution
    makes."""
    (moved,) = merged.inputs
    if moved.op != "permute" or moved.inputs[0].op != "reshape":
        return False
    (image,) = moved.inputs[0].inputs
    return image in images and image.rank == merged.rank and merged.shape[:2] == moved.shape[:2]


def _only_adds_or_drops_ones(reshape: Node) -> bool:
    old, new = (
        (*shape[:2], *(size for size in shape[2:] if size != 1))
        for shape in (reshape.inputs[0].shape, reshape.shape)
    )
    return old == new and reshape.rank > 2


def _is_per_channel(expand: Node) -> bool:
    spatial = (1,) * (expand.rank - 2)
    return expand.rank > 2 and expand.inputs[0].shape[1:] == (expand.shape[1], *spatial)


def _has_lanes(node: Node) -> bool:
    return node.rank <= 4 and is_static(node.shape[1:2]) and node.shape[1] >= MIN_CHANNELS


def _is_depthwise(node: Node) -> bool:
    return node.attrs["groups"] == node.shape[1] == node.inputs[0].shape[1] != 1


def _has_kernel(node: Node) -> bool:
    if not is_static(node.inputs[1].shape):  # the filters' sizes choose the kernel and the layout
        return False
    if (groups := node.attrs["groups"]) == 1:
        return node.rank <= 4
    if _is_depthwise(node):
        return _has_lanes(node)
    return _can_read_in_place(node) and node.shape[1] // groups >= MIN_GROUP_FILTERS


def _can_read_in_place(node: Node) -> bool:
    filters, window = node.inputs[1], node.attrs["window"]
    spans = [(k - 1) * step + 1 for k, step in zip(window.kernel, window.dilation, strict=True)]
    if node.rank > 4 or not is_static((*filters.shape, *spans)):
        return False
    return product((filters.shape[1], *spans)) <= MAX_WINDOW_FLOATS


def _is_faster_in_place(node: Node, is_pointwise: bool) -> bool:
    """Than the matmul's kernel, which copies windows, and takes filters in whole panels."""
    filters, channels = node.inputs[1].shape[:2]
    if not _can_read_in_place(node) or nominal(node.numel) < MIN_DIRECT_PIXELS * filters:
        return False
    if node.inputs[0].op == "cast" and channels >= MIN_CHANNELS:  # halves may have a matrix unit
        return False
    if is_pointwise:
        return filters <= FEW_FILTERS and 0 < filters % 16 <= 8
    return filters <= FEW_FILTERS or channels < MIN_CHANNELS


def _order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _planar(node: Node, x: Node | None = None) -> tuple[Node, Window, Shape]:
    """The input as [batch, height, width, channels], and the window and output in two axes."""
    x = ops.permute(x or node.inputs[0], _order(node.rank))
    window, output = node.attrs["window"], node.shape[2:]
    if node.rank == 4:
        return x, window, output
    flat = Window(
        (1, *window.kernel), (1, *window.stride), (0, *window.padding), (1, *window.dilation)
    )
    return ops.reshape(x, (x.shape[0], 1, *x.shape[1:])), flat, (1, *output)


def _as_image(matrix: Node, shape: Shape) -> Node:
    order = _order(len(shape))
    return ops.permute(ops.reshape(matrix, [shape[axis] for axis in order]), inverse(order))


def _as_matrix(filters: Node) -> Node:
    """[filters, channels, *kernel] as [taps * channels, filters]."""
    moved = ops.permute(filters, [*range(2, filters.rank), 1, 0])
    return ops.reshape(moved, (product(moved.shape[:-1]), moved.shape[-1]))


def _convolution(node: Node, is_fixed: bool, halve: bool, vnni: bool) -> Node:
    source, filters = node.inputs
    if _is_depthwise(node):
        x, window, output = _planar(node)
        return channelwise(x, "product", window, output, dense(_as_matrix(filters)))
    if (groups := node.attrs["groups"]) != 1:
        x, window, output = _planar(node)
        matrices = ops.reshape(
            _as_matrix(filters), (product(filters.shape[1:]), groups, node.shape[1] // groups)
        )
        matrices = ops.permute(matrices, (1, 0, 2))
        points = transformed_filters(x, matrices, window, output) if is_fixed else None
        return direct_product(x, matrices, window, output, points)
    quantized = quantized_operands(source, filters, _as_matrix, vnni) if is_fixed else None
    source, weights = quantized or (source, float_weights(_as_matrix(filters), halve and is_fixed))
    x, window, output = _planar(node, source)
    plain = window.kernel == window.stride == (1, 1) and window.padding == (0, 0)
    is_pointwise = plain and output == x.shape[1:3]
    is_float = weights.format == "Float32"
    may_transform = is_float and (is_fixed or _pixels(node) >= MIN_TRANSFORMING_PIXELS)
    if may_transform and (points := transformed_filters(x, weights.values, window, output)):
        return packed_product(x, weights, window, output, points)
    if is_float and _is_faster_in_place(node, is_pointwise):
        return direct_product(
            x, ops.reshape(weights.values, (1, *weights.values.shape)), window, output
        )
    if not is_pointwise:
        return packed_product(x, weights, window, output)
    rows = ops.reshape(x, (product(x.shape[:3]), x.shape[3]))
    return packed_product(rows, weights) if is_fixed else composites.matmul(rows, weights.values)
