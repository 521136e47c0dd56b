"""Qualcomm's own estimate of one linear layer's time on `hexagon`, in each scheme.

The layer has the size of SmolLM2-135M's widest. With --token, the estimate is of one token of that
model in "w4", beside the time to read its weights and cache. Nothing is run: see docs/estimate.md.
"""

from typing import Any

import torch
from tabulate import tabulate

import harness
import torch_npu_backend as npu
import zoo

INPUTS, OUTPUTS = 576, 1536
ROWS = (1, 32, 128)
CACHE_LENGTH = 512
WATCHED = {"device": "hexagon"}
OPTIONS = WATCHED | {"precision": "fp16", "fallback": False}


def print_schemes() -> None:
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    forms: dict[str, torch.nn.Module] = {"float16": layer}
    forms |= {scheme: npu.quantize(layer, scheme=scheme) for scheme in ("w8", "w4")}
    forms["w8a16"] = npu.quantize(layer, [torch.randn(64, INPUTS)], scheme="w8a16")
    table = []
    for name, form in forms.items():
        costs = (npu.estimate(form, torch.randn(rows, INPUTS), options=OPTIONS) for rows in ROWS)
        table.append((name, *(f"{cost.microseconds} ({cost.uncosted})" for cost in costs)))
    print(tabulate(table, ("µs (uncosted ops)", *(f"{rows} rows" for rows in ROWS))))


def ddr_rate() -> float:
    """In bytes per µs. One row through a float16 layer waits for its weight alone, and the
    difference of two depths leaves out what starts and ends a program."""
    small, large = (
        npu.estimate(torch.nn.Linear(n, 1024, bias=False), torch.randn(1, n), options=OPTIONS)
        for n in (1024, 2048)
    )
    return (large.ddr_bytes - small.ddr_bytes) / (large.microseconds - small.microseconds)


@torch.no_grad()
def token_cost(layers: int | None) -> tuple[int, float, int, int]:
    """The layers, µs and uncosted ops, and the bytes of weights and cache with floats as halves."""
    model: Any = zoo.pretrained("AutoModelForCausalLM", zoo.SMOLLM2)
    model.model.layers = model.model.layers[:layers]
    config = model.config
    config.num_hidden_layers = len(model.model.layers)
    model, cache = npu.quantize(model, scheme="w4"), zoo.hugging_face().StaticCache
    kwargs = {"past_key_values": cache(config=config, max_cache_len=CACHE_LENGTH)}
    model.model(torch.tensor([[1]]), **kwargs)  # allocates the cache, all of which a token reads
    cost = npu.estimate(model, torch.tensor([[2]]), options=WATCHED, kwargs=kwargs)
    if cost.uncompiled or len(cost.programs) != 1:
        raise harness.MeasurementError(f"the token is not one program:\n{cost}")
    harness.progress(str(cost))
    held = {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}.values()
    weights = sum(x.numel() * min(x.element_size(), 2) for x in held)
    cached = sum(2 * (x.keys.numel() + x.values.numel()) for x in kwargs["past_key_values"].layers)
    return config.num_hidden_layers, cost.microseconds, cost.uncosted, weights + cached


def print_tokens(depths: list[int | None]) -> None:
    rate, table = ddr_rate(), []
    for layers, time, uncosted, size in map(token_cost, depths):
        table.append((layers, time, uncosted, size, round(size / rate), time * rate / size))
    headers = ("layers", "µs", "uncosted", "weights and cache, bytes", "µs to read them", "ratio")
    print(tabulate(table, headers, floatfmt=".2f", intfmt=","))
    print(f"\nThe vendor's model reads {rate / 1000:.1f} GB/s.")


def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument(
        "--token",
        nargs="*",
        type=harness.positive_int,
        metavar="LAYERS",
        help="estimate a token of the whole model, or of copies with only so many layers",
    )
    depths = parser.parse_args().token
    if depths is None:
        print_schemes()
    else:
        print_tokens(depths or [None])


if __name__ == "__main__":
    harness.run_script(main)
