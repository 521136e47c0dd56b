"""Calls of the hand-written kernels of `native/packed.h`."""

import math

from npu_codegen.ir.dtypes import item_bytes
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.ir.sizes import Size, canonical
from npu_codegen.targets.host.expressions import Pointers, size_code, size_list, start_of

CHANNELWISE = {"maximum": "channelwise_max", "sum": "channelwise_sum"}


def render_pack(kernel: Kernel, pointers: Pointers) -> list[str]:
    (source,), target = kernel.operands, start_of(kernel.results[0], pointers)
    fields = start_of(source, pointers), *map(size_list, (source.shape, source.address.strides))
    return [f"pack(context, k{kernel.attrs['format']}, {{{', '.join(fields)}}}, {target});"]


def packed_product_call(kernel: Kernel, pointers: Pointers) -> list[str]:
    attrs, (x, packed, *rest) = kernel.attrs, kernel.operands
    extras = {name: _floats(v, pointers) for name, v in zip(attrs["extras"], rest, strict=False)}
    per_word = 4 // item_bytes(x.buffer.dtype)
    _, rows, columns = kernel.nests[0].shape
    fields = [
        f"k{attrs['format']}",
        *map(size_code, (attrs["depth"] // per_word, columns)),
        start_of(packed, pointers),
        size_code(attrs["group"]),
        *(extras.get(name, "nullptr") for name in ("scales", "zeros")),
    ]
    weights = f"const Weights weights{{{', '.join(fields)}}};"
    if not attrs["window"]:
        sizes = f"{size_code(rows)}, {size_code(_words(x.address.strides[0], per_word))}"
        operands = f"{start_of(x, pointers)}, {sizes}, weights"
        return [weights, f"{attrs['function']}(context, {operands}, epilogue);"]
    filler = f"*({start_of(rest[-1], pointers)})" if attrs["filled"] else "0"
    lines = [weights, _image(kernel, pointers, per_word, filler)]
    if attrs["format"] == "Int16Points":
        return [*lines, "packed_integer_winograd(context, image, weights, epilogue);"]
    if not attrs["points"]:
        return [*lines, "packed_convolution(context, image, weights, epilogue);"]
    return [*lines, _winograd_call(attrs["points"], 1, extras["transformed"])]


def _winograd_call(points: int, groups: int, transformed: str) -> str:
    squares = f"{math.isqrt(points) - 2}, {transformed}"
    return f"packed_winograd(context, image, {groups}, weights, {squares}, epilogue);"


def direct_product_call(kernel: Kernel, pointers: Pointers) -> list[str]:
    (x, packed, *transformed), groups = kernel.operands, kernel.attrs["groups"]
    sizes = f"{size_code(kernel.attrs['depth'])}, {size_code(kernel.nests[0].shape[2] // groups)}"
    channels = f"{size_code(x.address.strides[3])}, {groups}"
    call = f"packed_direct(context, image, {channels}, weights, epilogue);"
    if transformed:
        call = _winograd_call(kernel.attrs["points"], groups, _floats(transformed[0], pointers))
    return [
        f"const Weights weights{{kFloat32, {sizes}, {start_of(packed, pointers)}}};",
        _image(kernel, pointers),
        call,
    ]


def channelwise_call(kernel: Kernel, pointers: Pointers) -> list[str]:
    weight = "".join(f"{start_of(view, pointers)}, " for view in kernel.operands[1:])
    name = CHANNELWISE.get(kernel.attrs["kind"], "channelwise_product")
    return [_image(kernel, pointers), f"{name}(context, image, {weight}epilogue);"]


def _floats(view: View, pointers: Pointers) -> str:
    return f"reinterpret_cast<const f32*>({start_of(view, pointers)})"


def _words(size: Size, per_word: int) -> Size:
    return size // per_word if isinstance(size, int) else canonical(size / per_word)


def _image(kernel: Kernel, pointers: Pointers, per_word: int = 1, filler: str = "0") -> str:
    x, window = kernel.operands[0], kernel.attrs["window"]
    strides = tuple(_words(stride, per_word) for stride in x.address.strides[:3])
    sizes = x.shape[0], _words(x.shape[3], per_word), strides[0]
    pairs = [x.shape[1:3], strides[1:], kernel.attrs["output"]]
    pairs += [window.kernel, window.stride, window.padding, window.dilation]
    fields = [_floats(x, pointers), *map(size_code, sizes), *map(size_list, pairs), filler]
    return f"const Image image{{{', '.join(fields)}}};"
