"""What w8 and w4 cost a language model in perplexity on host, and what they save in bytes.

The calibration is one half of the Python language reference. The text "reference" is its other
half, and each FILE is a text of another kind.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import harness
import torch_npu_backend as npu
import zoo
from harness import Row
from measure.quantization import compiled
from zoo import samples

WINDOW = 512  # tokens of context
SCHEMES = ("w8", "w4", "w4-calibrated")
COLUMNS = {
    "scheme": ("scheme", ""),
    "text": ("text", ""),
    "tokens": ("tokens", "d"),
    "perplexity": ("perplexity", ".2f"),
    "rise": ("over\nfp32", "+.1%"),
    "megabytes": ("state,\nMB", ".1f"),
    "size": ("size\nvs fp32", ".3f"),
    "seconds": ("CPU seconds\nto quantize", ".0f"),
    "cpu": ("cpu\nops", "d"),
}


def windows(tokenizer: Any, name: str, paragraphs: list[str], most: int) -> Tensor:
    ids = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False).input_ids)
    if len(ids) < WINDOW:
        raise harness.MeasurementError(f"{name} has fewer than {WINDOW} tokens of prose")
    return ids.unfold(0, WINDOW, WINDOW)[:most].contiguous()


def read_prose(path: Path) -> list[str]:
    try:
        return samples.prose(block.strip() for block in path.read_text("utf-8").split("\n\n"))
    except (OSError, UnicodeError) as error:
        raise harness.MeasurementError(f"can't read {path}: {error}") from None


def state_bytes(model: nn.Module) -> int:
    """Tied tensors count once."""
    return sum({x.data_ptr(): x.nbytes for x in model.state_dict().values()}.values())


def perplexity(model: Any, text: Tensor) -> float:
    losses = []
    for window in text:
        logits = model(input_ids=window[None], use_cache=False).logits[0].float()
        losses.append(nn.functional.cross_entropy(logits[:-1], window[1:]).item())
    return math.exp(sum(losses) / len(losses))


def measure(arguments: argparse.Namespace) -> list[Row]:
    tokenizer = zoo.hugging_face().AutoTokenizer.from_pretrained(arguments.model)
    prose = {"reference": samples.paragraphs("evaluation")}
    prose |= {str(path): read_prose(path) for path in arguments.files}
    texts = {name: windows(tokenizer, name, prose[name], arguments.windows) for name in prose}
    seen = windows(tokenizer, "calibration", samples.paragraphs("calibration"), arguments.examples)
    calibration = [{"input_ids": window[None], "use_cache": False} for window in seen]
    floats = zoo.pretrained("AutoModelForCausalLM", arguments.model)
    dtype = getattr(torch, arguments.dtype)
    settings = {"group_size": arguments.group_size, "exempt": arguments.exempt}
    recipes: dict[str, tuple[str, list[Any]] | None] = {
        "fp32": None,
        "w8": ("w8", []),
        "w4": ("w4", []),
        "w4-calibrated": ("w4", calibration),
    }
    rows: list[Row] = []
    exact: dict[str, float] = {}
    for label, recipe in recipes.items():
        if recipe and label not in arguments.schemes:
            continue
        harness.progress(label)
        torch.compiler.reset()
        start = time.process_time()
        model = npu.quantize(floats, recipe[1], scheme=recipe[0], **settings) if recipe else floats
        model = model.to(dtype) if recipe else model
        shared = {
            "seconds": time.process_time() - start,
            "megabytes": state_bytes(model) / 1e6,
            "size": state_bytes(model) / state_bytes(floats),
        }
        fast = compiled(model, arguments)
        for name, text in texts.items():
            value = perplexity(fast, text)
            row = {"scheme": label, "text": name, "tokens": text.numel(), "perplexity": value}
            rise = value / exact.setdefault(name, value) - 1
            rows.append(row | shared | {"rise": rise, "cpu": npu.report().ops["cpu"]})
    return rows


@torch.no_grad()
def main() -> None:
    parser, count = harness.argument_parser(__doc__, models=False), harness.positive_int
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="plain English text")
    parser.add_argument("--model", default=zoo.SMOLLM2)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="of the quantized models' activations",
    )
    parser.add_argument("--exempt", nargs="+", default=[], help="layers to leave in floats")
    parser.add_argument("--group-size", type=count, default=32, help="for w4")
    parser.add_argument("--windows", type=count, default=6, help=f"of {WINDOW} tokens, per text")
    parser.add_argument("--examples", type=count, default=8, help="windows of calibration")
    arguments = parser.parse_args()
    rows = measure(arguments)
    if arguments.json:
        harness.print_json(data=samples.TEXT_SOURCE, rows=rows)
    else:
        harness.print_table(rows, COLUMNS)


if __name__ == "__main__":
    harness.run_script(main)
