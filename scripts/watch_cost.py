"""What the range watch adds to Qualcomm's own estimate of a model's time on `hexagon`.

The estimate comes from the vendor's compiler, for a car chip (SA8255). Nothing is run, and it is no
phone's latency. It has no cost for some ops, so their count stands beside each figure.
"""

import contextlib
import csv
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate

import harness
import torch_npu_backend as npu
import zoo
from torch_npu_backend._devices.hexagon import child, vendor

CHIP = "52"  # the compiler has a model of time only for its car chips
TIME = "Simulated (Accelerator exec time us)"
UNCOSTED = "Missing Ops (Number of Ops with no Costs associated)"


class Estimated(npu.DeviceError):
    """Ends a build, with the microseconds and the count of uncosted ops as its arguments."""


def estimate_in_place_of_compiling(model: Path, *_: Any) -> None:
    # The compiler also writes to the working folder.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        profile = Path(folder, "profile.csv")
        settings = {"profiling_level": "basic", "profiling_file_path": str(profile)}
        vendor.open_session(model, "CPU", {"soc_model": CHIP, **settings})
        rows = list(csv.DictReader(profile.read_text().splitlines()))
    raise Estimated(
        *(sum(int(r["Time"]) for r in rows if r["Event Identifier"] == e) for e in (TIME, UNCOSTED))
    )


def estimate(model: zoo.Model, precision: str) -> tuple[int, int]:
    torch.compiler.reset()
    options: harness.Options = {"device": "hexagon", "precision": precision}
    options |= {"cache_dir": None, "fallback": False}
    fast = torch.compile(model.module, backend="npu", fullgraph=True, options=options)
    try:
        with (
            torch.no_grad(),
            mock.patch.object(child, "compile_model", estimate_in_place_of_compiling),
        ):
            model.run(fast)
    except Estimated as estimated:
        return estimated.args[0], estimated.args[1]
    raise harness.MeasurementError(f"{model.name} built nothing for hexagon")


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
