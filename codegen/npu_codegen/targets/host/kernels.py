"""A kernel as the body of `void kernel(Context& context, void* const* arguments)`."""

from collections.abc import Sequence

import sympy

from npu_codegen.ir.kernels import Kernel
from npu_codegen.targets.host.copies import render_copy
from npu_codegen.targets.host.custom import render_custom_call
from npu_codegen.targets.host.library import render_library_call
from npu_codegen.targets.host.nests import render_nest
from npu_codegen.targets.host.packed import render_pack
from npu_codegen.targets.host.scatters import render_scatter
from npu_codegen.targets.host.sequences import SEQUENCE_OPS, render_sequence
from npu_codegen.targets.host.tiled import render_attention, render_attention_backward, render_tiled


def render_kernel(kernel: Kernel, symbols: Sequence[sympy.Symbol]) -> str:
    pointers = {buffer: f"p{index}" for index, buffer in enumerate(kernel.buffers())}
    prelude = [
        f"{buffer.dtype}* const {name} = static_cast<{buffer.dtype}*>(arguments[{index}]);"
        for index, (buffer, name) in enumerate(pointers.items())
    ]
    prelude += declare_sizes(symbols, "context.sizes")
    if kernel.op == "loops":
        # A nest names its own buffers alone, or a concat of n parts would take n * n lines.
        body = []
        for nest in kernel.nests:
            used = {expr.buffer for expr in nest.expressions()}
            own = [line for line, b in zip(prelude, pointers, strict=False) if b in used]
            if copy := render_copy(nest, pointers):
                body += ["{", *own, *copy, "}"]
            else:
                render = render_scatter if nest.scatters else render_nest
                body += render(nest, pointers, own + prelude[len(pointers) :])
        return indent(prelude[len(pointers) :] + body)
    if kernel.op == "library":
        body = render_library_call(kernel, pointers)
    elif kernel.op == "custom":
        body = render_custom_call(kernel, pointers)
    elif kernel.op == "pack":
        body = render_pack(kernel, pointers)
    elif kernel.op in SEQUENCE_OPS:
        body = render_sequence(kernel, pointers)
    elif kernel.op == "attention":
        body = render_attention(kernel, pointers)
    elif kernel.op == "attention_backward":
        body = render_attention_backward(kernel, pointers)
    else:
        body = render_tiled(kernel, pointers, prelude)
    return indent(prelude + body)


def declare_sizes(symbols: Sequence[sympy.Symbol], array: str) -> list[str]:
    return [f"const i64 {symbol} = {array}[{index}];" for index, symbol in enumerate(symbols)]


def indent(lines: Sequence[str]) -> str:
    """Indent by the braces, for those who read the dumped source."""
    depth, indented = 1, []
    for line in lines:
        depth -= line.startswith("}")
        indented.append("  " * depth + line)
        depth += line.endswith("{")
    return "\n".join(indented)
