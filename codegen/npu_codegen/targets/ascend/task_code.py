"""A Program as C++ for `native/execution.h`: a function for each kernel, and the table of tasks."""

import itertools
from collections.abc import Container
from typing import Any

from npu_codegen.formats.cpp import braces
from npu_codegen.ir.dtypes import DType, item_bytes
from npu_codegen.ir.graph import Graph
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.ir.sizes import extent
from npu_codegen.program.program import Program
from npu_codegen.targets.ascend import signatures
from npu_codegen.targets.ascend.dispatch import padded
from npu_codegen.targets.ascend.signatures import SIGNATURES

ON_CARD = "Port::kOnCard"

DTYPES = {
    DType.bool: "ACL_BOOL",
    DType.u8: "ACL_UINT8",
    DType.i8: "ACL_INT8",
    DType.i16: "ACL_INT16",
    DType.i32: "ACL_INT32",
    DType.i64: "ACL_INT64",
    DType.f16: "ACL_FLOAT16",
    DType.bf16: "ACL_BF16",
    DType.f32: "ACL_FLOAT",
}
SPATIAL_FORMATS = {3: "ACL_FORMAT_NCL", 4: "ACL_FORMAT_NCHW", 5: "ACL_FORMAT_NCDHW"}


def render_launch(kernel: Kernel) -> str:
    """The body of `void launch(Launcher& at)`. It knows its buffers by their positions."""
    positions = {buffer: position for position, buffer in enumerate(kernel.buffers())}
    results = [kernel.results[index] for index in sorted(kernel.results)]
    if kernel.op not in SIGNATURES:
        pointers = (
            braces(positions[view.buffer], view.address.offset * item_bytes(view.buffer.dtype))
            for view in (*kernel.operands, *results)
        )
        return f"  at.launch({kernel.op}, {braces(*pointers)});"

    signature = SIGNATURES[kernel.op]
    views = {signatures.IN: iter(kernel.operands), signatures.OUT: iter(results)}
    arguments = []
    for name, type in signature.parameters.items():
        if name in kernel.attrs:
            code = _setting(kernel.attrs[name], type)
        else:
            view = next(views[signatures.IN if type == signatures.LIST else type])
            code = _tensor(view, positions[view.buffer], signature)
            code = f"at.list({code})" if type == signatures.LIST else code
        arguments.append(f"\n      /* {name} */ {code}")
    return f"  {kernel.op}(at,{','.join(arguments)});"


def _tensor(view: View, position: int, signature: signatures.Signature) -> str:
    shape, strides = view.shape or (1,), list(view.address.strides or (0,))
    dtype, offset = DTYPES[view.buffer.dtype], view.address.offset
    if signature.nibbles and view.buffer.dtype is DType.u8:  # the library counts in elements
        dtype, offset = "ACL_INT4", 2 * offset
        shape, strides = (2 * shape[0], shape[1]), [1, 2 * shape[0]]
    # The library tells dense and transposed tensors by their strides, so even an unused one is set.
    step = 1
    for axis in reversed(range(len(shape))):
        strides[axis] = step if shape[axis] == 1 else strides[axis]
        step = max(1, strides[axis] * shape[axis])
    layout = SPATIAL_FORMATS[len(shape)] if signature.spatial else "ACL_FORMAT_ND"
    fields = [position, dtype, layout, braces(*shape), braces(*strides)]
    return f"at.tensor({', '.join(map(str, fields))}, {offset})"


def _setting(value: Any, type: str) -> str:
    if value is None:
        return "nullptr"
    match type:
        case signatures.INTS:
            return f"at.integers({braces(*value)})"
        case signatures.SCALAR:
            number, dtype = value
            return f"at.scalar({'float' if dtype is DType.f32 else 'int64_t'}({number}))"
        case signatures.DTYPE:
            return DTYPES[value]
        case signatures.TEXT:
            return f'const_cast<char*>("{value}")'
        case signatures.DOUBLE:
            return repr(float(value))
    return str(int(value))


def input_bytes(program: Program, graph: Graph) -> list[int]:
    """What the card needs of each input: nothing, if no task uses it."""
    used = {slot for task in program.tasks for slot in task.arguments}
    return [
        extent(x.shape, x.attrs["strides"]) * item_bytes(x.dtype) if slot in used else 0
        for slot, x in enumerate(graph.inputs)
    ]


def render_task_code(program: Program, graph: Graph, on_card: Container[int] = ()) -> str:
    """The arena holds the planned temporaries, and then the inputs and outputs of `graph`. The
    inputs at the positions `on_card` have memory of their own."""
    launched = list(dict.fromkeys(entry.op for entry in program.registry))
    operators = [name for name in launched if name in SIGNATURES]
    binaries = [name for name in launched if name not in SIGNATURES]
    lines = ['#include "program.h"', "", "using namespace npu::ascend;", "", "namespace {", ""]
    for index, name in enumerate(operators):
        types = ", ".join(SIGNATURES[name].parameters.values())
        lines.append(f"constexpr Operator<{types}> {name}{{{index}}};")
    lines += [f"constexpr int {name} = {index};" for index, name in enumerate(binaries)]
    for entry in program.registry:
        lines += ["", f"void {entry.name}(Launcher& at) {{", entry.code, "}"]

    sizes = [0 if slot in on_card else n for slot, n in enumerate(input_bytes(program, graph))]
    sizes += [extent(o.value.shape, o.strides) * item_bytes(o.value.dtype) for o in graph.outputs]
    *offsets, end = itertools.accumulate(map(padded, sizes), initial=program.memory.nbytes)
    places = [ON_CARD if slot in on_card else offset for slot, offset in enumerate(offsets)]
    starts = itertools.accumulate((len(task.arguments) for task in program.tasks), initial=0)
    tables: dict[tuple[str, str], list[Any]] = {
        ("const char*", "kOperators"): [f'"{name}"' for name in operators],
        ("const char*", "kBinaries"): [f'"{name}"' for name in binaries],
        ("Port", "kPorts"): list(map(braces, places, sizes)),
        ("int64_t", "kTemporaries"): list(program.memory.offsets.values()),
        ("Task", "kTasks"): [
            f"{{Task::k{task.kind.title()}, {task.stream}, {task.target}, "
            f"{task.kernel.name if task.kernel else 'nullptr'}, {start}}}"
            for task, start in zip(program.tasks, starts, strict=False)
        ],
        ("int", "kSlots"): [", ".join(map(str, t.arguments)) for t in program.tasks if t.arguments],
    }
    for (type, name), rows in tables.items():
        lines += [
            "",
            f"constexpr Items<{type}> {name} = {{",
            *(f"    {row}," for row in rows),
            "};",
        ]
    events = sum(task.kind == "record" for task in program.tasks)
    counts = [program.inputs, len(program.constants), program.streams, events, end]
    fields = [*(name for _, name in tables), *counts]
    lines += ["", "}  // namespace", "", f"NPU_EXPORT const Program npu_program{braces(*fields)};"]
    return "\n".join(lines) + "\n"
