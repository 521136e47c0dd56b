"""From a Graph to an artifact of sources, which needs no CANN."""

from npu_codegen.ir.graph import Graph, Role, Update
from npu_codegen.ir.printer import format_graph
from npu_codegen.passes.updates import return_rows
from npu_codegen.program.program import Program, assemble, format_program
from npu_codegen.targets.ascend.dispatch import dispatch
from npu_codegen.targets.ascend.legalize import legalize
from npu_codegen.targets.ascend.mlir import Source
from npu_codegen.targets.ascend.signatures import KEEP_DTYPE, USE_FP16
from npu_codegen.targets.ascend.task_code import input_bytes, render_launch, render_task_code
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.options import Options
from torch_npu_backend._devices.ascend.finish import NATIVE, TASKS
from torch_npu_backend._devices.ascend.kernels import KernelCompiler, Verdict
from torch_npu_backend._devices.contract import STOPGAP


def build(
    graph: Graph, options: Options, compiler: KernelCompiler, chip: str, dump: Dump
) -> Artifact:
    verdicts: dict[str, Verdict] = {}

    def accepted(sources: list[Source]) -> set[Source]:
        verdicts.update(compiler.compile((source.text for source in sources), chip, options.cache))
        for source in sources:
            rejection = verdicts[source.text].rejection
            note = f"// Rejected, and run as aclnn ops: {rejection}\n" if rejection else ""
            dump.write(f"{source.name}.mlir", note + source.text)
            if rejection:
                message = f"Huawei's compiler rejected a kernel, so aclnn ops run it: {rejection}"
                warn_once("ascend rejection", message)
        return {source for source in sources if not verdicts[source.text].rejection}

    cube = USE_FP16 if options.precision == "fp16" else KEEP_DTYPE
    returning, rows = return_rows(graph)
    by_rows = [update for update in graph.updates if update not in returning.updates]
    legalized = legalize(returning, cube, options.check_overflow, by_rows)
    dump.write("legalized.txt", lambda: format_graph(legalized, origins=True))
    kernels, sources = dispatch(legalized, accepted)
    # The device has one overflow status, so tasks that are watched must run in turn.
    program = assemble(kernels, render_launch, 1 if options.check_overflow else options.streams)
    dump.write("program.txt", lambda: format_program(program))
    needed = input_bytes(program, legalized)
    mirrored, patched = _staying_on_card(returning, by_rows, needed)
    task_code = render_task_code(program, legalized, {*mirrored, *patched})
    dump.write(TASKS, task_code)

    files = {f"src/{TASKS}": task_code.encode("ascii")}
    files["src/program.h"] = (NATIVE / "program.h").read_bytes()
    files |= {f"kernels/{source.name}.mlir": source.text.encode("ascii") for source in sources}
    files |= {f"constants/{blob.digest}": bytes(blob.data) for blob in program.constants}
    manifest = _describe(program, {source.name for source in sources}) | {
        "updates": graph.updated,
        "chip": chip,
        "rows": rows,
        "mirrored": mirrored,
        "patched": patched,
        "checks": len(legalized.outputs) - len(returning.results),
        "watches_overflow": options.check_overflow,
        STOPGAP: not all(verdict.lasting for verdict in verdicts.values()),
    }
    return Artifact(manifest, files)


def _staying_on_card(
    graph: Graph, by_rows: list[Update], needed: list[int]
) -> tuple[list[int], list[int]]:
    """The positions of the state, and of the arguments that may be masks, since they are as long
    as an axis of the state. What `graph` replaces as a whole is sent with each call."""
    replaced, written = ({u.target for u in updates} for updates in (graph.updates, by_rows))
    inputs = {at: x for at, x in enumerate(graph.inputs) if needed[at] and x not in replaced}
    state = [at for at, x in inputs.items() if x.role is Role.state or x in written]
    lengths = {(size,) for at in state for size in inputs[at].shape if size > 1}
    arguments = (at for at, x in inputs.items() if x.role is Role.argument and at not in state)
    return state, [at for at in arguments if inputs[at].shape[-1:] in lengths]


def _describe(program: Program, fused: set[str]) -> dict[str, object]:
    memory = program.memory
    return {
        "binaries": list(dict.fromkeys(e.op for e in program.registry if e.op in fused)),
        "constants": [blob.digest for blob in program.constants],
        "kernels": [
            {"name": e.op, "kind": e.kind, "launches": e.launches} for e in program.registry
        ],
        "tasks": [
            {"name": task.kernel.op if task.kernel else task.kind, "origins": task.origins}
            for task in program.tasks
        ],
        "workspace_bytes": memory.nbytes,
        "peak_live_bytes": memory.peak_live_bytes,
        "memory": memory.rows(),
    }
