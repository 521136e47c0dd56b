"""Train a ResNet and a BERT: each step's loss beside eager's, and the time of a whole step.

resnet18 starts from random weights, on images of 224 x 224, with SGD and momentum.
minilm is fine-tuned as a classifier, with dropout and AdamW.
"""

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo

COLUMNS = {
    "model": ("model", ""),
    "eager_ms": ("eager\nms", ".1f"),
    "inductor_ms": ("inductor\nms", ".1f"),
    "npu_ms": ("npu\nms", ".1f"),
    "speedup": ("npu vs\neager", ".2f"),
    "first_loss": ("first\nloss", ".4f"),
    "last_loss": ("last\nloss", ".4f"),
    "gap": ("largest gap\nto eager's", ".1e"),
}


@dataclass(frozen=True)
class Task:
    model: Any
    batch: zoo.Inputs
    optimiser: Callable[[Any], torch.optim.Optimizer]


def resnet18(arguments: argparse.Namespace) -> Task:
    transformers, rows = zoo.hugging_face(), arguments.batch
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    config.problem_type = "single_label_classification"  # or the first call sets it
    images = torch.cat([zoo.image().roll(29 * row, 3).roll(row, 1) for row in range(rows)])
    return Task(
        transformers.ResNetForImageClassification(config),
        {"pixel_values": images, "labels": torch.arange(rows) % 1000},
        partial(torch.optim.SGD, lr=1e-4, momentum=0.9, fused=True),
    )


def minilm(arguments: argparse.Namespace) -> Task:
    """On passages of the sample text, padded, and labelled by the half that they start in."""
    model = zoo.pretrained("AutoModelForSequenceClassification", zoo.MINILM)
    model.config.problem_type = "single_label_classification"
    tokenizer = zoo.hugging_face().AutoTokenizer.from_pretrained(zoo.MINILM)
    words, rows, tokens = zoo.TEXT.split(), arguments.batch, arguments.tokens
    starts = [row * len(words) // rows for row in range(rows)]
    texts = [" ".join(words[start : start + tokens]) for start in starts]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=tokens, return_tensors="pt")
    labels = torch.tensor([2 * row // rows for row in range(rows)])
    optimiser = partial(torch.optim.AdamW, lr=2e-5, fused=True)
    return Task(model, dict(batch) | {"labels": labels}, optimiser)


TASKS = {"resnet18": resnet18, "minilm": minilm}


def trainer(task: Task, runner: str, options: harness.Options) -> Callable[[], float]:
    """A function that takes one step on its own copy of the model, and returns the loss."""
    model = copy.deepcopy(task.model).train()
    optimiser = task.optimiser(model.parameters())
    if runner != "eager":
        chosen = options if runner == "npu" else None
        compile_: Any = torch.compile
        model = compile_(model, backend=runner, options=chosen, isolate_recompiles=True)

    def step() -> float:
        loss = model(**task.batch).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


def measure(name: str, arguments: argparse.Namespace) -> harness.Row:
    torch.manual_seed(0)
    task, options = TASKS[name](arguments), harness.backend_options(arguments)
    runners = dict.fromkeys(["eager", *arguments.runners, "npu"])
    steps = {runner: trainer(task, runner, options) for runner in runners}
    losses = {}
    for runner, step in steps.items():
        harness.progress(f"training {name} with {runner}")
        torch.manual_seed(1)
        # Inductor draws other dropout masks, so its losses can't be compared.
        losses[runner] = [step() for _ in range(1 if runner == "inductor" else arguments.steps)]
    ours, eagers = torch.tensor(losses["npu"]), torch.tensor(losses["eager"])
    harness.check(f"the loss of {name}", ours, eagers, arguments.tolerance)

    times = harness.median_milliseconds(steps, arguments.rounds)
    return {
        "model": name,
        **{f"{runner}_ms": time for runner, time in times.items()},
        "speedup": times["eager"] / times["npu"],
        "first_loss": losses["npu"][0],
        "last_loss": losses["npu"][-1],
        "gap": (ours - eagers).abs().max().item(),
        "losses": losses,
    }


def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    harness.add_names_argument(parser, "models", TASKS)
    harness.add_runners_argument(parser, ("eager", "inductor", "npu"))
    parser.add_argument("--steps", type=harness.positive_int, default=5, help="losses to compare")
    parser.add_argument("--rounds", type=harness.positive_int, default=3, help="of timing")
    parser.add_argument("--batch", type=harness.positive_int, default=8)
    parser.add_argument("--tokens", type=harness.positive_int, default=64)
    arguments = parser.parse_args()
    rows = [measure(name, arguments) for name in arguments.models]
    if arguments.json:
        harness.print_json(models=rows, ops=npu.report().ops)
    else:
        harness.print_table(rows, COLUMNS)
        print(f"\nOps of the forward and backward graphs: {npu.report().ops}")


if __name__ == "__main__":
    harness.run_script(main)
