"""Time this backend beside eager, Inductor, ONNX Runtime and OpenVINO, in turns."""

import copy
import re
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import harness
import peers
import torch_npu_backend as npu
import zoo
from torch_npu_backend._devices.host.limits import measure_limits

RIVALS = ("inductor", *peers.PEERS)
RUNNERS = ("eager", *RIVALS, "npu")
# Each speed-up is the time of the first runner over that of the second.
SPEEDUPS = {
    "npu_vs_eager": ("eager", "npu"),
    "npu_vs_inductor": ("inductor", "npu"),
    "npu_vs_best": ("best", "npu"),
}
COLUMNS = {
    "model": ("model", ""),
    "device": ("device", ""),
    "mode": ("mode", ""),
    **{f"{runner}_ms": (f"{runner}\nms", ".4g") for runner in RUNNERS},
    **{key: (f"{new}\nvs {old}", ".2f") for key, (old, new) in SPEEDUPS.items()},
    "peak_gflops": ("peak\nGFLOP/s", ".0f"),
    "peak_gbytes": ("memory\nGB/s", ".0f"),
    "limit": ("limit", ""),
    "share_of_limit": ("our share\nof limit", ".0%"),
}


def prepare(runner: str, model: zoo.Model, arguments: Namespace) -> tuple[Callable[[], Any], Any]:
    """A call of the model, and its first result."""
    own = replace(model, args=copy.deepcopy(model.args), kwargs=copy.deepcopy(model.kwargs))
    # Inductor's freezing marks the parameters that it sees. The ONNX export leaves NumPy views of
    # them behind, so that ours would read them in place.
    if runner in RIVALS:
        own = replace(own, module=copy.deepcopy(model.module))
    if runner in peers.PEERS:
        name = re.sub(r"\W", "_", f"{model.name}_{arguments.batch}")
        call = peers.prepare(runner, own, arguments.exports / f"{name}.onnx")
        return call, call()
    function, result = harness.first_call(own, runner, harness.backend_options(arguments))
    return partial(own.run, function), result


def share_of_limit(
    call: Callable[[], Any], model: zoo.Model, milliseconds: float, before: dict[str, float] | None
) -> harness.Row:
    """The time that textbook arithmetic, or reading each weight once, must take, over ours."""
    with npu.profile() as profile:
        call()
    after = measure_limits(torch.get_num_threads())
    if before is None or after is None:
        return {}
    # The machine drifts, and now and then a whole reading has the rate of one core.
    limits = {name: max(rate, after[name]) for name, rate in before.items()}
    weights = model.module.modules() if isinstance(model.module, torch.nn.Module) else ()
    multiplied = [m for m in weights if not isinstance(m, torch.nn.Embedding)]
    seconds = {
        "FMA": sum(task["flops"] for task in profile.to_dict()["tasks"]) / limits["flops_per_s"],
        "memory": sum(p.nbytes for m in multiplied for p in m.parameters(recurse=False))
        / limits["bytes_per_s"],
    }
    limit = max(seconds, key=seconds.__getitem__)
    return {
        "peak_gflops": limits["flops_per_s"] / 1e9,
        "peak_gbytes": limits["bytes_per_s"] / 1e9,
        "limit": limit,
        "share_of_limit": 1e3 * seconds[limit] / milliseconds,
    }


@torch.no_grad()
def measure(model: zoo.Model, arguments: Namespace) -> list[harness.Row]:
    """A row for each run."""
    torch.compiler.reset()  # frees the last model's programs and frozen weights
    expected = harness.eager_result(model)
    calls = {}
    for runner in arguments.runners:
        harness.progress(f"{model.name}: preparing {runner}")
        calls[runner], actual = prepare(runner, model, arguments)
        harness.check(f"{model.name} under {runner}", actual, expected, arguments.tolerance)
    harness.progress(f"{model.name}: timing")
    return [time_once(model, calls, arguments.rounds) for _ in range(arguments.runs)]


def time_once(model: zoo.Model, calls: dict[str, Callable[[], Any]], rounds: int) -> harness.Row:
    limits = measure_limits(torch.get_num_threads())
    times = harness.median_milliseconds(calls, rounds)
    harness.progress(", ".join(f"{name} {ms:.4g} ms" for name, ms in times.items()))
    row: harness.Row = {"model": model.name} | {f"{name}_ms": ms for name, ms in times.items()}
    if "npu" in times:
        report = npu.report().to_dict()
        row |= {key: report[key] for key in ("device", "mode", "ops", "in_place")}
        if report["mode"] == "cpu":
            row |= share_of_limit(calls["npu"], model, times["npu"], limits)
    if rivals := [times[runner] for runner in RIVALS if runner in times]:
        times["best"] = min(rivals)
    pairs = {key: pair for key, pair in SPEEDUPS.items() if set(pair) <= times.keys()}
    return row | {key: times[old] / times[new] for key, (old, new) in pairs.items()}


def parse_arguments() -> Namespace:
    parser = harness.argument_parser(__doc__)
    harness.add_runners_argument(parser, RUNNERS)
    counts = {
        "rounds": (12, f"turns per runner, each of {harness.BURST} timed calls"),
        "runs": (1, "times to take all the turns, each with a table of its own"),
        "batch": (1, "copies of the inputs in a call"),
        "threads": (torch.get_num_threads(), "for every runner"),
    }
    for name, (default, text) in counts.items():
        parser.add_argument(
            f"--{name}", type=harness.positive_int, default=default, help=f"{text} ({default})"
        )
    parser.add_argument(
        "--exports", type=Path, metavar="FOLDER", help="keep the ONNX files here, and reuse them"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        arguments.exports = arguments.exports or Path(folder)
        arguments.exports.mkdir(parents=True, exist_ok=True)
        models = (zoo.batched(zoo.load(name), arguments.batch) for name in arguments.models)
        runs = list(zip(*(measure(model, arguments) for model in models), strict=True))
    results = [{"models": r, "geometric_mean": harness.geometric_means(r, SPEEDUPS)} for r in runs]
    if arguments.json:
        return harness.print_json(options=harness.backend_options(arguments), runs=results)
    for rows in runs:
        harness.print_table(rows, COLUMNS, harness.geometric_means(rows, SPEEDUPS))
        print()
    print("Median times. A ratio is a speed-up: above 1 is faster. `best` is the fastest peer.")


if __name__ == "__main__":
    harness.run_script(main)
