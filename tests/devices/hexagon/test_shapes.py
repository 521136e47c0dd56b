"""Ordinary values, in shapes for which Qualcomm's compiler gives wrong numbers or crashes.

The trial would hide such a fault behind the guarded lowering, so these check that it was not used.
"""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_npu_backend as npu
from hexagon_support import V75, V81, assert_near, assert_on_npu, on_npu
from torch_npu_backend._devices.hexagon.device import HexagonDevice


class Between(nn.Module):
    """A linear layer between two views."""

    def __init__(self, inputs, outputs, after):
        super().__init__()
        self.layer, self.after = nn.Linear(inputs, outputs), after

    def forward(self, x):
        return self.after(self.layer(x.reshape(-1, self.layer.in_features)))


class Each(nn.Module):
    """Several cases in one program, which is quicker to build than one for each."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]


def linear_layers():
    yield Between(32, 32, lambda y: y.view(2, 6, 32).relu()), (2, 6, 4, 8)
    yield Between(1, 6, torch.flatten), (2, 1, 1, 1)
    yield Between(3, 2, lambda y: functional.pad(y.view(1, 1, 1, 1, 2), (2, 1))), (3,)
    yield Between(8, 8, lambda y: y.view(8, 1)), (8, 1)
    yield Between(4, 4, torch.flatten), (3072,)
    yield Between(33, 33, lambda y: y.view(4, 9, 33)), (4, 9, 1, 33)
    yield Between(3, 2, lambda y: y.view(3, 2, 4, 2, 2)), (48, 3)
    yield Between(34, 2, lambda y: y.view(2, 32, 2, 2).transpose(1, 2).contiguous()), (128, 34)


def norms():
    yield nn.RMSNorm(6), (3, 2, 16, 6)
    yield nn.Sequential(nn.Linear(3, 9), nn.RMSNorm(9)), (4, 16, 3)


def convolutions():
    yield nn.Conv2d(2, 2, 3, padding=(3, 1)), (2, 2, 8, 16)
    yield nn.Conv1d(5, 10, 2, padding=2, groups=5), (1, 5, 3)
    yield nn.Conv1d(8, 8, 7, padding=9, dilation=3), (1, 8, 48)
    yield nn.Conv1d(1, 2, 3, stride=3, padding=1), (2, 1, 3)
    yield nn.Conv2d(3, 3, 3, stride=4, padding=2, groups=3), (2, 3, 17, 33)
    yield nn.Conv2d(1, 1, (2, 3), stride=3), (1, 1, 13, 11)
    yield nn.Conv2d(4, 1, 3, padding=1), (1, 4, 9, 1)
    yield nn.Conv2d(3, 4, 2, stride=2, dilation=3), (2, 3, 11, 6)
    yield nn.Conv3d(2, 4, 2, dilation=2), (1, 2, 4, 5, 6)


def pools():
    yield nn.AvgPool2d((3, 1), stride=1), (1, 8, 17, 8)
    yield nn.AvgPool1d(4, stride=1, padding=1), (8, 2, 3)
    yield nn.AvgPool3d((3, 1, 2), (3, 3, 2), (1, 0, 1)), (4, 6, 3, 6, 6)
    yield nn.MaxPool2d(2, padding=1), (1, 3, 16, 16)
    yield nn.MaxPool2d(7, stride=2), (1, 3, 17, 17)
    yield nn.MaxPool2d((5, 1), stride=2, padding=(2, 0)), (1, 33, 2, 16)
    yield nn.MaxPool3d((2, 2, 3), (2, 1, 1), (1, 1, 0)), (1, 9, 4, 1, 8)


def padded_slices():
    def cut():
        return nn.ZeroPad1d((-2, -3))

    yield nn.Sequential(cut(), nn.ZeroPad1d(1)), (2, 3, 8)
    yield nn.Sequential(cut(), nn.ConstantPad1d((1, 0), 1.0)), (2, 3, 8)
    yield nn.Sequential(cut(), nn.Conv1d(3, 3, 3, padding=3)), (2, 3, 8)
    yield nn.Sequential(cut(), nn.MaxPool1d(2, padding=1)), (2, 3, 8)


KINDS = [linear_layers, norms, convolutions, pools, padded_slices]


def check(kind, **options):
    layers, shapes = zip(*kind(), strict=True)
    assert_on_npu(Each(layers), *map(torch.randn, shapes), **options)
    assert not npu.report().guarded


@pytest.mark.parametrize(("soc", "precision"), [(V75, "auto"), (V81, "fp16")])
@pytest.mark.parametrize("kind", KINDS)
def test_first_lowering_is_right(kind, soc, precision):
    check(kind, soc=soc, precision=precision)


@pytest.mark.parametrize("kind", KINDS)
def test_guarded_lowering_is_right(kind, monkeypatch):
    """Its linear layers are the Gemm that goes wrong, so only the guards make those right."""
    guarded = functools.partialmethod(HexagonDevice.build, guarded=True)
    monkeypatch.setattr(HexagonDevice, "build", guarded)
    check(kind, cache_dir=None)


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
@pytest.mark.parametrize("kind", [linear_layers, convolutions])
def test_quantized_layers_are_right(kind, scheme):
    layers, shapes = zip(*kind(), strict=True)
    inputs = tuple(map(torch.randn, shapes))
    model = npu.quantize(Each(layers), [inputs], scheme=scheme)
    assert_on_npu(model, *inputs, tolerance=0.02)
    assert not npu.report().guarded


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_shifted_rows_of_other_types(dtype):
    x = torch.randint(-(2**30), 2**30, (2, 8, 4))
    x = x > 0 if dtype is torch.bool else x
    assert_on_npu(lambda x: functional.pad(x[:, 2:5], (0, 0, 1, 0)), x)
    assert not npu.report().guarded


def test_attention_to_a_single_key():
    query, key, value = torch.randn(2, 4, 8), *torch.randn(2, 2, 1, 8)
    assert_on_npu(functional.scaled_dot_product_attention, query, key, value)


def test_language_model_with_a_norm_over_each_head():
    from transformers import Qwen3Config, Qwen3Model

    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 50}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = Qwen3Model(Qwen3Config(**sizes, **counts, use_cache=False)).eval()
    ids = torch.randint(50, (4, 6))
    with torch.no_grad():
        assert_near(on_npu(model, fallback=False)(ids)[0], model(ids)[0], 0.02)
    assert (npu.report().regions, npu.report().guarded) == (1, [])
