"""The scheme "w4": which layers get four bits, and what calibration does for them."""

import copy
import warnings

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from quantization_support import Residual, error, examples, layer_forms, mlp
from support import compiled, placed
from torch_npu_backend._api.quantization import four_bits, moments


def related(rows, width=64):
    """Inputs whose channels move together and differ in size, as real ones do."""
    fixed = torch.Generator().manual_seed(0)
    mixing, sizes = torch.randn(6, width, generator=fixed), torch.randn(width, generator=fixed)
    return (torch.randn(rows, 6) @ mixing + 0.3 * torch.randn(rows, width)) * sizes.exp() / 8


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_a_fifth_of_the_weights_keep_eight_bits_at_the_ends_and_in_small_layers():
    widths = [128] * 8 + [32] + [128] * 8
    quantized = npu.quantize(nn.Sequential(*map(nn.Linear, widths, widths[1:])), scheme="w4")
    wide = [at for at, layer in enumerate(quantized) if layer.weight_format[:2] == (-128, 127)]
    assert wide == [0, 7, 8, 15]


def test_calibration_cuts_the_error_on_unseen_inputs_and_keeps_the_form():
    model, x, data = mlp(), related(200), [related(300), {"input": related(300)}]
    plain, calibrated = (npu.quantize(model, given, scheme="w4") for given in ((), data))
    assert error(calibrated(x), model(x)) < 0.6 * error(plain(x), model(x))
    assert_same_state(calibrated, npu.quantize(model, iter(data), scheme="w4"))
    with layer_forms() as forms:
        assert error(compiled(calibrated)(x), calibrated(x)) < 1e-5
    assert (forms, set(placed())) == ([((-8, 7), None)] * 2, {"aicore"})


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.MultiheadAttention(64, 2)

    def forward(self, x):
        self.layer(x, key=x, value=x)
        return x @ self.layer.in_proj_weight.t()


def transposed():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(96, 64)


@pytest.mark.filterwarnings("ignore:.*gain nothing.*out_proj$")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [Attention, transposed])
def test_every_kind_of_matrix_gains(make, dtype):
    model, x, data = make().to(dtype), related(200).to(dtype), [related(500).to(dtype)]
    plain, calibrated = (npu.quantize(model, given, scheme="w4") for given in ((), data))
    assert error(calibrated(x), model(x)) < 0.6 * error(plain(x), model(x))


def test_less_memory_takes_more_passes_and_changes_nothing(monkeypatch):
    model, data, calls = mlp(), [related(300)], []
    model.register_forward_hook(lambda *_: calls.append(1))
    at_once = npu.quantize(model, data, scheme="w4")
    monkeypatch.setattr(four_bits, "PASS_BYTES", 0)
    assert_same_state(at_once, npu.quantize(model, data, scheme="w4"))
    assert len(calls) == 1 + 2


def test_a_wide_input_is_cut_into_spans(monkeypatch):
    monkeypatch.setattr(moments, "WIDEST_SPAN", 70)
    model, x = nn.Linear(160, 24), related(200, 160)
    assert [len(sums) for sums in moments.Moments(model.weight, 32).sums] == [64, 64, 32]
    plain, calibrated = (npu.quantize(model, d, scheme="w4") for d in ((), [related(900, 160)]))
    assert error(calibrated(x), model(x)) < 0.6 * error(plain(x), model(x))


@pytest.mark.filterwarnings("ignore:.*more calibration")
@pytest.mark.parametrize(
    "data",
    [
        lambda: torch.randn(1, 64),
        lambda: torch.ones(500, 64),
        lambda: torch.randn(500, 64) * (torch.arange(64) < 20),
        lambda: torch.randn(500, 64) * 1e-30,
        lambda: torch.randn(500, 64) * torch.logspace(-9, 6, 64),
    ],
    ids=["one row", "constant", "dead inputs", "tiny", "lopsided"],
)
def test_poor_calibration_does_little_harm(data):
    model, x = nn.Linear(64, 96, bias=False), torch.randn(200, 64)
    plain, calibrated = (npu.quantize(model, given, scheme="w4") for given in ((), [data()]))
    assert error(calibrated(x), model(x)) < 1.25 * error(plain(x), model(x))


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.busy, self.rare, self.dead, self.unused = (nn.Linear(32, 8) for _ in range(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.busy(x), self.rare(x[0]), self.rare(x[:0]), self.dead(x * 0)


def test_layers_that_calibration_serves_badly_are_named():
    model = Uneven()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calibrated = npu.quantize(model, examples(20, 32), scheme="w4")
    unseen, scarce = (each for each in caught if "npu.quantize" in str(each.message))
    assert str(unseen.message).endswith("only zeros: dead, unused")
    assert str(scarce.message).endswith("than their width: rare")
    assert unseen.filename == __file__ and calibrated.calls == 0
    assert_same_state(calibrated.unused, npu.quantize(model, scheme="w4").unused)


@pytest.mark.parametrize("value", [torch.inf, 1e30])
def test_values_that_cannot_be_measured_are_refused(value):
    with pytest.raises(npu.OptionError, match=r"example 1 gives .* at the input of '0'"):
        npu.quantize(mlp(), [related(9), torch.full((1, 64), value)], scheme="w4")


@pytest.mark.filterwarnings("ignore:npu.quantize")
def test_a_calibrated_state_loads_into_a_model_that_had_no_calibration():
    def make():
        return nn.Sequential(Residual(), nn.Linear(10, 64), *mlp())

    saved, x = npu.quantize(make(), examples(4, 3, 8, 8), scheme="w4"), torch.randn(2, 3, 8, 8)
    blank = npu.quantize(make(), scheme="w4")
    blank.load_state_dict(saved.state_dict())
    assert torch.equal(blank(x), saved(x))


@pytest.mark.filterwarnings("ignore:npu.quantize")
def test_a_state_with_folded_batch_norms_loads():
    """The first release folded them, as "w8" does. No layer here has four bits."""
    data, x = examples(4, 3, 8, 8), torch.randn(2, 3, 8, 8)
    saved = npu.quantize(Residual(), data, scheme="w8")
    model = copy.deepcopy(npu.quantize(Residual(), data, scheme="w4"))
    for _ in range(2):
        model.load_state_dict(saved.state_dict())
        assert torch.equal(model(x), saved(x))
