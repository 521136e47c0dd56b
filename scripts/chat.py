"""Stream a language model's reply, and say where its ops ran.

    python scripts/chat.py "Why is the sky blue?" --device hexagon --quantize w4
    python scripts/chat.py --export chat.npu --device hexagon --quantize w4 --option soc=SM8750
    python scripts/chat.py "Why is the sky blue?" --package chat.npu

An export also writes the folder chat.npu.tokenizer, which must stay beside the package.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo
from harness import generation

CACHE_LENGTH = 512


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt", nargs="?")
    parser.add_argument("--model", help=f"a name on the hub, or a folder (default: {zoo.SMOLLM2})")
    parser.add_argument("--package", type=Path, help="run a package that --export has written")
    parser.add_argument("--export", type=Path, metavar="PATH", help="write the model as a package")
    parser.add_argument("--device", help="the backend's device option")
    parser.add_argument("--quantize", choices=("w8", "w4"))
    parser.add_argument("--tokens", type=harness.positive_int, default=64, help="at most so many")
    parser.add_argument(
        "--cache-length",
        type=harness.positive_int,
        help=f"tokens of the prompt and the reply together (default: {CACHE_LENGTH})",
    )
    parser.add_argument(
        "--option", action="append", type=harness.option, default=[], metavar="NAME=VALUE"
    )
    arguments = parser.parse_args()
    if not ((arguments.prompt or "").strip() or arguments.export):
        parser.error("give a prompt, or --export")
    for name in ("model", "export", "quantize", "cache_length") if arguments.package else ():
        if getattr(arguments, name):
            parser.error(
                f"--{name.replace('_', '-')} is for a model, so it can't go with --package"
            )
    if arguments.cache_length and arguments.cache_length < 3:
        parser.error("--cache-length must be at least 3")
    return arguments


def pretrained(auto_class: str, source: str | Path) -> Any:
    try:
        return getattr(zoo.hugging_face(), auto_class).from_pretrained(source)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise zoo.ModelError(f"{auto_class} can't load {source}: {cause}") from error


def encode(tokenizer: Any, prompt: str, cache_length: int) -> torch.Tensor:
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)
    else:
        inputs = tokenizer(prompt)
    if not 0 < (count := len(inputs["input_ids"])) < cache_length:
        raise zoo.ModelError(
            f"the prompt has {count} tokens, and a cache of {cache_length} takes from 1 to "
            f"{cache_length - 1}. Change the prompt, or the --cache-length of the model or export"
        )
    return torch.tensor([inputs["input_ids"]])


def reply_from_model(
    model: Any, tokenizer: Any, length: int, arguments: argparse.Namespace
) -> None:
    transformers, ids = zoo.hugging_face(), encode(tokenizer, arguments.prompt, length)
    generation.compiled_copy(model, harness.backend_options(arguments)).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        cache=transformers.StaticCache(config=model.config, max_cache_len=length),
        max_new_tokens=min(arguments.tokens, length - ids.shape[1]),
        do_sample=False,
        disable_compile=True,
        streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )


def tokenizer_folder(package: Path) -> Path:
    return package.expanduser().with_name(f"{package.name}.tokenizer")


def export(model: Any, tokenizer: Any, length: int, arguments: argparse.Namespace) -> None:
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    settings, folder = model.generation_config, tokenizer_folder(arguments.export)
    if folder.exists() and not folder.is_dir():
        raise zoo.ModelError(f"{folder} is needed for the tokenizer, and is not a folder")
    settings.update(cache_implementation="static", use_cache=True)
    # Real text gives the trial real values.
    ids = torch.tensor([tokenizer(zoo.TEXT)["input_ids"][: min(16, length - 1)]])
    tokens = torch.export.Dim("tokens", max=length - 1)
    npu.export(
        TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=length),
        (),
        arguments.export,
        kwargs={"input_ids": ids, "cache_position": torch.arange(ids.shape[1])},
        dynamic_shapes={"input_ids": {1: tokens}, "cache_position": {0: tokens}},
        options=harness.backend_options(arguments),
    )
    tokenizer.save_pretrained(folder)
    kept = zoo.hugging_face().GenerationConfig(
        max_length=length, eos_token_id=settings.eos_token_id
    )
    kept.save_pretrained(folder)
    harness.progress(f"Wrote {arguments.export} and {folder}")


def reply_from_package(package: Path, prompt: str, tokens: int, options: harness.Options) -> None:
    loaded, folder = npu.load(package, options=options), tokenizer_folder(package)
    if not folder.is_dir():
        raise zoo.ModelError(f"{folder} is missing. --export writes it beside the package")
    tokenizer, settings = (
        pretrained("AutoTokenizer", folder),
        pretrained("GenerationConfig", folder),
    )
    ids, start = encode(tokenizer, prompt, settings.max_length), 0
    ends = torch.tensor([] if settings.eos_token_id is None else settings.eos_token_id)
    streamer = zoo.hugging_face().TextStreamer(tokenizer, skip_special_tokens=True)
    for _ in range(min(tokens, settings.max_length - ids.shape[1])):
        logits = loaded(input_ids=ids, cache_position=start + torch.arange(ids.shape[1]))
        ids, start = logits[:, -1:].argmax(-1), start + ids.shape[1]
        streamer.put(ids)
        if (ids == ends).any():
            break
    streamer.end()


def print_placement() -> None:
    report = npu.report()
    ops = ", ".join(f"{count} {place}" for place, count in report.ops.items())
    lines = [
        f"\nDevice: {report.device} ({report.mode}). Ops: {ops}",
        f"Graphs: {report.graphs}. Regions: {report.regions}. Builds: {report.builds}. "
        f"Calls taken over by the CPU: {report.taken_over}",
    ]
    reasons = Counter(fallback.reason for fallback in report.fallbacks)
    lines += [f"  {count} on the CPU: {reason}" for reason, count in reasons.items()]
    print(*lines, sep="\n", file=sys.stderr)


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    if arguments.package:
        options = harness.backend_options(arguments)
        reply_from_package(arguments.package, arguments.prompt, arguments.tokens, options)
        return print_placement()
    source, length = arguments.model or zoo.SMOLLM2, arguments.cache_length or CACHE_LENGTH
    tokenizer = pretrained("AutoTokenizer", source)
    if arguments.prompt:
        encode(tokenizer, arguments.prompt, length)  # a bad prompt should not wait for a build
    # An NPU's float16 has more digits than the bfloat16 in which most models are stored.
    model = pretrained("AutoModelForCausalLM", source).float().eval()
    if arguments.quantize:
        model = npu.quantize(model, scheme=arguments.quantize)
    if not arguments.export:
        reply_from_model(model, tokenizer, length, arguments)
    else:
        export(model, tokenizer, length, arguments)
        if arguments.prompt:
            torch.compiler.reset()  # or the report would count each op twice
            reply_from_package(arguments.export, arguments.prompt, arguments.tokens, {})
    print_placement()


if __name__ == "__main__":
    harness.run_script(main)
