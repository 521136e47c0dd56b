"""Forty small architectures, compared with eager: are they right, and does each stay whole?

    python -m scripts.check.breadth --device hexagon --tolerance 2e-2

An architecture is whole if it is one graph and one region, and the CPU took over no call. The
status is 1 if one is wrong. Dynamo's `allow_rnn` is on, so that it traces LSTMs.
"""

import importlib.util

import torch
from torch._dynamo import config as dynamo_config

import harness
import torch_npu_backend as npu
from zoo import architectures

COLUMNS = {
    "model": ("architecture", ""),
    "field": ("field", ""),
    **{key: (key, "d") for key in ("graphs", "regions", "aicore", "aicpu", "cpu")},
    "taken_over": ("taken over", "d"),
    "error": ("error", ".1e"),
}


@torch.no_grad()
def measure(name: str, options: harness.Options) -> harness.Row:
    torch.compiler.reset()
    model = architectures.build(name)
    with dynamo_config.patch(allow_rnn=True):
        _, result = harness.first_call(model, "npu", options)
    wanted = harness.eager_result(model)
    if not any(tensor.count_nonzero() for tensor in harness.tensors(wanted)):
        raise harness.MeasurementError(f"{name} gives only zeros, which would hide any fault")
    error, _ = harness.compare(result, wanted)
    report = npu.report()
    for line in dict.fromkeys(f"{f.op} at {f.source}: {f.reason}" for f in report.fallbacks):
        harness.progress(f"{name}: {line}")
    return {
        "model": name,
        "field": architectures.KNOWN[name].field,
        "graphs": report.graphs,
        "regions": report.regions,
        **report.ops,
        "taken_over": report.taken_over,
        "error": error,
    }


def is_whole(row: harness.Row) -> bool:
    return bool(row["regions"] == row["graphs"] == 1 and not row["taken_over"])


def installed() -> list[str]:
    if importlib.util.find_spec("diffusers"):
        return list(architectures.ARCHITECTURES)
    harness.progress("The diffusion models are left out: they need the benchmark extra.")
    return [name for name, a in architectures.ARCHITECTURES.items() if a.field != "diffusion"]


def main() -> int:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument(
        "names", nargs="*", type=str.lower, metavar="NAME", help=", ".join(architectures.KNOWN)
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(architectures.KNOWN):
        parser.error(f"unknown architectures: {', '.join(sorted(unknown))}")
    options = harness.backend_options(arguments)
    rows = [measure(name, options) for name in arguments.names or installed()]
    right = sum(row["error"] <= arguments.tolerance for row in rows)
    if arguments.json:
        harness.print_json(architectures=rows)
    else:
        harness.print_table(rows, COLUMNS)
        print(f"\nOf {len(rows)}, {right} are right and {sum(map(is_whole, rows))} are whole.")
    return int(right < len(rows))


if __name__ == "__main__":
    harness.run_script(main)
