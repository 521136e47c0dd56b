"""Compare compiled models with eager, and show where their ops ran.

Exits with status 1 if a model misses a target: one graph and one region, at least 90% of ops
aicore, an error within the tolerance, and eager's top class or next token. On host, also no cpu op
and a workspace at most 1.15x the peak of live bytes. On an NPU, also no matmul, convolution or
attention on the CPU and a cosine of at least 0.999; its tolerance is 5% unless one is given.
"""

import argparse
import time
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo
from harness import export_route

MIN_AICORE_SHARE = 0.9
MAX_WORKSPACE_RATIO = 1.15
NPU_MAX_ERROR = 0.05
NPU_MIN_COSINE = 0.999
HEAVY_OPS = ("mm.", "convolution", "attention")

COLUMNS = {
    "model": ("model", ""),
    "device": ("device", ""),
    "mode": ("mode", ""),
    "graphs": ("graphs", "d"),
    "regions": ("regions", "d"),
    **{kind: (kind, "d") for kind in ("aicore", "aicpu", "custom", "cpu")},
    "aicore_share": ("aicore\nshare", ".1%"),
    "error": ("error", ".1e"),
    "cosine": ("cosine", ".8f"),
    "workspace_ratio": ("workspace\n/ peak", ".3f"),
    "same_choice": ("same\nchoice", ""),
    "seconds": ("first\nresult s", ".1f"),
    "run_seconds": ("its\nrun s", ".1f"),
    "export_partitions": ("export\npartitions", "d"),
    "export_error": ("export\nerror", ".1e"),
    "export_cosine": ("export\ncosine", ".6f"),
    "export_seconds": ("export first\nresult s", ".1f"),
    "export_run_seconds": ("its\nrun s", ".1f"),
    "over_export": ("ours\n/ export", ".2f"),
    "ready_over_export": ("without\nthe runs", ".2f"),
}


@dataclass(frozen=True)
class Accuracy:
    model: str
    device: str
    mode: str
    graphs: int
    regions: int
    ops: dict[str, int]
    fallbacks: list[dict[str, str]]
    taken_over: int
    guarded: list[str]
    careful: list[str]
    aicore_share: float
    error: float
    cosine: float
    workspace_bytes: int
    peak_live_bytes: int
    workspace_ratio: float
    same_choice: bool | None  # of class or next token; None if the model has no logits
    seconds: float  # to the first result, which on an emulator says nothing of an NPU's speed


@torch.no_grad()
def measure(model: zoo.Model, options: harness.Options | None = None) -> Accuracy:
    torch.compiler.reset()  # the report covers all that was compiled since the last reset
    expected = harness.eager_result(model)
    start = time.perf_counter()
    _, actual = harness.first_call(model, "npu", options or {})
    seconds = time.perf_counter() - start
    error, cosine = harness.compare(model.meaningful(actual), model.meaningful(expected))
    choice = top_choice(model, expected)
    report = npu.report().to_dict()
    return Accuracy(
        model=model.name,
        device=report["device"],
        mode=report["mode"],
        graphs=report["graphs"],
        regions=report["regions"],
        ops=report["ops"],
        fallbacks=report["fallbacks"],
        taken_over=report["taken_over"],
        guarded=report["guarded"],
        careful=report["careful"],
        aicore_share=report["ops"]["aicore"] / max(sum(report["ops"].values()), 1),
        error=error,
        cosine=cosine,
        workspace_bytes=report["workspace_bytes"],
        peak_live_bytes=report["peak_live_bytes"],
        workspace_ratio=report["workspace_bytes"] / max(report["peak_live_bytes"], 1),
        same_choice=top_choice(model, actual) == choice if choice else None,
        seconds=seconds,
    )


def top_choice(model: zoo.Model, result: Any) -> list[int] | None:
    """For each row of the batch: its class, or the token after its last real one."""
    if (logits := getattr(result, "logits", None)) is None:
        return None
    if logits.ndim == 3:
        mask = model.kwargs.get("attention_mask", torch.ones(logits.shape[:2]))
        logits = logits[torch.arange(len(logits)), mask.cumsum(1).argmax(1)]
    return logits.argmax(-1).tolist()


