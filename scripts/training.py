"""Fine-tune MiniLM with dropout: the loss beside eager's, and a step's time beside Inductor's."""

import copy
from collections.abc import Callable
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo

COLUMNS = {
    "runner": ("runner", ""),
    "step_ms": ("step\nms", ".1f"),
    "speedup": ("vs\neager", ".2f"),
}


def labelled_batch(rows: int, tokens: int) -> zoo.Inputs:
    """Passages of the sample text, padded, and labelled by the half that they start in."""
    tokenizer = zoo.hugging_face().AutoTokenizer.from_pretrained(zoo.MINILM)
    words = zoo.TEXT.split()
    starts = [row * len(words) // rows for row in range(rows)]
    texts = [" ".join(words[start : start + tokens]) for start in starts]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=tokens, return_tensors="pt")
    return dict(batch) | {"labels": torch.tensor([2 * row // rows for row in range(rows)])}


def trainer(
    model: Any, batch: zoo.Inputs, runner: str, options: harness.Options
) -> Callable[[], float]:
    """A function that takes one AdamW step on its own copy of `model`, and returns the loss."""
    model = copy.deepcopy(model).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    if runner != "eager":
        chosen = options if runner == "npu" else None
        compile_: Any = torch.compile
        model = compile_(model, backend=runner, options=chosen, isolate_recompiles=True)

    def step() -> float:
        loss = model(**batch).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    harness.add_runners_argument(parser, ("eager", "inductor", "npu"))
    parser.add_argument("--steps", type=harness.positive_int, default=20)
    parser.add_argument("--batch", type=harness.positive_int, default=8)
    parser.add_argument("--tokens", type=harness.positive_int, default=64)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = zoo.pretrained("AutoModelForSequenceClassification", zoo.MINILM)
    model.config.problem_type = "single_label_classification"  # or the first call sets it
    batch, options = (
        labelled_batch(arguments.batch, arguments.tokens),
        harness.backend_options(arguments),
    )
    runners = dict.fromkeys(["eager", *arguments.runners, "npu"])
    steps = {runner: trainer(model, batch, runner, options) for runner in runners}
    losses = {}
    for runner, step in steps.items():
        harness.progress(f"training with {runner}")
        torch.manual_seed(1)
        # Inductor draws other dropout masks, so its losses can't be compared.
        losses[runner] = [step() for _ in range(1 if runner == "inductor" else arguments.steps)]
    gap = max(abs(a - b) for a, b in zip(losses["npu"], losses["eager"], strict=True))

    times = harness.median_milliseconds(steps, rounds=6)
    rows = [{"runner": r, "step_ms": t, "speedup": times["eager"] / t} for r, t in times.items()]
    if arguments.json:
        harness.print_json(runners=rows, losses=losses, largest_gap=gap, ops=npu.report().ops)
    else:
        harness.print_table(rows, COLUMNS)
        first, last = losses["npu"][0], losses["npu"][-1]
        print(f"\nThe loss went from {first:.4f} to {last:.4f}, at most {gap:.1e} from eager's.")
        print(f"Ops of the forward and backward graphs: {npu.report().ops}")


if __name__ == "__main__":
    harness.run_script(main)
