"""`generate` on the NPUs, for each family of language model."""

import pytest
import torch

import torch_npu_backend as npu
import zoo
from harness import generation
from hexagon_support import assert_near
from language_support import assert_stayed_on_npu, logits_of, prompts, tiny

HALF, FULL = torch.float16, torch.float32


def assert_generates_like_eager(model, device, cache, batches, tokens=3):
    fast = generation.compiled_copy(model, {"device": device})
    static = [zoo.hugging_face().StaticCache(model.config, max_cache_len=72) for _ in range(2)]
    for lengths in batches:
        inputs, logits = prompts(*lengths), []
        for own, kept in zip((fast, model), static, strict=True):
            kept.reset()
            logits.append(logits_of(own, inputs, tokens, cache=kept if cache == "static" else None))
        assert_near(*logits, 0.03, lengths)
    assert_stayed_on_npu()


@pytest.mark.parametrize("device", ["hexagon"], indirect=True)
def test_prompts_of_many_lengths_share_a_few_programs(device):
    lengths = [[n] for n in (5, 9, 14, 20, 27, 33, 41, 60)]
    assert_generates_like_eager(tiny("llama", HALF), device, "static", lengths, tokens=2)
    assert npu.report().builds <= 6


@pytest.mark.parametrize(
    ("device", "family", "dtype", "attention", "cache"),
    [
        ("hexagon", "qwen3", FULL, "sdpa", "static"),
        pytest.param("hexagon", "gemma2", HALF, "eager", "static", marks=pytest.mark.long),
        ("hexagon", "phi", HALF, "eager", "dynamic"),
        pytest.param("ascend", "qwen2", HALF, "eager", "static", marks=pytest.mark.long),
        pytest.param("ascend", "gemma3_text", FULL, "sdpa", "static", marks=pytest.mark.long),
        ("ascend", "phi3", HALF, "sdpa", "dynamic"),
    ],
    indirect=["device"],
)
def test_a_batch_that_is_padded_on_the_left(device, family, dtype, attention, cache):
    # Seven tokens overfill Gemma's sliding window.
    tokens = 3 if cache == "dynamic" else 2
    assert_generates_like_eager(tiny(family, dtype, attention), device, cache, [[7, 4]], tokens)
