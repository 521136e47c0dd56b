"""A call of one of ATen's kernels, through `native/bridge.h`."""

from npu_codegen.formats.cpp import string_literal
from npu_codegen.ir.composites import Argument
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.targets.host.expressions import Pointers, literal, size_code, size_list, start_of
from npu_codegen.targets.host.shortcuts import render_shortcut

ATEN_DTYPES = {
    **{DType.bool: "bool", DType.u8: "uint8", DType.i8: "int8", DType.i16: "int16"},
    **{DType.i32: "int32", DType.i64: "int64", DType.f16: "float16", DType.bf16: "bfloat16"},
    **{
        DType.f32: "float32",
        DType.f64: "float64",
        DType.c64: "complex64",
        DType.c128: "complex128",
    },
}


def render_library_call(kernel: Kernel, pointers: Pointers) -> list[str]:
    lines = render_shortcut(kernel, pointers)

    def tensor(view: View) -> str:
        name = f"layout{len(lines)}"
        # An axis of size 1 has stride 0 here, which some of ATen's kernels take for an overlap.
        strides = [
            1 if n == 1 else s for n, s in zip(view.shape, view.address.strides, strict=True)
        ]
        lines.append(f"const i64 {name}[] = {size_list((len(view.shape), *view.shape, *strides))};")
        return f"aten::tensor({start_of(view, pointers)}, {_dtype(view.buffer.dtype)}, {name})"

    def encode(argument: Argument) -> str:
        kind, value = argument.kind, argument.value
        if kind == "tensor":
            return tensor(kernel.operands[value])
        if kind == "some":
            return f"aten::some({encode(value)})"
        if kind == "list":
            items, name = ", ".join([*map(encode, value), "0"]), f"items{len(lines)}"
            lines.append(f"const u64 {name}[] = {{{items}}};")
            return f"aten::list({name}, {len(value)})"
        if kind == "float":
            return f"aten::real({literal(value, DType.f64)})"
        if kind == "string":
            return f"aten::string({string_literal(value)}, {len(value.encode())})"
        if kind == "dtype":
            return f"u64({_dtype(value)})"
        return (
            "0" if kind == "none" else f"u64({size_code(int(value) if kind == 'bool' else value)})"
        )

    attrs = kernel.attrs
    stack = ", ".join(encode(argument) for argument in attrs["arguments"])
    lines.append(f"u64 stack[{max(len(attrs['arguments']), attrs['results'])}] = {{{stack}}};")
    names = f"{string_literal(attrs['name'])}, {string_literal(attrs['overload'])}"
    lines.append(f"if (!aten::call(context, {names}, stack)) return;")
    for index in range(attrs["results"]):
        target = tensor(kernel.results[index]) if index in kernel.results else "0"
        lines.append(f"aten::take(context, stack[{index}], {target});")
    return lines


def _dtype(dtype: DType) -> str:
    return f'aten::dtype("aoti_torch_dtype_{ATEN_DTYPES[dtype]}")'
