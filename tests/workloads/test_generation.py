import pytest
import torch

import state_support
import torch_npu_backend as npu
import zoo
from harness import generation
from support import placed


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@torch.no_grad()
def test_generate_gives_eagers_tokens(cache, tmp_path):
    transformers = zoo.hugging_face()
    sizes = {"vocab_size": 90, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, initializer_range=0.3
    )
    model = transformers.LlamaForCausalLM(config).eval()
    ids = torch.tensor([[0, 0, 5, 9, 4], [7, 3, 8, 11, 6]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    fast = generation.compiled_copy(model, {"dump_dir": tmp_path})
    got, want = (generation.generate(own, inputs, cache, 12) for own in (fast, model))
    assert torch.equal(got, want)
    report = npu.report()
    assert set(placed()) - {"aicpu"} == {"aicore"}, report
    # The prompt and a step are each one whole program, and there is not one for each length.
    assert 2 <= report.graphs == report.regions <= report.builds <= 4
    assert sum("matmul" in kernel["name"] for kernel in report.kernels) > 0, report.kernels


@torch.no_grad()
def test_static_cache_is_updated_in_place():
    def step(cache, position, key, query):
        cache.index_copy_(2, position, key)
        return torch.nn.functional.scaled_dot_product_attention(query, cache, cache)

    ours = torch.randn(1, 2, 4096, 8)
    eagers, fast = ours.clone(), torch.compile(step, backend="npu")
    for position in range(3):
        args = torch.tensor([position]), torch.randn(1, 2, 1, 8), torch.randn(1, 2, 1, 8)
        torch.testing.assert_close((fast(ours, *args), ours), (step(eagers, *args), eagers))
    report = npu.report()
    assert set(placed()) == {"aicore"}
    # An index check, the row's write, and attention; and nowhere to hold a copy.
    assert report.tasks == 3
    assert report.workspace_bytes < 1024


@pytest.mark.parametrize("exported", [False, True])
def test_a_prompt_longer_than_the_cache(exported, tmp_path):
    path = exported and tmp_path / "m.npu"
    close = torch.testing.assert_close
    state_support.assert_a_long_prompt_changes_nothing({"device": "host"}, close, path)
