"""The code of docs/language-models.md, and scripts/chat.py, on tiny models."""

import copy
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import torch

import chat
import harness
import torch_npu_backend as npu
import zoo
from language_support import assert_stayed_on_npu, prompts, tiny

PAGE = Path(__file__).parents[2] / "docs/language-models.md"
on_hexagon = pytest.mark.parametrize("device", ["hexagon"], indirect=True)


def follow(heading, model, inputs, **loaded):
    """Runs a section's code, but for what loads a model, with fewer tokens and a smaller cache."""
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    names = {"torch": torch, "transformers": zoo.hugging_face(), "npu": npu}
    names |= {"model": copy.deepcopy(model), "inputs": inputs, **loaded}
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        if "from_pretrained" not in code:
            exec(re.sub(r"\b32\b", "2", code).replace("512", "12").replace("511", "11"), names)
    return names


def greedy(model, inputs):
    return model.generate(**inputs, max_new_tokens=2)


@on_hexagon
def test_chat(device):
    model, inputs = tiny("llama"), prompts(5)
    tokenizer = SimpleNamespace(decode=lambda ids, **_: str(ids.tolist()))
    tokens = follow("Chat", model, inputs, tokenizer=tokenizer)["tokens"]
    assert torch.equal(tokens, greedy(npu.quantize(model, scheme="w4"), inputs))
    assert_stayed_on_npu()


@on_hexagon
def test_whisper(device):
    transformers = zoo.hugging_face()
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=90,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=20,
        begin_suppress_tokens=None,
        init_std=0.2,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    inputs = {"input_features": torch.randn(1, 8, 40)}
    assert torch.equal(follow("Whisper", model, inputs)["tokens"], greedy(model, inputs))
    assert_stayed_on_npu()
    assert npu.report().graphs == 3  # the encoder, the first token and the next


@on_hexagon
def test_t5_whose_values_outgrow_float16(device):
    transformers = zoo.hugging_face()
    config = transformers.T5Config(
        vocab_size=90, d_model=32, d_kv=8, d_ff=48, num_layers=1, decoder_start_token_id=0
    )
    model, inputs = transformers.T5ForConditionalGeneration(config).eval(), prompts(5)
    for weight in model.encoder.block[0].layer[-1].DenseReluDense.parameters():
        weight.data *= 400
    assert torch.equal(follow("T5", model, inputs)["tokens"], greedy(model, inputs))
    assert_stayed_on_npu()
    assert npu.report().graphs == 3
    assert npu.report().rescaled


@on_hexagon
def test_a_generator_as_a_package(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, inputs = npu.quantize(tiny("llama"), scheme="w8"), prompts(5)
    names = follow("A generator as a package", model, inputs)
    assert names["reply"] == greedy(model, inputs)[0, 5:].tolist()
    assert_stayed_on_npu()
    with pytest.raises(IndexError):
        names["loaded"](input_ids=inputs["input_ids"], cache_position=torch.arange(9, 14))


@pytest.fixture
def run_chat(tmp_path, monkeypatch, capsys):
    """Runs the script in a folder that has a tiny model, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(90)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = zoo.hugging_face().PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "w1 {{ messages[0].content }} w4"
    for part in (tokenizer, tiny("llama")):
        part.save_pretrained("tiny")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["chat.py", *arguments])
        with pytest.raises(SystemExit) as stop:
            harness.run_script(chat.main)
        printed = capsys.readouterr()
        return printed.out.strip(), printed.err, stop.value.code

    return run


def test_the_script_replies_from_a_model_and_from_its_package(run_chat):
    model = chat.pretrained("AutoModelForCausalLM", "tiny")
    reply = model.generate(torch.tensor([[1, 7, 8, 4]]), max_new_tokens=3)[0, 4:]
    source = ["--model", "tiny", "--cache-length", "7", "--device", "host"]
    assert not run_chat("--export", "tiny.npu", *source)[2]
    for arguments in (source, ["--package", "tiny.npu"]):
        torch.compiler.reset()
        text, placement, status = run_chat("w7 w8", *arguments)
        assert (text, status) == (" ".join(f"w{n}" for n in reply), None)
        assert re.search(r"Device: host .* [1-9]\d* aicore, .* 0 cpu", placement)
    assert "the prompt has 7 tokens" in run_chat("w7 " * 5, "--package", "tiny.npu")[2]
    Path("tiny.npu").rename("moved.npu")
    assert "moved.npu.tokenizer is missing" in run_chat("w7", "--package", "moved.npu")[2]


def test_the_script_names_bad_input(run_chat):
    Path("empty").mkdir()
    for arguments, cause in [
        ([" "], "give a prompt"),
        (["w7", "--package", "a.npu", "--quantize", "w4"], "can't go with --package"),
        (["w7", "--package", "a.npu"], "a.npu"),
        (["w7", "--model", "empty"], "can't load empty"),
        (["w7", "--model", "tiny", "--cache-length", "3"], "the prompt has 3 tokens"),
        (["w7", "--model", "tiny", "--device", "hexagn"], "hexagon"),
    ]:
        _, printed, status = run_chat(*arguments)
        assert status
        assert cause in f"{printed} {status}"
