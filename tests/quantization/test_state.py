"""Saving a quantized model's state, and loading it into another."""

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
        ({"scheme": "w8a8", "reduce_range": False}, "0.weight_integers goes beyond .* -64..63"),
        ({"scheme": "w8a16"}, "0.input_zero_point is torch.int16"),
    ],
)
def test_the_state_of_another_scheme_is_refused(saved, message):
    state = npu.quantize(mlp(), examples(4, 64), **saved).state_dict()
    with pytest.raises(RuntimeError, match=message):
        npu.quantize(mlp(), examples(4, 64), scheme="w8a8").load_state_dict(state)


def test_a_model_that_was_quantized_under_inference_mode_takes_a_state():
    saved, x = npu.quantize(mlp(), examples(4, 64), scheme="w8a8"), torch.randn(4, 64)
    with torch.inference_mode():
        blank = npu.quantize(mlp(), examples(4, 64), scheme="w8a8")
    blank.load_state_dict(saved.state_dict())
    assert torch.equal(blank(x), saved(x))