def missed_targets(result: Accuracy, tolerance: float | None = None) -> list[str]:
    on_npu = result.mode != "cpu"
    if tolerance is None:
        tolerance = NPU_MAX_ERROR if on_npu else harness.MAX_ERROR
    ops = {fallback["op"] for fallback in result.fallbacks}
    fallen = sorted(op for op in ops if not on_npu or any(name in op for name in HEAVY_OPS))
    targets = [
        (result.graphs == 1, f"{result.graphs} graphs, not 1"),
        (result.regions == 1, f"{result.regions} regions, not 1"),
        (not result.taken_over, f"the CPU took the call: {result.fallbacks}"),
        (not result.guarded, "; ".join(result.guarded)),
        (not fallen, f"ops fell back to the CPU: {', '.join(fallen)}"),
        (
            result.aicore_share >= MIN_AICORE_SHARE,
            f"{result.aicore_share:.1%} of ops are aicore, under {MIN_AICORE_SHARE:.0%}",
        ),
        (result.error <= tolerance, f"the error is {result.error:.1e}, over {tolerance:g}"),
        (
            not on_npu or result.cosine >= NPU_MIN_COSINE,
            f"the cosine is {result.cosine:.5f}, under {NPU_MIN_COSINE}",
        ),
        (result.same_choice is not False, "the top class or next token is not eager's"),
        (
            result.workspace_ratio <= MAX_WORKSPACE_RATIO,
            f"the workspace is {result.workspace_ratio:.3f}x the peak of live bytes, "
            f"over {MAX_WORKSPACE_RATIO}x",
        ),
    ]
    return [message for met, message in targets if not met]


def measure_row(name: str, options: harness.Options, arguments: argparse.Namespace) -> harness.Row:
    result = measure(zoo.load(name, arguments.left_padded), options)
    return asdict(result) | {"missed": missed_targets(result, arguments.tolerance)}


def timed_row(name: str, options: harness.Options, arguments: argparse.Namespace) -> harness.Row:
    with export_route.timed_runs() as runs:
        return measure_row(name, options, arguments) | {"run_seconds": sum(runs)}


def beside_export(
    name: str, options: harness.Options, arguments: argparse.Namespace
) -> harness.Row:
    """Both routes, each in a fresh process with empty caches."""
    with harness.empty_caches() as environment:
        row = harness.in_fresh_process(environment, timed_row, name, options, arguments)
        harness.progress(f"{name}: exporting")
        try:
            row |= harness.in_fresh_process(
                environment, export_route.measure, name, options, arguments.left_padded
            )
        except BrokenProcessPool:
            row["export_failure"] = "its process crashed"
    if "export_seconds" in row:
        row["over_export"] = row["seconds"] / row["export_seconds"]
        ready = row["seconds"] - row["run_seconds"]
        row["ready_over_export"] = ready / (row["export_seconds"] - row["export_run_seconds"])
    return row


def print_rows(rows: list[harness.Row], means: harness.Row) -> None:
    def shown(row: harness.Row) -> harness.Row:
        unknown = [key for key, value in row.items() if value is None]
        unknown += [] if row["peak_live_bytes"] else ["workspace_ratio"]
        unknown += [] if means or "export_failure" in row else ["seconds"]
        return {key: value for key, value in (row | row["ops"]).items() if key not in unknown}

    harness.print_table(list(map(shown, rows)), COLUMNS, means)
    print("\nError: the largest over eager's largest value, in the worst output.")
    if any(row["mode"] == "emulator" for row in rows):
        print("This ran on an emulator: no time here is an NPU's.")
    for row in rows:
        if "export_failure" in row:
            failure = row["export_failure"]
            print(f"{row['model']} is left out of the mean, as the export route failed: {failure}")


def main() -> int:
    parser = harness.argument_parser(__doc__)
    parser.set_defaults(tolerance=None)
    parser.add_argument(
        "--beside-export",
        action="store_true",
        help="with --device hexagon: also measure torch.onnx.export followed by the QNN provider",
    )
    parser.add_argument(
        "--left-padded",
        action="store_true",
        help="run text models on a left-padded batch, and compare their real tokens",
    )
    arguments = parser.parse_args()
    if arguments.beside_export and arguments.device != "hexagon":
        parser.error("--beside-export needs --device hexagon")
    options = harness.backend_options(arguments, own_cache=arguments.beside_export)
    rows: list[harness.Row] = []
    for name in arguments.models:
        harness.progress(f"{name}: compiling")
        run = beside_export if arguments.beside_export else measure_row
        rows.append(run(name, options, arguments))
    missed = [f"{row['model']}: {message}" for row in rows for message in row["missed"]]
    compared = [row for row in rows if "over_export" in row]
    ratios = ["over_export", "ready_over_export"]
    means = harness.geometric_means(compared, ratios) if compared else {}
    if arguments.json:
        harness.print_json(options=options, models=rows, geometric_mean=means)
    else:
        print_rows(rows, means)
        print("\n  ".join(["Targets missed:", *missed]) if missed else "All targets are met.")
    return 1 if missed else 0


if __name__ == "__main__":
    harness.run_script(main)
