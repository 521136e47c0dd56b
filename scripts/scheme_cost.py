"""Qualcomm's own estimate of one linear layer's time on `hexagon`, in each scheme.

The layer has the size of SmolLM2-135M's widest. Nothing is run: see docs/estimate.md.
"""

import torch
from tabulate import tabulate

import harness
import torch_npu_backend as npu

INPUTS, OUTPUTS = 576, 1536
ROWS = (1, 32, 128)
OPTIONS = {"device": "hexagon", "precision": "fp16", "fallback": False}


def main() -> None:
    harness.argument_parser(__doc__, models=False).parse_args()
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    forms: dict[str, torch.nn.Module] = {"float16": layer}
    forms |= {scheme: npu.quantize(layer, scheme=scheme) for scheme in ("w8", "w4")}
    forms["w8a16"] = npu.quantize(layer, [torch.randn(64, INPUTS)], scheme="w8a16")
    table = []
    for name, form in forms.items():
        costs = (npu.estimate(form, torch.randn(rows, INPUTS), options=OPTIONS) for rows in ROWS)
        table.append((name, *(f"{cost.microseconds} ({cost.uncosted})" for cost in costs)))
    print(tabulate(table, ("µs (uncosted ops)", *(f"{rows} rows" for rows in ROWS))))


if __name__ == "__main__":
    harness.run_script(main)
