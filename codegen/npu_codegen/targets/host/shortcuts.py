"""Hand-written kernels that are tried before ATen's. Each gives exactly ATen's result, or else
returns false at run time, and then ATen's kernel runs."""

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.ir.loops import Affine
from npu_codegen.ir.sizes import Size, dense_strides, product
from npu_codegen.targets.host.expressions import Pointers, literal, size_code, start_of


def render_shortcut(kernel: Kernel, pointers: Pointers) -> list[str]:
    render = SHORTCUTS.get((kernel.attrs["name"], kernel.attrs["overload"]))
    views = [*kernel.operands, *kernel.results.values()]
    call = render and kernel.results and all(map(_is_row_major, views)) and render(kernel, pointers)
    return [f"if ({call}) return;"] if call else []


def _is_row_major(view: View) -> bool:
    return view.address.strides == Affine.of(view.shape, dense_strides(view.shape)).strides


def _mask(kernel: Kernel, pointers: Pointers) -> str | None:
    mask, probability = kernel.results[0], kernel.attrs["arguments"][1].value
    is_probability = isinstance(probability, float) and 0 <= probability <= 1
    if mask.buffer.dtype is not DType.bool or not is_probability:
        return None
    fields = literal(probability, DType.f64), size_code(product(mask.shape))
    return f"aten::draw_mask({', '.join(fields)}, {start_of(mask, pointers)})"


def _along_rows(kernel: Kernel, pointers: Pointers, dim: int, *more: Size) -> str | None:
    """The arguments of a kernel that gives the values and the indices of rows of float32."""
    (x,) = kernel.operands
    if x.buffer.dtype is not DType.f32 or not x.shape or dim not in (-1, len(x.shape) - 1):
        return None
    sizes = map(size_code, (product(x.shape[:-1]), x.shape[-1], *more))
    results = (kernel.results.get(index) for index in range(2))
    targets = (start_of(view, pointers) if view else "nullptr" for view in results)
    return ", ".join(("context", start_of(x, pointers), *sizes, *targets))


def _top(kernel: Kernel, pointers: Pointers) -> str | None:
    _, count, dim, largest, is_sorted = (argument.value for argument in kernel.attrs["arguments"])
    fields = _along_rows(kernel, pointers, dim, count)
    return f"top_without_ties<{int(largest)}, f32>({fields})" if fields and is_sorted else None


def _sort(kernel: Kernel, pointers: Pointers) -> str | None:
    """Unless it is to be stable, only ATen knows the order of its indices of equal elements."""
    _, *stable, dim, descending = (argument.value for argument in kernel.attrs["arguments"])
    if 1 in kernel.results and not (stable and stable[0] and stable[0].value):
        return None
    fields = _along_rows(kernel, pointers, dim)
    return fields and f"sort_by_digits<{int(descending)}>({fields})"


SHORTCUTS = {
    ("aten::bernoulli", "p"): _mask,
    ("aten::topk", ""): _top,
    ("aten::sort", ""): _sort,
    ("aten::sort", "stable"): _sort,
}
