"""The memory that a language model's packed weights take on host, at one length and at several.

Each length is compiled first, so that the compiler's own memory isn't counted. Then the packed
weights are dropped, and the growth of resident memory is measured as each length runs again.
"""

import gc
from collections.abc import Sequence
from typing import Any

import psutil
import torch

import harness
import torch_npu_backend as npu
import zoo
from harness import generation
from measure import quantization

SCHEMES = ("fp32", "w8", "w4", "w8a8")


def resident_megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def measure(model: Any, prompts: Sequence[torch.Tensor], options: harness.Options) -> harness.Row:
    torch.compiler.reset()
    fast = torch.compile(model, backend="npu", options=options, dynamic=False)
    for ids in prompts:
        fast(ids, use_cache=False)
    npu.refresh_weights()
    row, before = {"weights": quantization.matmul_bytes(model) / 1e6}, resident_megabytes()
    for ids in prompts:
        fast(ids, use_cache=False)
        row[f"after {ids.numel()}"] = growth = resident_megabytes() - before
    return row | {"copies": growth / row["weights"], "cpu": npu.report().ops["cpu"]}


@torch.no_grad()
def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("--model", default=zoo.SMOLLM2)
    parser.add_argument("--tokens", nargs="+", type=harness.positive_int, default=[1, 128])
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    arguments = parser.parse_args()
    model = zoo.pretrained("AutoModelForCausalLM", arguments.model)
    tokenizer = zoo.hugging_face().AutoTokenizer.from_pretrained(arguments.model)
    text = tokenizer([generation.PROMPT], return_tensors="pt").input_ids
    prompts = [text.repeat(1, count)[:, :count].clone() for count in arguments.tokens]
    options, rows = harness.backend_options(arguments) | {"device": "host", "freeze": True}, []
    for scheme in arguments.schemes:
        harness.progress(scheme)
        calibration = [{"input_ids": text, "use_cache": False}] if scheme == "w8a8" else []
        own = model if scheme == "fp32" else npu.quantize(model, calibration, scheme=scheme)
        rows.append({"scheme": scheme, **measure(own, prompts, options)})
    if arguments.json:
        return harness.print_json(model=arguments.model, schemes=rows)
    columns = {"scheme": ("scheme", ""), "weights": ("matmul\nweights, MB", ".1f")}
    columns |= {f"after {n}": (f"growth after\n{n} tokens, MB", ".1f") for n in arguments.tokens}
    harness.print_table(rows, columns | {"copies": ("copies", ".2f"), "cpu": ("cpu\nops", "d")})


if __name__ == "__main__":
    harness.run_script(main)
