"""Deploy models for `host`, check their answers, and time them beside `npu.load`. For Linux.

    python -m scripts.measure.deployed FOLDER              # all of it
    python -m scripts.measure.deployed FOLDER --only time  # on what an earlier run built there

Error is from the package's answers, over their largest value. MiniLM is built for all kinds of CPU,
for its size, and its start is compared with that of ONNX Runtime's C API.
"""

import argparse
import contextlib
import importlib.util
import math
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo
from harness import projects
from harness.export_route import Flattened

MINILM, BURST_SECONDS = "minilm", 0.1
COLUMNS = {
    "model": ("model", ""),
    "error": ("error", ".1e"),
    "library_kb": ("stripped\nlibrary, kB", ".0f"),
    "peak_mb": ("peak\nMB", ".0f"),
    "deployed_ms": ("deployed\nms", ".2f"),
    "loaded_ms": ("npu.load\nms", ".2f"),
    "speedup": ("npu.load /\ndeployed", ".2f"),
    "cpu_speedup": ("the same, in\nCPU time", ".2f"),
}
START_COLUMNS = {
    "runner": (MINILM, ""),
    "start_ms": ("start to first\nanswer, ms", ".0f"),
    "cpu_ms": ("CPU\nms", ".0f"),
    "peak_mb": ("peak\nMB", ".0f"),
}
Burst = Callable[[int], list[float]]  # the wall and CPU seconds of so many calls


def build(name: str, root: Path) -> harness.Row:
    folder = projects.export(name, root)
    built = projects.build(
        folder, "build", [] if name == MINILM else [projects.own_cpu_only()], "measure"
    )
    if name == MINILM and not (folder / "model.onnx").exists():
        with contextlib.redirect_stdout(None):
            Flattened(zoo.load(name)).eval().export(folder / "model.onnx")
    projects.run("strip", built / "model/libnpu_model.so", "-o", stripped := built / "stripped.so")
    return {"error": projects.error_of(folder, built), "library_kb": stripped.stat().st_size / 1e3}


@contextlib.contextmanager
def started(runner: str, folder: Path) -> Iterator[tuple[harness.Row, Burst]]:
    """native/measure.cpp, once it has its first answer."""
    files = folder / "build/stripped.so", folder / "project/model.weights"
    if runner == "onnxruntime":
        if not (package := importlib.util.find_spec(runner)):
            raise harness.MeasurementError('it needs onnxruntime: pip install ".[benchmark]"')
        libraries = Path(str(package.origin)).parent.glob("capi/libonnxruntime.so*")
        files = next(libraries), folder / "model.onnx"
    tensors = folder / "answers/0.npy", *projects.files_in(folder / "inputs")
    command = [folder / "build/measure", runner, *files, str(torch.get_num_threads()), *tensors]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1, "text": True}
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), env={"ORT_DISABLE_TELEMETRY": "1"}, **pipes
    ) as child:

        def reply(calls: int | None = None) -> list[float]:
            assert child.stdin and child.stdout
            child.stdin.write("" if calls is None else f"{calls}\n")
            if not (line := child.stdout.readline()):
                raise harness.MeasurementError(f"{runner} failed on {folder}")
            return list(map(float, line.split()))

        cpu, peak = reply()
        row = {"start_ms": 1e3 * (time.perf_counter() - start), "cpu_ms": 1e3 * cpu}
        reply(0)  # its answer was right
        yield row | {"peak_mb": peak * 1024 / 1e6}, reply


@torch.no_grad()
def speed(folder: Path, rounds: int) -> harness.Row:
    """They take turns, so that drift in the machine's speed falls on both alike."""
    loaded, inputs = npu.load(folder / "model.npu"), projects.tensors_in(folder / "inputs")
    loaded(*inputs)

    def in_python(calls: int) -> list[float]:
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in range(calls):
            loaded(*inputs)
        return [time.perf_counter() - wall, time.process_time() - cpu]

    with started("npu", folder) as (start, deployed):
        calls = math.ceil(BURST_SECONDS / in_python(1)[1])
        samples: dict[Burst, list[list[float]]] = {deployed: [], in_python: []}
        for _ in range(rounds):
            for burst, taken in samples.items():
                harness.wait_until_idle()
                burst(1)
                taken.append(burst(calls))
    ours, python = (
        [1e3 * statistics.median(times) / calls for times in zip(*taken, strict=True)]
        for taken in samples.values()
    )
    row = {"peak_mb": start["peak_mb"], "deployed_ms": ours[0], "loaded_ms": python[0]}
    return row | {"speedup": python[0] / ours[0], "cpu_speedup": python[1] / ours[1]}


def starts(folder: Path, rounds: int) -> list[harness.Row]:
    """Medians, with the files in the system's cache."""
    samples: dict[str, list[harness.Row]] = {"npu": [], "onnxruntime": []}
    for _ in range(1 + rounds):
        for runner, taken in samples.items():
            with started(runner, folder) as (row, _):
                taken.append(row)
    return [
        {"runner": runner} | {key: statistics.median(r[key] for r in rest) for key in first}
        for runner, (first, *rest) in samples.items()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the packages, the projects and their builds")
    parser.add_argument(
        "models",
        nargs="*",
        type=lambda text: projects.W4 if text.lower() == projects.W4 else harness.model_name(text),
        default=[*zoo.ZOO, projects.W4],
        metavar="MODEL",
        help=f"{', '.join(zoo.ZOO)}, {projects.W4} (default: all), or your own as {zoo.SPEC_FORMS}",
    )
    parser.add_argument("--only", type=str.lower, choices=("build", "time"))
    parser.add_argument("--rounds", type=harness.positive_int, default=9)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    arguments = parser.parse_intermixed_args()
    root, rows, start_rows = arguments.folder.expanduser(), [], []
    for name in arguments.models:
        row, folder = {"model": name}, projects.folder_of(name, root)
        if arguments.only != "time":
            row |= build(name, root)
        if arguments.only != "build":
            if not (folder / "build/stripped.so").exists():
                raise harness.MeasurementError(f"{name} is not built in {root}: leave out --only")
            row |= speed(folder, arguments.rounds)
            start_rows += starts(folder, arguments.rounds) if name == MINILM else []
        harness.progress(str(row))
        rows.append(row)
    if arguments.json:
        harness.print_json(models=rows, starts=start_rows)
    else:
        harness.print_table(rows, COLUMNS)
        if start_rows:
            print()
            harness.print_table(start_rows, START_COLUMNS)
    return int(any(row.get("error", 0) > harness.MAX_ERROR for row in rows))


if __name__ == "__main__":
    harness.run_script(main)
