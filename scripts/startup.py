"""Time the first call, from just before torch.compile to the first result, in fresh processes.

Inductor (with freezing), aot_eager and npu_cold start with empty caches. npu_warm starts with the
cache that npu_cold left. Loading the model is not timed.

With --chat, time the first three turns of a chat with SmolLM2 instead: with a backend that does
nothing (dynamo), with an empty cache, with a warm one, and while saving and then using PyTorch's
precompile.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

import torch

import harness
import torch_npu_backend as npu
import zoo
from harness import chat_startup

RUNNERS = ("inductor", "aot_eager", "npu")
RATIOS = {
    "cold_over_inductor": ("npu_cold", "inductor"),
    "warm_over_aot_eager": ("npu_warm", "aot_eager"),
}
COLUMNS = {
    "model": ("model", ""),
    **{
        f"{start}_seconds": (f"{start}\ns", ".2f")
        for start in ("inductor", "aot_eager", "npu_cold", "npu_warm")
    },
    **{key: (f"{ours}\n/ {theirs}", ".2f") for key, (ours, theirs) in RATIOS.items()},
}


@torch.no_grad()
def time_first_call(
    name: str, runner: str, options: harness.Options, tolerance: float, warm: bool
) -> float:
    model = zoo.load(name)
    # Weights are mapped lazily, so this call also finishes loading them before the clock starts.
    expected = harness.eager_result(model)
    start = time.perf_counter()
    _, actual = harness.first_call(model, runner, options)
    seconds = time.perf_counter() - start
    harness.check(f"{name} under {runner}", actual, expected, tolerance)
    if warm and npu.report().to_dict()["builds"]:
        raise harness.MeasurementError(f"{name} was built again in spite of a warm cache")
    return seconds


def measure(
    name: str, runners: Sequence[str], options: harness.Options, repeats: int, tolerance: float
) -> harness.Row:
    samples = defaultdict(list)
    for runner in list(runners) * repeats:
        with harness.empty_caches() as environment:
            for start in ("npu_cold", "npu_warm") if runner == "npu" else (runner,):
                warm = start == "npu_warm"
                seconds = harness.in_fresh_process(
                    environment, time_first_call, name, runner, options, tolerance, warm
                )
                harness.progress(f"{name}: {start} took {seconds:.2f} s")
                samples[start].append(seconds)
    medians = {start: statistics.median(times) for start, times in samples.items()}
    row: harness.Row = {"model": name}
    row |= {f"{start}_seconds": median for start, median in medians.items()}
    for key, (ours, theirs) in RATIOS.items():
        if ours in medians and theirs in medians:
            row[key] = medians[ours] / medians[theirs]
    return row


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_runners_argument(parser, RUNNERS)
    parser.add_argument(
        "--repeats",
        type=harness.positive_int,
        default=1,
        help="processes per figure, of which the median is taken (default: %(default)s)",
    )
    parser.add_argument(
        "--chat", nargs="?", const="static", choices=("static", "dynamic"), help="the KV cache"
    )
    parser.add_argument("--layers", type=harness.positive_int, help="keep so many, with --chat")
    arguments = parser.parse_args()
    options = harness.backend_options(arguments, own_cache=True)
    if arguments.chat:
        starts = chat_startup.measure(arguments.layers, arguments.chat, options)
        if arguments.json:
            return harness.print_json(options=options, layers=arguments.layers, starts=starts)
        return harness.print_table(starts, chat_startup.COLUMNS)
    if arguments.layers:
        parser.error("--layers goes with --chat")
    rows = [
        measure(name, arguments.runners, options, arguments.repeats, arguments.tolerance)
        for name in arguments.models
    ]
    means = harness.geometric_means(rows, RATIOS)
    if arguments.json:
        harness.print_json(options=options, models=rows, geometric_mean=means)
    else:
        harness.print_table(rows, COLUMNS, means)
        print("\nA ratio is one of times: below 1 is faster.")


if __name__ == "__main__":
    harness.run_script(main)
