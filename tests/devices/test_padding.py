"""Padding is hidden from every op. The toy device is exact, and here its padding holds NaN."""

import random

import pytest
import torch
import torch.nn.functional as F

import torch_npu_backend as npu
from padded_programs import STEPS, WIDTH, Steps, random_program
from support import compiled, placed
from torch_npu_backend._run import padding


@pytest.fixture(autouse=True)
def poisoned_toy(install, monkeypatch):
    def poisoned(x, shape):
        padded = torch.full(shape, torch.nan if x.is_floating_point() else 10**6).to(x.dtype)
        padded[tuple(map(slice, x.shape))] = x
        return padded

    install("toy = toy_device:ToyDevice")
    monkeypatch.setattr(padding, "_padded", poisoned)


def on_toy(function, **options):
    return torch.no_grad()(compiled(function, device="toy", cache_dir=None, **options))


def changing(x, *axes):
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(x, axis)
    return x


def assert_one_bucket_serves(model, sizes):
    fast = on_toy(model, fallback=False)
    for batch, length in sizes:
        x = changing(torch.randn(batch, length, WIDTH), 0, 1)
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4, check_stride=True)
    report = npu.report()
    assert (report.builds, report.regions, set(placed())) == (report.graphs,) * 2 + ({"aicore"},)


@pytest.mark.parametrize("start", range(0, len(STEPS), 4))
def test_every_step(start):
    assert_one_bucket_serves(Steps(list(STEPS)[start : start + 4]), [(3, 19), (4, 32), (4, 27)])


@pytest.mark.parametrize("seed", range(5))
def test_random_programs(seed):
    choose = random.Random(seed).randint
    sizes = [(choose(5, 8), choose(33, 64)) for _ in range(3)]
    assert_one_bucket_serves(random_program(seed), sizes)


def test_images_whose_sides_both_change():
    weight, first = torch.randn(6, 3, 3, 3), torch.randn(1, 1, 6)

    def function(x):
        x = F.max_pool2d(F.conv2d(x, weight, stride=2, padding=1), 3, 2, ceil_mode=True)
        tokens = torch.cat([first, x.flatten(2).transpose(1, 2)], 1)
        return F.scaled_dot_product_attention(*[tokens[None]] * 3), x.mean((2, 3))

    fast = on_toy(function, fallback=False)
    for height, width in ((20, 27), (32, 32), (23, 18)):
        x = changing(torch.randn(1, 3, height, width), 2, 3)
        torch.testing.assert_close(fast(x), function(x), rtol=1e-4, atol=1e-4)
    assert npu.report().builds == npu.report().graphs


def test_an_index_in_the_padding_is_out_of_range():
    fast = on_toy(lambda x, at: (x @ x.t())[at], fallback=False)
    x = changing(torch.randn(5, 4), 0)
    at = changing(torch.tensor([4, -5, 0]), 0)
    torch.testing.assert_close(fast(x, at), (x @ x.t())[at])
    for bad in (5, -6):
        with pytest.raises(IndexError):
            fast(x, torch.tensor([0, bad, 1]))


def test_writes_touch_only_the_real_rows():
    weight = torch.randn(4, 4)

    def function(cache, at, x):
        x.copy_(x @ weight)
        return cache.index_copy_(0, at, x).sum(0)

    fast, ours, eagers = on_toy(function), torch.ones(12, 4), torch.ones(12, 4)
    for start, count in ((0, 3), (3, 5), (10, 2)):
        x, at = torch.randn(count, 4), torch.arange(start, start + count)
        given = changing(x.clone(), 0)
        got = fast(ours, changing(at, 0), given)
        torch.testing.assert_close((got, ours, given), (function(eagers, at, x), eagers, x))
    assert (npu.report().builds, npu.report().regions) == (1, 1)


def test_a_size_that_cannot_be_padded_is_exact_and_the_other_is_not():
    def function(x):
        return F.scaled_dot_product_attention(*[x.mT.contiguous()[:, None]] * 3, scale=0.5)

    fast = on_toy(function, fallback=False)
    for batch, length in ((3, 7), (4, 7), (3, 9)):
        x = changing(torch.randn(batch, length, 5), 0, 1)
        torch.testing.assert_close(fast(x), function(x))
    assert (npu.report().graphs, npu.report().builds) == (1, 2)
