"""The first three turns of a chat with SmolLM2, in fresh processes, for `startup.py --chat`."""

import copy
import functools
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.utils import counters

import harness
import torch_npu_backend as npu
import zoo

QUESTIONS = ("Why is the sky blue?", "And why are sunsets red, then?", "Put that in one sentence.")
TOKENS, CACHE_LENGTH = 16, 512  # of each reply, and of a static cache
STARTS = ("dynamo", "npu_cold", "npu_warm", "saving", "precompiled")  # in this order, on one cache
COLUMNS = {
    "start": ("start", ""),
    "seconds": ("wall\ns", ".1f"),
    "cpu_seconds": ("CPU\ns", ".1f"),
    "ratio": ("wall\n/ dynamo", ".2f"),
    "cpu_ratio": ("CPU\n/ dynamo", ".2f"),
    "dynamo_graphs": ("graphs from\nDynamo", "d"),
    "traces": ("traces by\nAOTAutograd", "d"),
    "builds": ("programs\nbuilt", "d"),
}
UNSAVED = set(CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)
OF_A_FUNCTION = re.compile(r"__(closure|code|defaults|kwdefaults|name)__")


def storable(guards: Sequence[Any]) -> list[bool]:
    """PyTorch can't store guards on identities, on local classes, or on decorators' closures."""
    return [
        not (
            guard.is_global
            or OF_A_FUNCTION.search(guard.name)
            or UNSAVED & {guard.guard_type, *guard.derived_guard_types}
            or guard.orig_guard._unserializable
        )
        for guard in guards
    ]


def logits(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Precompiled code can't rebuild the `ModelOutput` that `forward` returns."""
    return model(**inputs).logits


def precompiled_forward(model: Any, options: harness.Options) -> Callable[..., Any]:
    torch._dynamo.config.caching_precompile = True
    step = torch.compile(logits, backend="npu", options={**options, "guard_filter_fn": storable})
    output = zoo.hugging_face().modeling_outputs.CausalLMOutputWithPast

    @functools.wraps(model.forward)  # `generate` reads its signature
    def forward(**inputs: Any) -> Any:
        return output(logits=step(model, inputs), cache=inputs["cache"])

    return forward


def chat(model: Any, tokenizer: Any, cache_kind: str) -> list[int]:
    """One KV cache serves all turns, so each reads only its own question."""
    transformers, ids = zoo.hugging_face(), torch.zeros(1, 0, dtype=torch.long)
    if cache_kind == "static":
        cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)
    else:
        cache = transformers.DynamicCache(config=model.config)
    for question in QUESTIONS:
        asked = tokenizer(f"\nUser: {question}\nAssistant:", return_tensors="pt")["input_ids"]
        ids = torch.cat([ids, asked], 1)
        ids = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache=cache,
            do_sample=False,
            min_new_tokens=TOKENS,
            max_new_tokens=TOKENS,
            pad_token_id=tokenizer.eos_token_id,
            disable_compile=True,
        )
    return ids[0].tolist()


@torch.no_grad()
def time_chat(
    start: str, layers: int | None, cache_kind: str, options: harness.Options
) -> harness.Row:
    transformers = zoo.hugging_face()
    fewer = {"num_hidden_layers": layers} if layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        zoo.SMOLLM2, dtype=torch.float32, **fewer
    ).eval()
    tokenizer, twin = transformers.AutoTokenizer.from_pretrained(zoo.SMOLLM2), copy.copy(model)
    expected = chat(model, tokenizer, cache_kind)  # this also finishes loading the weights
    wall, cpu = time.perf_counter(), sum(os.times()[:4])  # with the compilers that it starts
    if start in ("saving", "precompiled"):
        twin.forward = precompiled_forward(model, options)
    elif start == "dynamo":
        twin.forward = torch.compile(twin.forward, backend=lambda graph, _: graph.forward)
    else:
        twin.forward = torch.compile(twin.forward, backend="npu", options=options)
    actual = chat(twin, tokenizer, cache_kind)
    wall, cpu = time.perf_counter() - wall, sum(os.times()[:4]) - cpu
    if actual != expected:
        raise harness.MeasurementError(f"in the {start} start, the tokens are not eager's")
    if start == "saving":
        torch.compiler.save_cache_artifacts()  # which is when PyTorch writes its own cache
    return {
        "start": start,
        "seconds": wall,
        "cpu_seconds": cpu,
        "dynamo_graphs": counters["stats"]["unique_graphs"],
        "traces": counters["aot_autograd"]["total"],
        "builds": npu.report().builds,
    }


def measure(layers: int | None, cache_kind: str, options: harness.Options) -> list[harness.Row]:
    rows = []
    with harness.empty_caches() as environment:
        for start in STARTS:
            row = harness.in_fresh_process(
                environment, time_chat, start, layers, cache_kind, options
            )
            harness.progress(
                f"{start} took {row['seconds']:.1f} s, {row['cpu_seconds']:.1f} of CPU"
            )
            rows.append(row)
    for row in rows:
        row["ratio"] = row["seconds"] / rows[0]["seconds"]
        row["cpu_ratio"] = row["cpu_seconds"] / rows[0]["cpu_seconds"]
    return rows
