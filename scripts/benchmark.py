"""Time eager, Inductor with freezing, and this backend, interleaved in one process."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

import harness
import torch_npu_backend as npu
import zoo

RUNNERS = ("eager", "inductor", "npu")
# Each speed-up is the time of the first runner over that of the second.
SPEEDUPS = {
    "inductor_vs_eager": ("eager", "inductor"),
    "npu_vs_eager": ("eager", "npu"),
    "npu_vs_inductor": ("inductor", "npu"),
}
COLUMNS = {
    "model": ("model", ""),
    "device": ("device", ""),
    "mode": ("mode", ""),
    **{f"{runner}_ms": (f"{runner}\nms", ".2f") for runner in RUNNERS},
    **{key: (f"{new}\nvs {old}", ".2f") for key, (old, new) in SPEEDUPS.items()},
}


@torch.no_grad()
def measure(
    model: zoo.Model,
    runners: Sequence[str],
    options: harness.Options,
    rounds: int,
    tolerance: float,
) -> harness.Row:
    torch.compiler.reset()  # frees the last model's programs and frozen weights
    expected = harness.eager_result(model)
    calls = {}
    for runner in runners:
        harness.progress(f"{model.name}: preparing {runner}")
        own = replace(model, args=copy.deepcopy(model.args), kwargs=copy.deepcopy(model.kwargs))
        if runner == "inductor":  # freezing marks the parameters it sees, so it gets its own
            own = replace(own, module=copy.deepcopy(model.module))
        function, actual = harness.first_call(own, runner, options)
        harness.check(f"{model.name} under {runner}", actual, expected, tolerance)
        calls[runner] = partial(own.run, function)

    harness.progress(f"{model.name}: timing")
    times = harness.median_milliseconds(calls, rounds)
    row: harness.Row = {"model": model.name}
    if "npu" in runners:
        report = npu.report().to_dict()
        row |= {key: report[key] for key in ("device", "mode", "ops")}
    row |= {f"{runner}_ms": median for runner, median in times.items()}
    for key, (old, new) in SPEEDUPS.items():
        if old in times and new in times:
            row[key] = times[old] / times[new]
    return row


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_runners_argument(parser, RUNNERS)
    parser.add_argument(
        "--rounds",
        type=harness.positive_int,
        default=12,
        help=f"turns per runner, each of {harness.BURST} timed calls (default: %(default)s)",
    )
    parser.add_argument("--threads", type=harness.positive_int, help="default: torch's own choice")
    arguments = parser.parse_args()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    options = harness.backend_options(arguments)
    rows = [
        measure(zoo.load(name), arguments.runners, options, arguments.rounds, arguments.tolerance)
        for name in arguments.models
    ]
    means = harness.geometric_means(rows, SPEEDUPS)
    if arguments.json:
        harness.print_json(options=options, models=rows, geometric_mean=means)
    else:
        harness.print_table(rows, COLUMNS, means)
        print("\nMedian times. A ratio is a speed-up: above 1 is faster.")


if __name__ == "__main__":
    harness.run_script(main)
