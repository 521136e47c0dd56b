"""Calls of the hand-written kernels of `native/tiled.h`, with their generated epilogues."""

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.ir.loops import Nest, is_plain_load, walk
from npu_codegen.ir.sizes import Shape, Size
from npu_codegen.targets.host.expressions import (
    Pointers,
    Statements,
    address_code,
    literal,
    size_code,
    size_list,
    start_of,
)
from npu_codegen.targets.host.finish import finish_fields
from npu_codegen.targets.host.nests import SIMD
from npu_codegen.targets.host.packed import (
    channelwise_call,
    direct_product_call,
    packed_product_call,
)

ROW_CALLS = {
    "packed_product": packed_product_call,
    "direct_product": direct_product_call,
    "channelwise": channelwise_call,
}


def render_tiled(kernel: Kernel, pointers: Pointers, prelude: list[str]) -> list[str]:
    calls = {
        "matmul": _matmul,
        "window_product": _window_product,
        "sampled_product": _sampled_product,
        **ROW_CALLS,
    }
    call = calls.get(kernel.op, _window)(kernel, pointers)
    return [*_epilogue(kernel, pointers, prelude), *call]


def _epilogue(kernel: Kernel, pointers: Pointers, prelude: list[str]) -> list[str]:
    (nest,) = kernel.nests
    if kernel.op in ROW_CALLS and (fields := finish_fields(nest, pointers)):
        finish = f"const Finish finish{{{', '.join(fields)}}};"
        return [finish, "const Epilogue epilogue = finishing(finish);"]
    address, target = nest.target.address, nest.target.buffer
    assert address and target
    if nest.value.op == "tile" and target.dtype is DType.f32 and address.strides[2] == 1:
        start = start_of(View(target, nest.shape, address), pointers)
        strides = ", ".join(map(size_code, address.strides[:2]))
        rows = f"const Destination rows{{{start}, {strides}}};"
        return [rows, "const Epilogue epilogue{store_tile, &rows};"]
    tiles = {e: ("data[lane]", True) for e in nest.expressions() if e.op == "tile"}
    statements = Statements(pointers, ["n0", "n1", "n2"], 2, tiles)
    statements.store(nest.target, nest.value)
    return [
        "const Frame frame{context, arguments};",
        "const Epilogue epilogue{[](const void* closure, const Tile& tile) {",
        "const auto& [context, arguments] = *static_cast<const Frame*>(closure);",
        *prelude,
        "const i64 n0 = tile.batch, begin = tile.column, count = tile.columns;",
        "for (i64 row = 0; row < tile.rows; ++row) {",
        "const i64 n1 = tile.row + row;",
        "const f32* data = tile.data + row * tile.stride;",
        *(_fetch_next_tile(nest, pointers) if kernel.op in ROW_CALLS else []),
        *statements.hoisted,
        SIMD,
        "for (i64 lane = 0; lane < count; ++lane) {",
        "const i64 n2 = begin + lane;",
        *statements.body,
        "}",
        "}",
        "}, &frame};",
    ]


def _fetch_next_tile(nest: Nest, pointers: Pointers) -> list[str]:
    """A tile's rows are short runs of memory, and the processor would not foresee the next ones."""
    lines = []
    for expr in filter(is_plain_load, walk(nest.target, nest.value)):
        assert expr.buffer and expr.address
        if expr.address.strides[1] != 0 and expr.address.strides[2] == 1:
            at = address_code(expr.address, ["n0", "(n1 + tile.rows)", "begin"])
            lines.append(f"fetch({pointers[expr.buffer]} + {at}, count);")
    return list(dict.fromkeys(lines))


def _padded(sizes: Shape, filler: Size) -> Shape:
    return (filler, filler, *sizes)[-3:]


def _matrix(view: View, pointers: Pointers) -> str:
    strides = ", ".join(map(size_code, _padded(view.address.strides, 0)))
    return f"{{{start_of(view, pointers)}, Element::{view.buffer.dtype}, {strides}}}"


def _matmul(kernel: Kernel, pointers: Pointers) -> list[str]:
    sizes = ", ".join(map(size_code, (*kernel.nests[0].shape, kernel.operands[0].shape[-1])))
    matrices = [_matrix(view, pointers) for view in kernel.operands]
    pairs = ["&kBfloat16Pairs"] * (kernel.operands[0].buffer.dtype is DType.bf16)
    return [f"matmul(context, {{{sizes}, {', '.join(matrices + pairs)}}}, epilogue);"]


