"""Saving a quantized model's state, and loading it into another."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import torch_npu_backend as npu
from quantization_support import error, examples, mlp
from support import compiled, placed


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = (nn.Linear(16, 16, bias=False) for _ in range(3))

    def forward(self, x):
        return self.head(self.left(x) * self.right(x))


def test_a_state_loads_into_a_model_that_was_calibrated_on_a_dummy():
    saved, x = npu.quantize(Forked(), examples(8, 16), scheme="w8a8"), torch.randn(4, 16)
    blank = npu.quantize(Forked(), [torch.zeros(1, 16)], scheme="w8a8")
    assert blank.left.input_scale is blank.head.input_scale
    fast = compiled(blank)
    fast(x)
    blank.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved.state_dict())))
    assert torch.equal(blank(x), saved(x))
    assert blank.left.input_scale is blank.right.input_scale  # so `x` is still rounded once
    assert error(fast(x), saved(x)) < 0.004 and set(placed()) == {"aicore"}


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (
            {
                "scheme": "w8a8",
            },
            "0.weight_integers goes beyond .* -64..63",
        ),
        ({"scheme": "w8a16"}, "0.input_zero_point is torch.int16"),
    ],
)
def test_the_state_of_another_scheme_is_refused(saved, message):
    state = npu.quantize(mlp(), examples(4, 64), **saved).state_dict()
    with pytest.raises(RuntimeError, match=message):
        npu.quantize(mlp(), examples(4, 64), scheme="w8a8", reduce_range=True).load_state_dict(
            state
        )


def test_a_model_that_was_quantized_under_inference_mode_takes_a_state():
    saved, x = npu.quantize(mlp(), examples(4, 64), scheme="w8a8"), torch.randn(4, 64)
    with torch.inference_mode():
        blank = npu.quantize(mlp(), examples(4, 64), scheme="w8a8")
    blank.load_state_dict(saved.state_dict())
    assert torch.equal(blank(x), saved(x))


def tied(tie=True):
    model = nn.Sequential(nn.Embedding(48, 64), nn.Linear(64, 64), nn.Linear(64, 48, bias=False))
    if tie:
        model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("table_is_stored", [True, False])
def test_a_state_whose_tied_table_has_four_bits_loads(table_is_stored):
    """The first release stored that. safetensors keeps one name of a tied tensor."""
    narrow, ids = npu.quantize(tied(False), scheme="w4"), torch.arange(48)
    narrow[0].weight.copy_(narrow[2].weight)
    state = {name: x for name, x in narrow.state_dict().items() if name != "0.weight"}
    if table_is_stored:
        state |= {f"0.{name}": x for name, x in narrow[2].state_dict().items()}
    model = npu.quantize(tied(), scheme="w4")
    fast = compiled(model)
    wide, before = copy.deepcopy(model.state_dict()), fast(ids)
    model.load_state_dict(state, strict=table_is_stored)
    assert torch.equal(model(ids), narrow(ids))
    assert model[0].weight_integers is model[2].weight_integers
    assert error(fast(ids), narrow(ids)) < 1e-5 and set(placed()) == {"aicore"}
    model.load_state_dict(wide)
    assert torch.equal(fast(ids), before)


@pytest.mark.parametrize("saved", [{"scheme": "w8"}, {"scheme": "w4", "group_size": 16}])
def test_w4_refuses_the_state_of_other_arguments(saved):
    with pytest.raises(RuntimeError, match=r"size mismatch for 1.weight_scale"):
        npu.quantize(tied(), scheme="w4").load_state_dict(
            npu.quantize(tied(), **saved).state_dict()
        )
