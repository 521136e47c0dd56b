"""Compile MiniLM, use it to find the sentence closest to a question, and time it beside eager."""

import argparse
import time
from functools import partial
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo

QUESTION = "How can I make my neural network run faster?"
SENTENCES = (
    "Sourdough needs a long, cool rise.",
    "A compiler speeds up a deep learning model by fusing its operations.",
    "The night train to Vienna leaves at nine.",
    "She ran her fastest marathon in the rain.",
)


def similarities(output: Any, mask: torch.Tensor) -> torch.Tensor:
    """The cosine between the first text and each other one, from their summed token vectors."""
    embeddings = (output.last_hidden_state * mask[..., None]).sum(dim=1)
    return torch.cosine_similarity(embeddings[:1], embeddings[1:])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    question = parser.parse_args().question

    harness.progress(f"Loading {zoo.MINILM} (90 MB, downloaded once)")
    model = zoo.pretrained("AutoModel", zoo.MINILM)
    tokenizer = zoo.hugging_face().AutoTokenizer.from_pretrained(zoo.MINILM)
    inputs = tokenizer([question, *SENTENCES], padding=True, truncation=True, return_tensors="pt")

    harness.progress('Compiling with torch.compile(model, backend="npu")')
    start = time.perf_counter()
    fast = torch.compile(model, backend="npu")
    output = fast(**inputs)
    first_call = time.perf_counter() - start

    scores = similarities(output, inputs["attention_mask"]).tolist()
    print(f"\n{question}\nClosest sentence first:")
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"  {score:5.2f}  {sentence}")

    error, _ = harness.compare(output, model(**inputs))
    calls = {"eager": partial(model, **inputs), "compiled": partial(fast, **inputs)}
    times = harness.median_milliseconds(calls, rounds=10)
    speedup = times["eager"] / times["compiled"]
    print(f"\nEager       {times['eager']:6.1f} ms")
    print(f"Compiled    {times['compiled']:6.1f} ms, {speedup:.2f}x eager's speed")
    print(f"First call  {first_call:6.1f} s")
    print(f"Largest error: {error:.1e} of eager's largest value")
    report = npu.report()
    if report.to_dict()["mode"] != "hardware":
        print(f"These times are the CPU's, not an NPU's: {harness.describe_machine()}.")
    print(f"\n{report}")


if __name__ == "__main__":
    harness.run_script(main)
