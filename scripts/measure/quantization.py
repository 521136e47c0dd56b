"""What quantization costs in accuracy, and gains in size and speed.

tokens        a language model with w8 and w4 on host: tokens per second, beside our own float32
resnet        ResNet-50 with w8a8: the cosine of its logits to float32
resnet-speed  the same on host: milliseconds, beside our float32 and ONNX Runtime's int8
minilm        MiniLM with w8a16: the cosine of its sentence embeddings

The cosines are measured on host and on hexagon, or on --device. See also perplexity.py.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

import harness
import torch_npu_backend as npu
import zoo
from harness import Row, generation
from zoo import samples

SENTENCE_TOKENS, SENTENCES_PER_BATCH = 64, 2
COLUMNS = {
    "scheme": ("scheme", ""),
    "device": ("device", ""),
    "tokens_per_second": ("tokens/s", ".1f"),
    "milliseconds": ("ms", ".1f"),
    "speed": ("speed\nvs fp32", ".2f"),
    "inputs": ("inputs", "d"),
    "cosine": ("least\ncosine", ".4f"),
    "mean_cosine": ("mean\ncosine", ".4f"),
    "same_class": ("same\ntop class", "d"),
    "regions": ("regions", "d"),
    "cpu": ("cpu\nops", "d"),
}


def compiled(model: nn.Module, arguments: argparse.Namespace, device: str = "host") -> Any:
    options = harness.backend_options(arguments) | {"device": device}
    compile_: Any = torch.compile
    return compile_(model, backend="npu", options=options, dynamic=False, isolate_recompiles=True)


def placement() -> Row:
    report = npu.report()
    return {"regions": report.regions, "cpu": report.ops["cpu"]}


def language_models(arguments: argparse.Namespace) -> tuple[dict[str, Any], Any]:
    model = zoo.pretrained("AutoModelForCausalLM", arguments.model)
    quantize = partial(
        npu.quantize, model, group_size=arguments.group_size, exempt=arguments.exempt
    )
    models = {"fp32": model} | {scheme: quantize(scheme=scheme) for scheme in ("w8", "w4")}
    return models, zoo.hugging_face().AutoTokenizer.from_pretrained(arguments.model)


def matmul_bytes(model: nn.Module) -> int:
    """Of the weights that the layers hold, with their scales."""
    states = (layer.state_dict() for layer in model.modules() if generation.multiplies(layer))
    return sum(x.nbytes for state in states for name, x in state.items() if name != "bias")


def tokens(arguments: argparse.Namespace) -> list[Row]:
    models, tokenizer = language_models(arguments)
    inputs = dict(tokenizer([generation.PROMPT], return_tensors="pt"))
    options, calls, cpu = harness.backend_options(arguments) | {"device": "host"}, {}, {}
    # They share the code of `forward`, and each needs a few graphs.
    with torch._dynamo.config.patch(recompile_limit=8 * len(models)):
        for scheme, model in models.items():
            fast, before = generation.compiled_copy(model, options), npu.report().ops["cpu"]
            calls[scheme] = partial(generation.generate, fast, inputs, "static", arguments.tokens)
            expected = generation.generate(model, inputs, "static", arguments.check_tokens)
            for _ in range(2):  # the second time starts from a cache that exists
                got = calls[scheme]()[:, : expected.shape[1]]
            if not torch.equal(got, expected[:, : got.shape[1]]):
                raise harness.MeasurementError(f"with {scheme} the tokens differ from eager's")
            cpu[scheme] = npu.report().ops["cpu"] - before
    times = harness.median_milliseconds(calls, arguments.rounds)
    return [
        {
            "scheme": scheme,
            "tokens_per_second": 1e3 * arguments.tokens / time,
            "speed": times["fp32"] / time,
            "cpu": cpu[scheme],
        }
        for scheme, time in times.items()
    ]


class Logits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = zoo.load("resnet50").module

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels).logits


class Embeddings(nn.Module):
    """As sentence-transformers computes them: the mean over the real tokens, normalised."""

    def __init__(self) -> None:
        super().__init__()
        self.model = zoo.pretrained("AutoModel", zoo.MINILM)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states, real = self.model(ids, attention_mask=mask).last_hidden_state, mask[..., None]
        return nn.functional.normalize((states * real).sum(1) / real.sum(1))


def cosines(got: torch.Tensor, want: torch.Tensor) -> Row:
    each = torch.cosine_similarity(got.double(), want.double())
    return {"inputs": len(each), "cosine": each.min().item(), "mean_cosine": each.mean().item()}


def classes(got: torch.Tensor, want: torch.Tensor) -> Row:
    return cosines(got, want) | {"same_class": int((got.argmax(1) == want.argmax(1)).sum())}


def on_each_device(
    model: nn.Module,
    quantized: nn.Module,
    inputs: Sequence[tuple[torch.Tensor, ...]],
    judge: Callable[[torch.Tensor, torch.Tensor], Row],
    arguments: argparse.Namespace,
) -> list[Row]:
    inputs, rows = inputs[: arguments.batches], []
    want = torch.cat([model(*given) for given in inputs])
    for device in arguments.devices:
        torch.compiler.reset()
        fast = compiled(quantized, arguments, device)
        got = torch.cat([fast(*given) for given in inputs])
        label = f"{device} (emulator)" if npu.report().mode == "emulator" else device
        rows.append({"device": label, **judge(got, want), **placement()})
    return rows


def quantized_resnet(model: nn.Module, reduce_range: bool) -> nn.Module:
    calibration = samples.photographs("calibration")
    return npu.quantize(model, calibration, scheme="w8a8", reduce_range=reduce_range)


def resnet(arguments: argparse.Namespace) -> list[Row]:
    inputs = [(photo,) for photo in samples.photographs("evaluation")]
    model = Logits().eval()
    quantized = quantized_resnet(model, arguments.reduce_range)
    return on_each_device(model, quantized, inputs, classes, arguments)


def onnx_runtime_int8(model: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    """Its own static quantization, on the same photographs and as many threads."""
    import onnxruntime as ort
    from onnxruntime import quantization

    calibration = samples.photographs("calibration")
    feeds = ({"pixels": photo.numpy()} for photo in calibration)
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin through the others' turns.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        floats, integers = Path(folder, "floats.onnx"), Path(folder, "integers.onnx")
        torch.onnx.export(model, (calibration[0],), floats, input_names=["pixels"], verbose=False)
        quantization.quantize_static(
            floats,
            integers,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            reduce_range=True,  # as it advises for CPUs without VNNI, at no cost in speed
            activation_type=quantization.QuantType.QUInt8,
        )
        session = ort.InferenceSession(integers, settings, ["CPUExecutionProvider"])
    return lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])


def resnet_speed(arguments: argparse.Namespace) -> list[Row]:
    model = Logits().eval()
    photos = samples.photographs("evaluation")[: arguments.batches]
    runners = {
        "fp32": compiled(model, arguments),
        "w8a8": compiled(quantized_resnet(model, False), arguments),
        "w8a8, reduced range": compiled(quantized_resnet(model, True), arguments),
        "ONNX Runtime int8": onnx_runtime_int8(model),
    }
    want = torch.cat(list(map(model, photos)))
    accuracy = {
        name: classes(torch.cat(list(map(run, photos))), want) for name, run in runners.items()
    }
    if placement()["cpu"]:
        raise harness.MeasurementError(f"some ops left host:\n{npu.report()}")
    calls = {name: partial(run, photos[0]) for name, run in runners.items()}
    times = harness.median_milliseconds(calls, arguments.rounds)
    return [
        {"scheme": name, "milliseconds": time, "speed": times["fp32"] / time, **accuracy[name]}
        for name, time in times.items()
    ]


def minilm(arguments: argparse.Namespace) -> list[Row]:
    tokenizer = zoo.hugging_face().AutoTokenizer.from_pretrained(zoo.MINILM)

    def batches(part: str, count: int) -> list[tuple[torch.Tensor, ...]]:
        sentences = [text.partition(". ")[0] for text in samples.paragraphs(part)[:count]]
        padding = {"padding": "max_length", "max_length": SENTENCE_TOKENS, "truncation": True}
        text = tokenizer(sentences, **padding, return_tensors="pt")
        parts = (x.split(SENTENCES_PER_BATCH) for x in (text.input_ids, text.attention_mask))
        return list(zip(*parts, strict=True))

    model = Embeddings().eval()
    quantized = npu.quantize(model, batches("calibration", 32), scheme="w8a16")
    return on_each_device(model, quantized, batches("evaluation", 8), cosines, arguments)


PARTS = {
    "tokens": (tokens, "one prompt; the time includes it, and generate()'s own Python"),
    "resnet": (resnet, samples.PHOTO_SOURCE),
    "resnet-speed": (resnet_speed, samples.PHOTO_SOURCE),
    "minilm": (minilm, samples.TEXT_SOURCE),
}


def part_name(text: str) -> str:
    name = "-".join(text.lower().replace("_", " ").split())
    if name not in PARTS:
        raise argparse.ArgumentTypeError(f"expected some of {', '.join(PARTS)}, not {text!r}")
    return name


@torch.no_grad()
def main() -> None:
    parser, count = harness.argument_parser(__doc__, models=False), harness.positive_int
    parser.add_argument("parts", nargs="*", type=part_name, default=list(PARTS), metavar="PART")
    parser.add_argument("--model", default=zoo.SMOLLM2)
    parser.add_argument("--exempt", nargs="+", default=[], help="layers of the language model")
    parser.add_argument("--group-size", type=count, default=32, help="for w4")
    parser.add_argument("--reduce-range", action="store_true", help="7-bit weights in `resnet`")
    parser.add_argument("--tokens", type=count, default=48, help="to generate")
    parser.add_argument("--check-tokens", type=count, default=8, help="to compare with eager's")
    parser.add_argument("--batches", type=count, help="the most to evaluate (default: all)")
    parser.add_argument("--rounds", type=count, default=3, help="of timing")
    arguments, results = parser.parse_args(), {}
    arguments.devices = [arguments.device] if arguments.device else ["host", "hexagon"]
    for name in arguments.parts:
        harness.progress(name)
        torch.compiler.reset()
        measure, source = PARTS[name]
        results[name] = {"data": source, "rows": measure(arguments)}
        if not arguments.json:
            harness.print_table(results[name]["rows"], COLUMNS)  # type: ignore[arg-type]
            print(f"\nData for {name}: {source}.\n", flush=True)
    if arguments.json:
        harness.print_json(**results)


if __name__ == "__main__":
    harness.run_script(main)
