"""`npu.quantize` on `host`."""

import copy
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import torch_npu_backend as npu
from quantization_support import Residual, error, examples, layer_forms, mlp
from support import assert_like_eager, compiled, placed

I4, I8, U8, I16 = (-8, 7), (-128, 127), (0, 255), (-32768, 32767)


@pytest.mark.parametrize(
    ("scheme", "form", "loss"),
    [
        ("w8", (I8, None), 0.01),
        ("w4", (I4, None), 0.12),
        ("w8a8", (I8, U8), 0.04),
        ("w8a16", (I8, I16), 0.01),
    ],
)
def test_each_scheme_is_near_floats_and_compiles_to_its_form(scheme, form, loss):
    model, x = mlp(), torch.randn(2, 5, 64)
    before = copy.deepcopy(model.state_dict())
    quantized = npu.quantize(model, examples(4, 16, 64), scheme=scheme)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model[0]) is nn.Linear and model[0].weight.requires_grad
    assert 0 < error(quantized(x), model(x)) < loss
    with layer_forms() as forms:
        got = compiled(quantized)(x)
    # A sum in another order can round to the next integer.
    assert error(got, quantized(x)) < (1e-5 if form[1] is None else loss / 10)
    assert (forms, set(placed())) == ([form] * 2, {"aicore"})


def test_batch_norms_are_folded_and_convolutions_keep_their_form():
    model, x = Residual(), torch.randn(2, 3, 16, 16)
    quantized = npu.quantize(model, examples(4, 3, 16, 16), scheme="w8a8", reduce_range=True)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in quantized.modules())
    assert quantized.first[0].rounded == ("input",)  # the next layer rounds its output
    assert quantized.stem[0].output_zero_point == 0  # only a ReLU reads it
    assert error(quantized(x), model(x)) < 0.03
    with layer_forms() as forms:
        assert error(compiled(quantized)(x), quantized(x)) < 3e-3
    assert (forms, set(placed())) == ([((-64, 63), U8)] * 4, {"aicore"})


def test_a_batch_norm_stays_if_something_else_reads_its_input():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)
            nn.init.constant_(self.norm.weight, 3)

        def forward(self, x):
            y = self.conv(x)
            return self.norm(y), y

    model, x = Both().eval(), torch.randn(2, 4, 8)
    quantized = npu.quantize(model, [(x,)], scheme="w8a16")
    assert max(map(error, quantized(x), model(x))) < 0.01


def test_a_batch_norm_stays_if_something_else_reads_the_filters():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)
            nn.init.constant_(self.norm.weight, 3)

        def forward(self, x):
            return self.norm(self.conv(x)), torch.conv1d(x, self.conv.weight, dilation=2)

    model, x = Shared().eval(), torch.randn(2, 4, 8)
    quantized = npu.quantize(model, [(x,)], scheme="w8a16")
    assert max(map(error, quantized(x), model(x))) < 0.01


def test_measuring_a_model_leaves_its_state_alone():
    class Streaming(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)
            self.register_buffer("steps", torch.zeros(()))
            self.register_buffer("previous", torch.zeros(2, 8))

        def forward(self, x):
            self.steps += 1
            self.started = True
            self.previous = self.linear(x + self.previous)
            return self.previous

    quantized = npu.quantize(Streaming(), examples(2, 8), scheme="w8a8")
    assert (quantized.steps, quantized.previous.any()) == (0, False)
    assert not hasattr(quantized, "started")
    npu.compare(quantized, torch.randn(2, 8))
    assert quantized.steps == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_strided_batch_of_any_size_keeps_the_form(dtype):
    quantized = npu.quantize(mlp(), scheme="w4").to(dtype)
    fast = compiled(lambda x: quantized(x.transpose(0, 1)), dynamic=True, shapes="full")
    with layer_forms() as forms:
        for x in (torch.randn(3, 5, 64, dtype=dtype), torch.randn(4, 7, 64, dtype=dtype)):
            assert error(fast(x), quantized(x.transpose(0, 1))) < 4 * torch.finfo(dtype).eps
    assert (forms, set(placed())) == ([(I4, None)] * 2, {"aicore"})


@pytest.mark.parametrize(("family", "scheme"), [("Llama", "w4"), ("GPT2", "w8")])
def test_a_language_model_generates_and_its_tied_table_is_held_once(family, scheme):
    import transformers

    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = getattr(transformers, f"{family}Config")(
        **sizes, num_attention_heads=2, tie_word_embeddings=True
    )
    quantized = npu.quantize(transformers.AutoModelForCausalLM.from_config(config), scheme=scheme)
    table, head = quantized.get_input_embeddings(), quantized.get_output_embeddings()
    assert table.weight_integers is head.weight_integers
    assert (head.weight_integers.shape, head.weight_format[:2]) == ((96, 32), I8)
    ids = torch.tensor([[5, 9, 2]])
    assert quantized.generate(input_ids=ids, min_new_tokens=2, max_new_tokens=2).shape == (1, 5)
    with layer_forms() as forms:
        assert_like_eager(
            lambda ids: quantized(ids, attention_mask=ids > 2, use_cache=False).logits, ids
        )
    assert sum(weight is not None for weight, _ in forms) == {"Llama": 8, "GPT2": 5}[family]


