"""Qualcomm's own estimate of one linear layer's time on `hexagon`, in each scheme.

The layer has the size of SmolLM2-135M's widest. See `watch_cost.py` for what the estimate is.
"""

import torch
from tabulate import tabulate

import harness
import torch_npu_backend as npu
import watch_cost
import zoo

INPUTS, OUTPUTS = 576, 1536
ROWS = (1, 32, 128)


def main() -> None:
    harness.argument_parser(__doc__, models=False).parse_args()
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    forms: dict[str, torch.nn.Module] = {"float16": layer}
    forms |= {scheme: npu.quantize(layer, scheme=scheme) for scheme in ("w8", "w4")}
    forms["w8a16"] = npu.quantize(layer, [torch.randn(64, INPUTS)], scheme="w8a16")
    table = []
    for name, form in forms.items():
        models = (zoo.Model(name, form, (torch.randn(rows, INPUTS),)) for rows in ROWS)
        costs = (watch_cost.estimate(model, "fp16") for model in models)
        table.append((name, *(f"{time} ({uncosted})" for time, uncosted in costs)))
    print(tabulate(table, ("µs (uncosted ops)", *(f"{rows} rows" for rows in ROWS))))


if __name__ == "__main__":
    harness.run_script(main)
