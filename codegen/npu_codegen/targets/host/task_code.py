"""A Program as translation units: the kernels, and the task code that launches them."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from npu_codegen.program.program import Program, RegistryEntry, Task
from npu_codegen.targets.host.expressions import size_code, size_list
from npu_codegen.targets.host.kernels import declare_sizes, indent

NATIVE = Path(__file__).with_name("native")

# The hand-written units that generated code needs, by what it calls or names.
NATIVE_UNITS = {
    r"\bmatmul\(context": ("matmul", "gemm"),
    r"\bkBfloat16Pairs\b": ("gemm_pairs",),
    r"\bconvolution\(context": ("convolution", "gemm"),
    r"\bwindow_product\(context": ("window_product", "gemm"),
    r"\battention_backward\(context": ("attention_backward", "gemm"),
    r"\bcopy_blocks\(context": ("copies",),
    r"\baten::draw_mask\(": ("draws",),
    r"\battention\(context": ("attention",),
    r"\b(depthwise|window_max|window_sum)\(context": ("window",),
    r"\bpack\w*\(context": ("packed_product",),
    r"\bpacked_direct\(context": ("packed_direct",),
    r"\bsampled_product\(context": ("sampled",),
    r"\bfinishing\(": ("finish",),
    r"\bpacked_matmul_of_halves\(context": ("packed_blocks",),
    r"\bpacked_matmul_of_bfloat16\(context": ("packed_blocks", "packed_pairs"),
    r"\bpacked_winograd\(context": ("packed_winograd",),
    r"\bk(Float16|Bfloat16|Int8|Int4)\b": ("packed_narrow",),
    r"\bk(Int16Input|(Full)?Uint8Input)\b": ("packed_integer",),
    r"\bkInt16Points\b": ("packed_integer_winograd",),
    r"\bkOffsetUint8Input\b": ("packed_offset",),
    r"\bk(Bfloat16|Float16)Input\b": ("packed_halves",),
    r"\bchannelwise_\w+\(context": ("channelwise",),
    r"\baten::call\(context": ("bridge",),
}

# Below this much code, starting another compiler costs more than it saves.
MIN_UNIT_CHARACTERS = 12_000


def native_units(generated: Sequence[str]) -> list[str]:
    names = {"program", "parallel"}
    for pattern, units in NATIVE_UNITS.items():
        if any(re.search(pattern, code) for code in generated):
            names.update(units)
    return [f"{name}.cpp" for name in sorted(names)]


def render_units(program: Program, most: int) -> list[str]:
    """Up to `most` units of similar size, to be built in parallel. The first has the task code."""
    total = sum(len(entry.code) for entry in program.registry)
    groups: list[list[str]] = [[] for _ in range(max(1, min(most, total // MIN_UNIT_CHARACTERS)))]
    by_size = sorted(program.registry, key=lambda entry: -len(entry.code))
    for group, entry in zip(itertools.cycle(groups), by_size):
        group.append(f"{_signature(entry)} {{\n{entry.code}\n}}")
    groups[0].append(_task_code(program))
    head = '#include "program.h"\n\nusing namespace npu;'
    return ["\n\n".join([head, *group]) + "\n" for group in groups]


def _signature(entry: RegistryEntry) -> str:
    return f"void {entry.name}(Context& context, void* const* arguments)"


def _kind(task: Task) -> str:
    return "Library" if task.kernel and task.kernel.kind != "aicore" else task.kind.title()


def _task_code(program: Program) -> str:
    starts = itertools.accumulate((len(task.arguments) for task in program.tasks), initial=0)
    tasks = [
        f"{{Task::k{_kind(task)}, {task.kernel.name if task.kernel else 'nullptr'}, "
        f"{start}, {len(task.arguments)}, {task.target}, {task.stream}}},"
        for task, start in zip(program.tasks, starts, strict=False)
    ]
    slots = [f"{', '.join(map(str, task.arguments))}," for task in program.tasks if task.arguments]
    offsets = list(program.memory.offsets.values())
    given = program.inputs + program.outputs + len(program.constants)
    widest = max((len(task.arguments) for task in program.tasks), default=1)
    events = sum(task.kind == "record" for task in program.tasks)
    sizes = declare_sizes(program.symbols, "sizes")
    run = [
        *sizes,
        "static const Task tasks[] = {",
        *tasks,
        "{Task::kEnd}};",
        "static const i32 slots[] = {",
        *slots,
        "};",
        f"const i64 offsets[] = {size_list([*offsets, 0])};",
        f"void* arguments[{program.streams} * {widest}];",
        f"bool events[{events} + 1] = {{}};",
        f"const Program program{{tasks, slots, {given}, offsets, {program.streams}, {widest}}};",
        "return run(program, call, table, sizes, arguments, events);",
    ]
    costs = (f"{size_code(task.flops)}, {size_code(task.bytes_moved)}," for task in program.tasks)
    copy = "__builtin_memcpy(costs, known, sizeof known);"
    cost = [*sizes, "const i64 known[] = {", *costs, "};", copy]
    workspace = [*sizes, f"return {size_code(program.memory.nbytes)};"]
    return "\n".join(
        [
            *(f"{_signature(entry)};" for entry in program.registry),
            "",
            f"NPU_EXPORT i64 npu_workspace_bytes(const i64* sizes) {{\n{indent(workspace)}\n}}",
            "",
            "// Each task's floating-point operations and bytes moved.",
            f"NPU_EXPORT void npu_costs(const i64* sizes, i64* costs) {{\n{indent(cost)}\n}}",
            "",
            "NPU_EXPORT i32 npu_run(Call& call, void* const* table, const i64* sizes) {",
            indent(run),
            "}",
        ]
    )