def _window_product(kernel: Kernel, pointers: Pointers) -> list[str]:
    rows, windows = kernel.operands
    shape, strides, end = windows.shape, windows.address.strides, 2 + kernel.attrs["positions"]

    def axes(part: slice) -> str:
        sizes, steps = (1, 1, 1, *shape[part])[-4:], (0, 0, 0, *strides[part])[-4:]
        return f"{{{size_list(sizes)}, {size_list(steps)}}}"

    fields = [
        *map(size_code, shape[:2]),
        f"{size_code(rows.shape[1])} / {size_code(shape[1])}",
        _matrix(rows, pointers),
        start_of(windows, pointers),
        *map(size_code, strides[:2]),
        axes(slice(2, end)),
        axes(slice(end, None)),
    ]
    return [f"window_product(context, {{{', '.join(fields)}}}, epilogue);"]


def _sampled_product(kernel: Kernel, pointers: Pointers) -> list[str]:
    sizes = map(size_code, (*kernel.nests[0].shape, kernel.operands[0].shape[2]))
    starts = (start_of(view, pointers) for view in kernel.operands)
    strides = ", ".join(size_list(view.address.strides) for view in kernel.operands)
    return [
        f"sampled_product(context, {{{', '.join([*sizes, *starts])}, {{{strides}}}}}, epilogue);"
    ]


def _window(kernel: Kernel, pointers: Pointers) -> list[str]:
    x, window = kernel.operands[0], kernel.attrs["window"]
    spatial = [
        _padded(x.shape[2:], 1),
        _padded(x.address.strides[2:], 0),
        _padded(kernel.attrs["output"], 1),
        _padded(window.kernel, 1),
        _padded(window.stride, 1),
        _padded(window.padding, 0),
        _padded(window.dilation, 1),
    ]
    fields = [start_of(x, pointers), *map(size_code, x.shape[:2] + x.address.strides[:2])]
    lines = [f"const Window window{{{', '.join(fields + [size_list(s) for s in spatial])}}};"]
    if kernel.op == "pool":
        name = "window_max" if kernel.attrs["kind"] == "maximum" else "window_sum"
        return [*lines, f"{name}(context, window, epilogue);"]
    weight, groups = kernel.operands[1], kernel.attrs["groups"]
    common = f"context, window, {start_of(weight, pointers)}, {size_code(weight.shape[0])}"
    if groups != 1 and weight.shape[1] == 1:
        return [*lines, f"depthwise({common}, epilogue);"]
    return [*lines, f"convolution({common}, {size_code(groups)}, epilogue);"]


def _heads(view: View | None, pointers: Pointers) -> str:
    if view is None:
        return "{}"
    strides, element = size_list(view.address.strides), f"Element::{view.buffer.dtype}"
    return f"{{{start_of(view, pointers)}, {strides}, {element}}}"


def _attention(kernel: Kernel, views: list[View], results: list[View | None], at: Pointers) -> str:
    query, key, value, *mask = views
    batch, head_count, queries, depth = query.shape
    sizes = (batch, head_count, key.shape[1], queries, key.shape[2], depth, value.shape[3])
    tensors = [query, key, value, mask[0] if mask else None, *results]
    fields = [
        *map(size_code, sizes),
        *(_heads(view, at) for view in tensors),
        literal(kernel.attrs["scale"], DType.f32),
        "true" if kernel.attrs["causal"] else "false",
    ]
    return f"{{{', '.join(fields)}}}"


def render_attention(kernel: Kernel, pointers: Pointers) -> list[str]:
    results = [kernel.results.get(index) for index in range(2)]
    return [f"attention(context, {_attention(kernel, kernel.operands, results, pointers)});"]


def render_attention_backward(kernel: Kernel, pointers: Pointers) -> list[str]:
    grad, mean, logsumexp, *views = kernel.operands
    forward = _attention(kernel, views, [None, logsumexp], pointers)
    more = (_heads(view, pointers) for view in (grad, mean, *map(kernel.results.get, range(3))))
    return [f"attention_backward(context, {{{forward}, {', '.join(more)}}});"]