def test_pytorchs_own_encoder_is_quantized():
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    quantized = npu.quantize(model, scheme="w8")
    assert all(parameter.dim() == 1 for parameter in quantized.parameters())
    assert error(quantized(x), model(x)) < 0.01
    with pytest.warns(UserWarning, match="stay in floats.*self_attn"):
        assert error(npu.quantize(model, [(x,)], scheme="w8a16")(x), model(x)) < 0.01


def test_masks_stay_out_of_ranges():
    x = torch.randn(64, 64)
    masked = x.masked_fill(torch.eye(64, dtype=torch.bool), torch.finfo(x.dtype).min / 100)
    model = nn.Sequential(nn.Linear(64, 8))
    nn.init.uniform_(model[0].weight, 0.1, 0.2)
    assert npu.quantize(model, [(x,), (masked,)], scheme="w8a16")[0].input_scale < 1e-3


@pytest.mark.parametrize("exempt", [["first.0", "head"], " First , HEAD", ["first[0]", "h*"]])
def test_layers_are_exempted_by_name(exempt):
    quantized = npu.quantize(Residual(), scheme=" W8 ", exempt=exempt)
    floats = [
        n for n, module in quantized.named_modules() if type(module) in (nn.Conv2d, nn.Linear)
    ]
    assert floats == ["first.0", "head"]


def test_a_width_that_the_groups_do_not_divide_gets_eight_bits_and_a_warning():
    with pytest.warns(UserWarning, match="have 8-bit weights.*: 2$"):
        quantized = npu.quantize(mlp(), scheme="w4", group_size=64)
    assert [quantized[at].weight_format[:2] for at in (0, 2)] == [I4, I8]


@pytest.mark.parametrize("scheme", ["w4", "w8a8"])
def test_zero_weights_and_copies_keep_their_meaning(scheme):
    model, x = mlp(), torch.randn(3, 64)
    nn.init.zeros_(model[0].weight[:4])
    quantized = npu.quantize(model, [{"input": x}] * 32, scheme=scheme)
    assert error(quantized(x), model(x)) < 0.15
    blank = npu.quantize(mlp(), [x * 2] * 32, scheme=scheme)
    blank.load_state_dict(quantized.state_dict())
    for twin in (copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized)), blank):
        assert torch.equal(twin(x), quantized(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "w8a8"}, "needs calibration"),
        ({"scheme": "w8a16", "calibration": iter([])}, "needs calibration"),
        ({"scheme": "w8a8", "calibration": torch.ones(2, 64)}, "a list of examples"),
        (
            {"scheme": "w8", "calibration": [(torch.full((1, 64), torch.nan),)]},
            "example 0 holds NaN",
        ),
        (
            {"scheme": "w8a8", "calibration": [(torch.full((1, 64), torch.inf),)]},
            "infinity at the input of '0'",
        ),
        ({"scheme": "w8a9"}, "unknown scheme 'w8a9': did you mean 'w8a8'"),
        ({"scheme": "w8", "exempt": ["3"]}, "no layer '3'"),
        ({"scheme": "w8", "exempt": ["0", "2"]}, "nothing to quantize"),
        ({"scheme": "w4", "group_size": 7}, "even number"),
    ],
)
def test_a_bad_request_gets_a_clear_error(arguments, message):
    with pytest.raises(npu.OptionError, match=message):
        npu.quantize(mlp(), **arguments)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_a_layer_whose_weight_a_hook_computes_stays(wrap):
    model, x = mlp(), torch.randn(3, 64)
    wrap(model[0])
    with pytest.warns(UserWarning, match="stay as they are.*: 0$"):
        quantized = npu.quantize(model, scheme="w8")
    assert error(compiled(quantized)(x), model(x)) < 0.01 and "cpu" not in placed()


def test_a_compiled_forward_is_not_copied():
    model = mlp()
    model.forward = compiled(model.forward)
    with pytest.raises(npu.OptionError, match="quantize first"):
        npu.quantize(model, scheme="w8")


def test_only_quantize_needs_torchao(monkeypatch):
    sources = (path.read_text("utf-8") for path in Path(npu.__file__).parent.rglob("*.py"))
    assert not any(re.search(r"^(from|import) torchao", text, re.MULTILINE) for text in sources)
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(npu.UnsupportedError, match="needs torchao"):
        npu.quantize(mlp(), scheme="w8")


def test_the_bias_takes_back_the_mean_of_the_rounding():
    model, x = nn.Sequential(nn.Conv2d(64, 8, 3, groups=2)), torch.rand(4, 64, 6, 6) + 5
    quantized = npu.quantize(model, [(x,)], scheme="w8a16", reduce_range=True)
    uncorrected = npu.quantize(model, scheme="w8", reduce_range=True)
    assert error(quantized(x), model(x)) < error(uncorrected(x), model(x)) / 5


def test_every_path_of_the_calibration_is_heeded():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)
            self.norm.running_mean.fill_(3)
            self.last = nn.Linear(8, 8)

        def forward(self, x, plain):
            y, z = self.layer(x), self.last(x)
            return y + z if plain else self.norm(y) + z.relu()

    model, x = Branching().eval(), torch.randn(16, 8, 8)
    small = npu.quantize(model, [(x, False), (x, True)], scheme="w8a8")
    for plain in (False, True):
        assert error(small(x, plain), model(x, plain)) < 0.05
