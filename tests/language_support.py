"""Tiny language models with random weights, and how to compare their generation with eager's."""

import torch

import torch_npu_backend as npu
import zoo

SIZES = {
    "vocab_size": 90,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GEMMA = {
    "head_dim": 8,
    "query_pre_attn_scalar": 8,
    "num_hidden_layers": 2,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "gemma2": GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA,
    "phi": {},
    "phi3": {},
}
HEAVY = ("mm", "attention", "conv", "linear")


def tiny(family, dtype=torch.float32, attention="sdpa"):
    transformers = zoo.hugging_face()
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    make = transformers.AutoModelForCausalLM.from_config
    return make(config, attn_implementation=attention, dtype=dtype).eval()


def prompts(*lengths):
    """A batch that is padded on the left."""
    ids = torch.randint(3, SIZES["vocab_size"], (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def logits_of(model, inputs, tokens, **settings):
    """Each step's. The tokens are forced, so that a near tie can't send two runs apart."""
    return torch.stack(
        model.generate(
            **inputs,
            **settings,
            max_new_tokens=tokens,
            do_sample=False,
            disable_compile=True,
            prefix_allowed_tokens_fn=lambda row, ids: [5 + len(ids) % 50],
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
    )


def assert_stayed_on_npu():
    report = npu.report()
    heavy = [f for f in report.fallbacks if any(name in f.op for name in HEAVY)]
    assert (heavy, report.taken_over) == ([], 0), report
    assert 0 < report.graphs == report.regions, report
