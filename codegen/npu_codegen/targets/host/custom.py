"""A call of a user's kernel, on DLPack tensors."""

from npu_codegen.ir.dtypes import DType, item_bytes
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.ir.sizes import dense_strides
from npu_codegen.targets.host.expressions import Pointers, size_list, start_of

# DLPack's type codes, by the letters of our names.
TYPE_CODES = {"i": 0, "u": 1, "f": 2, "bf": 4, "c": 5, "b": 6}


def render_custom_call(kernel: Kernel, pointers: Pointers) -> list[str]:
    *inputs, function = kernel.operands
    lines: list[str] = []

    def tensor(view: View) -> str:
        name, rank = f"layout{len(lines)}", len(view.shape)
        lines.append(f"i64 {name}[] = {size_list((*view.shape, *dense_strides(view.shape), 0))};")
        type = f"{_code(view.buffer.dtype)}, {8 * item_bytes(view.buffer.dtype)}"
        return f"dlpack({start_of(view, pointers)}, {type}, {rank}, {name})"

    ins = [tensor(view) for view in inputs]
    outs = [tensor(view) for _, view in sorted(kernel.results.items())]
    return [
        *lines,
        f"DlTensor in[] = {{{', '.join([*ins, '{}'])}}}, out[] = {{{', '.join(outs)}}};",
        f"call_custom(context, {pointers[function.buffer]}, in, out);",
    ]


def _code(dtype: DType) -> int:
    return TYPE_CODES[dtype.rstrip("0123456789")]
