"""What the range watch adds to Qualcomm's own estimate of a model's time on `hexagon`.

The estimate comes from the vendor's compiler, for a car chip (SA8255). Nothing is run, and it is no
phone's latency. It has no cost for some ops, so their count stands beside each figure.
"""

import statistics

from tabulate import tabulate

import harness
import torch_npu_backend as npu
import zoo


def estimate(model: zoo.Model, precision: str) -> tuple[float, int]:
    options = {"device": "hexagon", "precision": precision, "fallback": False}
    cost = npu.estimate(model.module, *model.args, options=options, kwargs=model.kwargs)
    return cost.microseconds, cost.uncosted


def main() -> None:
    parser = harness.argument_parser(__doc__)
    rows = []
    for name in parser.parse_args().models or zoo.ZOO:
        model = zoo.load(name)
        bare, watched = estimate(model, "fp16"), estimate(model, "auto")
        rows.append((model.name, *bare, *watched, watched[0] / bare[0]))
    headers = ("model", "µs unwatched", "uncosted", "µs watched", "uncosted", "ratio")
    print(tabulate(rows, headers, floatfmt=".3f"))
    print(f"\nGeometric mean: {statistics.geometric_mean(row[-1] for row in rows):.3f}")


if __name__ == "__main__":
    harness.run_script(main)
