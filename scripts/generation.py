"""Greedy `generate()` with a KV cache: eager's tokens, and tokens per second beside eager."""

import copy
from functools import partial
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo

PROMPT = "Explain why the sky is blue, and why sunsets are red."
COLUMNS = {
    "cache": ("KV cache", ""),
    "eager": ("eager\ntokens/s", ".1f"),
    "npu": ("npu\ntokens/s", ".1f"),
    "ratio": ("npu\nvs eager", ".2f"),
    "graphs": ("graphs", "d"),
    "cpu": ("cpu\nops", "d"),
}


def compiled_copy(model: Any, options: harness.Options) -> Any:
    """`generate` calls `forward`, so that is what to compile. The copy shares the weights."""
    twin = copy.copy(model)
    twin.forward = torch.compile(twin.forward, backend="npu", options=options)
    return twin


def generate(model: Any, inputs: zoo.Inputs, cache: str, tokens: int) -> torch.Tensor:
    return model.generate(
        **inputs,
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        cache_implementation=cache,
        disable_compile=True,
    )


@torch.no_grad()
def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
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
        rates = {name: 1e3 * arguments.tokens / time for name, time in times.items()}
        report = npu.report()
        placement = {"graphs": report.graphs, "cpu": report.ops["cpu"]}
        rows.append({"cache": cache, **rates, "ratio": rates["npu"] / rates["eager"], **placement})
    if arguments.json:
        harness.print_json(model=arguments.model, caches=rows)
    else:
        harness.print_table(rows, COLUMNS)
        print("\nThe tokens are eager's. The time includes the prompt and generate()'s own Python.")


if __name__ == "__main__":
    harness.run_script(main)
