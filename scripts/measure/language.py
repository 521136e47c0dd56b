"""A language model beside llama.cpp at 16, 8 and 4 bits: reading a prompt, and writing tokens.

Both get the same checkpoint, prompt and threads, and choose each token greedily. The prompt's time
runs from the call to the first new token, and the tokens' time from there to the return. Ours is
all of transformers' `generate()`. llama.cpp's is a bare loop around its C interface.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo
from harness import Row, generation, gguf_peer
from zoo import samples

# The least cosine of the first logits with float32's, which shows that both run the same model.
MIN_COSINE = {16: 0.99, 8: 0.99, 4: 0.8}
COLUMNS = {
    "bits": ("bits", "d"),
    "prompt_npu": ("prompt, tokens/s\nnpu", ".0f"),
    "prompt_peer": ("\nllama.cpp", ".0f"),
    "prompt_ratio": ("\nratio", ".2f"),
    "tokens_npu": ("writing, tokens/s\nnpu", ".1f"),
    "tokens_peer": ("\nllama.cpp", ".1f"),
    "tokens_ratio": ("\nratio", ".2f"),
    "cosine_npu": ("cosine with fp32\nnpu", ".4f"),
    "cosine_peer": ("\nllama.cpp", ".4f"),
    "cpu": ("cpu\nops", "d"),
}

Reply = Callable[[], float]  # writes one, and returns when its first token came


class Clock:
    """A streamer for `generate()`, which puts the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def ours(model: Any, prompt: torch.Tensor, arguments: argparse.Namespace) -> tuple[Reply, Any]:
    """A way to reply, and the first logits."""
    fast = generation.compiled_copy(model, harness.backend_options(arguments))
    settings = {
        "attention_mask": torch.ones_like(prompt),
        "do_sample": False,
        "max_new_tokens": 1 + arguments.tokens,
        "eos_token_id": model.config.vocab_size,  # looked for as usual, and never found
        "cache_implementation": arguments.cache,
        "disable_compile": True,
    }

    def reply() -> float:
        fast.generate(prompt, streamer=(clock := Clock()), **settings)
        return clock.times[1]

    first = fast.generate(prompt, output_logits=True, return_dict_in_generate=True, **settings)
    reply()  # the second time may start from a cache that exists
    return reply, first.logits[0][0]


def theirs(path: Path, prompt: list[int], tokens: int) -> tuple[Reply, Any]:
    peer = gguf_peer.Peer(path, len(prompt) + 1 + tokens)

    def reply() -> float:
        stream = peer.generate(prompt)
        next(stream)
        first = time.perf_counter()
        list(itertools.islice(stream, tokens))
        return first

    return reply, torch.tensor(peer.logits(prompt))


def median_seconds(replies: Mapping[str, Reply], rounds: int) -> dict[tuple[str, str], float]:
    """In turns, so that drift in the machine's speed falls on both alike."""
    seconds: dict[tuple[str, str], list[float]] = {}
    with torch.compiler.set_stance("fail_on_recompile"):
        for _, (runner, reply) in itertools.product(range(rounds), replies.items()):
            harness.wait_until_idle()
            start, first, end = time.perf_counter(), reply(), time.perf_counter()
            seconds.setdefault(("prompt", runner), []).append(first - start)
            seconds.setdefault(("tokens", runner), []).append(end - first)
    return {key: statistics.median(values) for key, values in seconds.items()}


def measure(bits: int, prompt: torch.Tensor, folder: Path, arguments: argparse.Namespace) -> Row:
    harness.progress(f"{bits} bits")
    torch.compiler.reset()
    model = zoo.pretrained("AutoModelForCausalLM", arguments.model)
    expected = model(prompt, logits_to_keep=1).logits[0, 0]
    path = folder / f"{Path(arguments.model).name}-{gguf_peer.KINDS[bits]}.gguf"
    if not path.exists():
        gguf_peer.write(model, bits, path)
    load = zoo.hugging_face().AutoModelForCausalLM.from_pretrained
    dtype = "auto" if bits == 16 and arguments.dtype == "float32" else arguments.dtype
    model = load(arguments.model, dtype=dtype)
    model = npu.quantize(model, scheme=f"w{bits}") if bits < 16 else model
    runners = {
        "npu": ours(model, prompt, arguments),
        "peer": theirs(path, prompt[0].tolist(), arguments.tokens),
    }
    row: Row = {"bits": bits, "cpu": npu.report().ops["cpu"]}
    for runner, (_, logits) in runners.items():
        centred = (x.float() - x.float().mean() for x in (logits, expected))
        row[f"cosine_{runner}"] = cosine = harness.compare_tensors(*centred)[1]
        if cosine < MIN_COSINE[bits]:
            raise harness.MeasurementError(f"{runner}'s logits have a cosine of {cosine:.3f}")
    seconds = median_seconds(
        {name: reply for name, (reply, _) in runners.items()}, arguments.rounds
    )
    for part, count in ("prompt", arguments.prompt), ("tokens", arguments.tokens):
        row |= {f"{part}_{runner}": count / seconds[part, runner] for runner in runners}
        row[f"{part}_ratio"] = seconds[part, "peer"] / seconds[part, "npu"]
    return row


def parse_arguments() -> argparse.Namespace:
    parser, count = harness.argument_parser(__doc__, models=False), harness.positive_int
    parser.add_argument("--model", default=zoo.SMOLLM2)
    parser.add_argument("--bits", nargs="+", type=int, choices=(16, 8, 4), default=[16, 8, 4])
    parser.add_argument(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="of our model; by default the checkpoint's. float32 applies only to 8 and 4 bits",
    )
    parser.add_argument("--cache", choices=("static", "dynamic"), default="static")
    parser.add_argument("--prompt", type=count, default=128, help="tokens to read")
    parser.add_argument("--tokens", type=count, default=64, help="to write after the first")
    parser.add_argument("--rounds", type=count, default=5)
    parser.add_argument("--exports", type=Path, help="a folder in which to keep the GGUF files")
    return parser.parse_args()


def prompt_of(arguments: argparse.Namespace) -> torch.Tensor:
    tokenizer = zoo.hugging_face().AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer("\n\n".join(samples.paragraphs("evaluation")), verbose=False).input_ids
    if len(ids) < arguments.prompt:
        raise harness.MeasurementError(f"the text has only {len(ids)} tokens")
    return torch.tensor([ids[: arguments.prompt]])


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    prompt = prompt_of(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.exports or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        rows = [measure(bits, prompt, folder, arguments) for bits in arguments.bits]
    if arguments.json:
        sizes = {"prompt": arguments.prompt, "tokens": arguments.tokens}
        harness.print_json(model=arguments.model, **sizes, rows=rows)
    else:
        harness.print_table(rows, COLUMNS)


if __name__ == "__main__":
    harness.run_script(main)
