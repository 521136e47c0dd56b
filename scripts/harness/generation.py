"""Greedy `generate()` with a KV cache, on a model or on its compiled copy."""

import copy
from typing import Any

import torch

import harness
import zoo

PROMPT = "Explain why the sky is blue, and why sunsets are red."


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


def multiplies(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | zoo.hugging_face().pytorch_utils.Conv1D)
