"""Greedy `generate()` with a KV cache: eager's tokens, and tokens per second beside eager."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo
from harness.generation import PROMPT, compiled_copy, generate, multiplies
from torch_npu_backend._devices.host.limits import measure_limits

COLUMNS = {
    "cache": ("KV cache", ""),
    "eager": ("eager\ntokens/s", ".1f"),
    "npu": ("npu\ntokens/s", ".1f"),
    "ratio": ("npu\nvs eager", ".2f"),
    "graph_share": ("graph's share\nof bandwidth", ".0%"),
    "whole_share": ("generate()'s\nshare", ".0%"),
    "graphs": ("graphs", "d"),
    "cpu": ("cpu\nops", "d"),
}


def bandwidth_shares(model: Any, call: Callable[[], Any], tokens: int) -> harness.Row:
    """The rate at which a step reads the weights, over that of a plain read of memory: for the
    compiled graph's call, and for all of `generate()`. Memory is timed between the calls."""
    weights = sum(m.weight.nbytes for m in model.modules() if multiplies(m))
    shares: dict[str, list[float]] = {"graph_share": [], "whole_share": []}
    for _ in range(5):
        limits = measure_limits(torch.get_num_threads())
        start = time.perf_counter()
        with npu.profile() as profile:
            call()
        whole = (time.perf_counter() - start) / tokens
        graph = profile.to_dict()["call_us"] / 1e6 / tokens
        for key, seconds in zip(shares, (graph, whole), strict=True):
            shares[key] += [weights / seconds / limits["bytes_per_s"]] if limits else []
    return {key: statistics.median(values) for key, values in shares.items() if values}


@torch.no_grad()
def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("--model", default=zoo.SMOLLM2)
    parser.add_argument("--tokens", type=harness.positive_int, default=48)
    parser.add_argument("--caches", nargs="+", choices=("static", "dynamic"), default=["static"])
    arguments = parser.parse_args()
    model = zoo.pretrained("AutoModelForCausalLM", arguments.model)
    tokenizer = zoo.hugging_face().AutoTokenizer.from_pretrained(arguments.model)
    inputs, rows = dict(tokenizer([PROMPT], return_tensors="pt")), []
    for cache in arguments.caches:
        torch.compiler.reset()
        models = {"eager": model, "npu": compiled_copy(model, harness.backend_options(arguments))}
        calls = {
            name: partial(generate, own, inputs, cache, arguments.tokens)
            for name, own in models.items()
        }
        for _ in range(2):  # the second time starts from a cache that exists
            if not torch.equal(calls["npu"](), calls["eager"]()):
                raise harness.MeasurementError(f"with a {cache} cache the tokens differ")
        times = harness.median_milliseconds(calls, rounds=2)
        rates = {name: 1e3 * arguments.tokens / ms for name, ms in times.items()}
        report = npu.report()
        placement = {"graphs": report.graphs, "cpu": report.ops["cpu"]}
        if report.mode == "cpu":
            placement |= bandwidth_shares(model, calls["npu"], arguments.tokens)
        rows.append({"cache": cache, **rates, "ratio": rates["npu"] / rates["eager"], **placement})
    if arguments.json:
        harness.print_json(model=arguments.model, caches=rows)
    else:
        harness.print_table(rows, COLUMNS)
        print("\nThe tokens are eager's. The time includes the prompt and generate()'s own Python.")


if __name__ == "__main__":
    harness.run_script(main)
