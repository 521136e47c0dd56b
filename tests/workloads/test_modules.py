"""The stock modules compile whole."""

from functools import partial

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from check import breadth
from support import compiled, placed


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2)


def upsample(mode, **settings):
    return partial(nn.Upsample, size=(8, 11), mode=mode, **settings)


MODULES = {
    "transformer encoder": (encoder, [(2, 5, 16)]),
    "attention": (partial(nn.MultiheadAttention, 16, 4), [(5, 2, 16), (7, 2, 16), (7, 2, 16)]),
    "rms norm": (partial(nn.RMSNorm, 9), [(4, 9)]),
    "group norm": (partial(nn.GroupNorm, 2, 6), [(2, 6, 5, 3)]),
    "instance norm": (partial(nn.InstanceNorm2d, 6, affine=True), [(2, 6, 5, 3)]),
    "batch norm": (partial(nn.BatchNorm3d, 4), [(2, 4, 3, 3, 5)]),
    "conv 1-d": (partial(nn.Conv1d, 4, 6, 3, padding=2, padding_mode="reflect"), [(2, 4, 19)]),
    "depthwise": (partial(nn.Conv2d, 6, 12, 3, 2, 1, groups=6), [(2, 6, 9, 11)]),
    "conv 3-d": (partial(nn.Conv3d, 4, 6, (1, 3, 2), groups=2, dilation=2), [(1, 4, 3, 8, 7)]),
    "transposed 1-d": (partial(nn.ConvTranspose1d, 4, 2, 3, 2), [(2, 4, 7)]),
    "transposed 3-d": (partial(nn.ConvTranspose3d, 2, 2, 2, 2), [(1, 2, 3, 4, 3)]),
    "nearest": (upsample("nearest"), [(1, 2, 5, 7)]),
    "bilinear": (upsample("bilinear", align_corners=True), [(1, 2, 5, 7)]),
    "bicubic": (upsample("bicubic"), [(1, 2, 5, 7)]),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_module(name, training):
    make, shapes = MODULES[name]
    module = make().train(training)
    inputs = [torch.randn(shape, requires_grad=training) for shape in shapes]

    def run(function):
        torch.manual_seed(3)
        with torch.set_grad_enabled(training):
            result = function(*inputs)
        if not training:
            return result
        loss = (result[0] if isinstance(result, tuple) else result).sin().sum()
        return result, torch.autograd.grad(loss, [*inputs, *module.parameters()])

    torch.testing.assert_close(run(compiled(module)), run(module), rtol=1e-4, atol=1e-4)
    assert placed() and "cpu" not in placed(), npu.report()
    assert npu.report().regions == npu.report().graphs


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resize_by_a_scale_that_rounding_hides(mode):
    def f(x):
        scales = (1.1, 1.1), (1.1, 2.0), (2.1, 0.6)
        return [nn.functional.interpolate(x, scale_factor=scale, mode=mode) for scale in scales]

    x = torch.randn(1, 8, 7, 9)
    torch.testing.assert_close(compiled(f)(x), f(x), rtol=1e-4, atol=1e-5)
    assert placed() and "cpu" not in placed()


@pytest.mark.parametrize("name", ["t5", "swin", "wav2vec2", "mistral"])
def test_architecture_beyond_the_zoo(name):
    row = breadth.measure(name, {})
    assert row["error"] <= 1e-4
    assert (row["regions"], row["cpu"]) == (1, 0)
