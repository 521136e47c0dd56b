"""Export each model, move its package, and load that in a new process with an empty cache.

The process has no C++ compiler and never imports the model's source. Its result is compared with
eager's, and with that of the package before it was moved. The time is from just before npu.load
to the first result. --inductor also times Inductor's first call, with the cache of an earlier one.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo

COLUMNS = {
    "model": ("model", ""),
    "megabytes": ("MB", ".0f"),
    "regions": ("regions", "d"),
    "cpu_ops": ("ops on\nthe CPU", "d"),
    "error": ("error\nto eager", ".1e"),
    "moved_error": ("change\nby moving", ".1e"),
    "export_seconds": ("export\ns", ".1f"),
    "load_seconds": ("load\ns", ".3f"),
    "first_result_seconds": ("load and\ncall, s", ".3f"),
    "inductor_warm_seconds": ("Inductor\nwarm, s", ".2f"),
    "over_inductor": ("ours /\nInductor", ".3f"),
}


def load_and_call(path: Path, args: Any, kwargs: Any) -> tuple[list[torch.Tensor], harness.Row]:
    start = time.perf_counter()
    loaded = npu.load(path)
    ready = time.perf_counter()
    result = loaded(*args, **kwargs)
    end = time.perf_counter()
    if "transformers" in sys.modules:
        raise harness.MeasurementError("loading the package imported transformers")
    row = {"load_seconds": ready - start, "first_result_seconds": end - start}
    report = npu.report()
    return harness.tensors(result), row | {"regions": report.regions, "cpu_ops": report.ops["cpu"]}


@torch.no_grad()
def inductor_first_call(name: str) -> float:
    """Without freezing, which would keep Inductor from using its cache."""
    model = zoo.load(name)
    expected = harness.eager_result(model)  # this also finishes loading the weights
    start = time.perf_counter()
    actual = model.run(torch.compile(model.module))
    seconds = time.perf_counter() - start
    harness.check(f"{name} under inductor", actual, expected, harness.MAX_ERROR)
    return seconds


@torch.no_grad()
def measure(name: str, options: harness.Options, weights: str, tolerance: float) -> harness.Row:
    model = zoo.load(name)
    expected = harness.eager_result(model)
    with tempfile.TemporaryDirectory() as root, harness.empty_caches() as environment:
        built, moved = Path(root, "built"), Path(root, "moved")
        start = time.perf_counter()
        path = npu.export(
            model.module,
            model.args,
            built / "model.npu",
            kwargs=model.kwargs,
            weights=weights,
            options=options,
        )
        row: harness.Row = {"model": name, "export_seconds": time.perf_counter() - start}
        before = model.run(npu.load(path))
        if type(before) is not type(expected):
            raise harness.MeasurementError(f"{name}'s package returns a {type(before).__name__}")
        shutil.move(built, moved)
        row["megabytes"] = sum(file.stat().st_size for file in moved.rglob("*")) / 1e6
        bare = environment | {"CXX": str(moved / "no-compiler")}
        after, figures = harness.in_fresh_process(
            bare, load_and_call, moved / path.name, model.args, model.kwargs
        )
    harness.check(f"{name}'s moved package", after, expected, tolerance)
    row["error"] = harness.compare(after, expected)[0]
    row["moved_error"] = harness.compare(after, before)[0]
    return row | figures


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--weights", default="internal", help="as for npu.export")
    parser.add_argument("--inductor", action="store_true", help="time Inductor's warm first call")
    arguments = parser.parse_args()
    options, rows = harness.backend_options(arguments), []
    for name in arguments.models:
        row = measure(name, options, arguments.weights, arguments.tolerance)
        if arguments.inductor:
            with harness.empty_caches() as environment:
                _, warm = (
                    harness.in_fresh_process(environment, inductor_first_call, name) for _ in "12"
                )
            row |= {
                "inductor_warm_seconds": warm,
                "over_inductor": row["first_result_seconds"] / warm,
            }
        harness.progress(f"{name}: error {row['error']:.1e}")
        rows.append(row)
    if arguments.json:
        harness.print_json(options=options, models=rows)
    else:
        harness.print_table(rows, COLUMNS)


if __name__ == "__main__":
    harness.run_script(main)
