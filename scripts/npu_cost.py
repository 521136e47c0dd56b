"""Qualcomm's own estimate of each model's time on `hexagon`, beside the export route's.

The estimate comes from the vendor's compiler, for a car chip (SA8255), and is no phone's latency.
It has no cost for some ops, so their count stands beside each figure. The export route is
torch.onnx.export and then the QNN provider, and what that leaves to the CPU counts for nothing.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import harness
import torch_npu_backend as npu
import zoo
from harness import export_route
from torch_npu_backend._base.options import read_options
from torch_npu_backend._devices.contract import Rejected
from torch_npu_backend._devices.hexagon import provider
from torch_npu_backend._devices.hexagon.estimate import estimate_model

MODELS = (*zoo.ZOO, "others:convnext", "others:swin", "others:mobilenet_v2")
COLUMNS = {
    "model": ("model", ""),
    "shortcuts": ("the NPU's own", ""),
    "microseconds": ("µs", ",.0f"),
    "uncosted": ("uncosted", "d"),
    "unwatched": ("µs without\nthe watch", ",.0f"),
    "unwatched_uncosted": ("uncosted", "d"),
    "export": ("µs of the\nexport route", ",.0f"),
    "export_uncosted": ("uncosted", "d"),
    "speedup": ("speed over\nthat route", ".2f"),
}


def ours(model: zoo.Model, options: harness.Options, tried: bool) -> tuple[float, int, str]:
    if tried:  # the estimate then is of the lowering that passed
        torch.compiler.reset()
        harness.first_call(model, "npu", options)
    cost = npu.estimate(model.module, *model.args, options=options, kwargs=model.kwargs)
    return cost.microseconds, cost.uncosted, ", ".join(cost.shortcuts)


def exported(model: zoo.Model, options: harness.Options) -> harness.Row:
    """Empty if the vendor can't compile it."""
    chosen = provider.choose_provider(read_options(options), provider.discover().mode)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        export_route.Flattened(model).eval().export(path)
        try:
            cost = estimate_model(path, chosen, whole=False)
        except (Rejected, npu.UnsupportedError) as failure:
            harness.progress(f"{model.name}: the export route failed: {failure}")
            return {}
    return {"export": cost.microseconds, "export_uncosted": cost.uncosted}


@torch.no_grad()
def measure(name: str, arguments: argparse.Namespace) -> harness.Row:
    harness.progress(name)
    model, tried = zoo.load(name), not arguments.no_trial
    options = harness.backend_options(arguments) | {"device": "hexagon"}
    time, uncosted, shortcuts = ours(model, options, tried)
    row = {"model": name, "shortcuts": shortcuts, "microseconds": time, "uncosted": uncosted}
    if arguments.unwatched:
        bare = ours(model, options | {"precision": "fp16"}, tried)
        row |= {"unwatched": bare[0], "unwatched_uncosted": bare[1]}
    theirs = exported(model, options)
    return row | theirs | ({"speedup": theirs["export"] / time} if theirs else {})


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--unwatched", action="store_true", help="also without the range watch")
    parser.add_argument(
        "--no-trial",
        action="store_true",
        help="emulate nothing, and assume that the NPU's own ops are accurate enough",
    )
    parser.set_defaults(models=MODELS)
    arguments = parser.parse_args()
    rows = [measure(name, arguments) for name in arguments.models]
    compared = [row for row in rows if "speedup" in row]
    means = harness.geometric_means(compared, ["speedup"]) if compared else {}
    if arguments.json:
        harness.print_json(models=rows, geometric_mean=means)
    else:
        harness.print_table(rows, COLUMNS, means)
        print("\nThese are the vendor's estimates for a car chip, and no phone's latency.")


if __name__ == "__main__":
    harness.run_script(main)
