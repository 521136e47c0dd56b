"""Where a model's time goes, task by task, and what profiling itself costs."""

import timeit
from functools import partial

import torch

import harness
import torch_npu_backend as npu
import zoo


@torch.no_grad()
def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("model", type=harness.model_name, help=f"of the zoo, or {zoo.SPEC_FORMS}")
    parser.add_argument("--calls", type=harness.positive_int, default=10)
    parser.add_argument("--trace", metavar="FILE", help="write a Chrome trace")
    parser.add_argument("--overhead", action="store_true", help="also time calls with no profile")
    arguments = parser.parse_args()
    model = zoo.load(arguments.model)
    function, _ = harness.first_call(model, "npu", harness.backend_options(arguments))
    call = partial(model.run, function)
    with npu.profile() as profile:
        for _ in range(arguments.calls):
            call()

    def profiled() -> None:
        with npu.profile():
            call()

    figures = {}
    if arguments.overhead:
        times = harness.median_milliseconds({"plain": call, "profiled": profiled}, rounds=60)
        with npu.profile() as beside:
            seconds = timeit.timeit(call, number=100)
        figures = {
            "profiled / plain": times["profiled"] / times["plain"],
            "tasks / whole call": beside.to_dict()["task_us"] / 1e6 / seconds,
        }
    if arguments.trace:
        profile.export_chrome_trace(arguments.trace)
    if arguments.json:
        harness.print_json(**profile.to_dict(), **figures)
    else:
        print(harness.describe_machine(), profile.table(), sep="\n\n")
        for name, ratio in figures.items():
            print(f"{name}: {ratio:.3f}")


if __name__ == "__main__":
    harness.run_script(main)
