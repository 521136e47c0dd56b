"""Assembles a Program from kernels."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import sympy

from npu_codegen.ir.graph import Graph, Origin
from npu_codegen.ir.kernels import CONTROL_TASKS, Kernel, KernelList
from npu_codegen.ir.loops import Buffer
from npu_codegen.ir.ops import Blob
from npu_codegen.ir.sizes import Size
from npu_codegen.passes.forward import forward_outputs
from npu_codegen.passes.fuse import fuse
from npu_codegen.passes.lower import Lowering, lower
from npu_codegen.passes.quantized import expand_quantization
from npu_codegen.passes.split import split_reductions
from npu_codegen.program.cost import bytes_moved, flops
from npu_codegen.program.memory import Lifetimes, MemoryPlan, plan_memory
from npu_codegen.program.streams import Streams, assign_streams


@dataclass
class RegistryEntry:
    """One distinct kernel. Its code names no buffer, so equal layers share it."""

    name: str
    kind: str
    op: str
    code: str
    launches: int = 0


@dataclass(frozen=True)
class Task:
    kind: str  # "launch", "record" or "wait" of an event, or a control task
    kernel: RegistryEntry | None = None
    arguments: tuple[int, ...] = ()  # slots of the argument table
    origins: tuple[Origin, ...] = ()
    target: int = 0  # an event, or the position of a control task's label
    stream: int = 0
    flops: Size = 0
    bytes_moved: Size = 0


@dataclass(frozen=True)
class Program:
    """The argument table holds the inputs, outputs, constants and temporaries, in that order."""

    tasks: list[Task]
    registry: list[RegistryEntry]
    inputs: int
    outputs: int
    constants: list[Blob]
    memory: MemoryPlan
    symbols: list[sympy.Symbol]

    @property
    def streams(self) -> int:
        return 1 + max((task.stream for task in self.tasks), default=0)


def schedule(graph: Graph, own_ops: Mapping[str, Lowering] | None = None) -> KernelList:
    return forward_outputs(fuse(lower(split_reductions(expand_quantization(graph)), own_ops)))


def assemble(lowered: KernelList, render: Callable[[Kernel], str], streams: int = 1) -> Program:
    """`render` gives a kernel's code in the device's language, which is also its signature."""
    plan = assign_streams(lowered.kernels, streams)
    memory = plan_memory(lifetimes(lowered, plan))
    slots = {buffer: slot for slot, buffer in enumerate([*lowered.external(), *memory.offsets])}
    events = {k: event for event, k in enumerate(sorted({k for ks in plan.waits for k in ks}))}
    labels = _labels(lowered)  # with control flow there are no events, so positions hold
    registry: dict[str, RegistryEntry] = {}
    tasks = []
    for index, (kernel, stream) in enumerate(zip(lowered.kernels, plan.stream, strict=True)):
        arguments, origins = tuple(slots[b] for b in kernel.buffers()), tuple(kernel.origins)
        if kernel.op in CONTROL_TASKS:
            tasks.append(Task(kernel.op, None, arguments, origins, labels[kernel.attrs["label"]]))
            continue
        code = render(kernel)
        if code not in registry:
            name = f"{kernel.op}_{hashlib.sha256(code.encode()).hexdigest()[:12]}"
            registry[code] = RegistryEntry(name, kernel.kind, kernel.op, code)
        registry[code].launches += 1
        cost = flops(kernel), bytes_moved(kernel)
        tasks += [Task("wait", target=events[k], stream=stream) for k in plan.waits[index]]
        tasks.append(Task("launch", registry[code], arguments, origins, 0, stream, *cost))
        tasks += [Task("record", target=events[index], stream=stream)] if index in events else []
    return Program(
        tasks,
        list(registry.values()),
        len(lowered.inputs),
        len(lowered.outputs),
        list(lowered.constants),
        memory,
        lowered.symbols,
    )


def lifetimes(lowered: KernelList, streams: Streams) -> Lifetimes:
    """A buffer lives until every later kernel is sure to start after all that use it."""
    external = set(lowered.external())
    spans: dict[Buffer, range] = {}
    for task, kernel in enumerate(lowered.kernels):
        for buffer in kernel.buffers():
            if buffer not in external:
                span = spans.get(buffer, range(task, task))
                spans[buffer] = range(span.start, max(span.stop, streams.settled[task]))
    labels = _labels(lowered)
    for task, kernel in enumerate(lowered.kernels):
        if kernel.op == "jump" and (top := labels[kernel.attrs["label"]]) < task:
            # What a loop takes from before it is read again on the next turn.
            for buffer, span in spans.items():
                if span.start < top < span.stop <= task:
                    spans[buffer] = range(span.start, task + 1)
    return spans


def _labels(lowered: KernelList) -> dict[int, int]:
    return {k.attrs["label"]: task for task, k in enumerate(lowered.kernels) if k.op == "label"}


def format_program(program: Program) -> str:
    first = program.inputs + program.outputs + len(program.constants)
    lines = [
        f"slots: {program.inputs} inputs, {program.outputs} outputs, "
        f"{len(program.constants)} constants, then temporaries",
        f"workspace: {program.memory.nbytes} bytes; peak live: {program.memory.peak_live_bytes}",
    ]
    for slot, (buffer, offset) in enumerate(program.memory.offsets.items(), start=first):
        lines.append(f"  slot {slot}: {buffer.dtype}[{buffer.numel}] at {offset}")
    lines.append("tasks:")
    for index, task in enumerate(program.tasks):
        origins = ", ".join(f"{origin.op} at {origin.source}" for origin in task.origins)
        name = task.kernel.name if task.kernel else f"{task.kind} {task.target} "
        lines.append(f"  {index}: stream {task.stream} {name}{task.arguments}  # {origins}")
    return "\n".join(lines) + "\n"
