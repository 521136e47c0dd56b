"""Which sizes share a program, in torch.compile and in a package."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch_npu_backend as npu
from ascend_double import toolkit
from hexagon_support import assert_near, on_npu
from padded_programs import WIDTH, Steps
from support import compiled, placed
from toy_device import ToyDevice

TOY = {"device": "toy", "cache_dir": None}


@pytest.fixture
def toy(install):
    install("toy = toy_device:ToyDevice")
    with torch.no_grad():
        yield


class Listener(nn.Module):
    """It has no mask of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 16, 5, padding=2), nn.Conv1d(16, 16, 3, 2, 1)
        self.norm, self.head = nn.GroupNorm(2, 16), nn.Linear(16, 5)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        x = F.max_pool1d(self.norm(self.first(x)).relu(), 3, 1, 1)
        x = F.gelu(self.second(x)).transpose(1, 2)
        x = x + self.attention(x, x.clone(), x.clone())[0]
        return self.head(x.mean(1) + x.amax(1) + x[:, -1])


def builds_after(lengths, dynamic=None, **options):
    model = nn.Linear(4, 4)
    fast, builds = compiled(lambda x: model(x).softmax(1), dynamic, **TOY, **options), []
    for length in lengths:
        x = torch.randn(1, length, 4)
        torch.testing.assert_close(fast(x), model(x).softmax(1))
        builds.append(npu.report().builds)
    assert set(placed()) == {"aicore"}
    return builds


def test_lengths_go_to_powers_of_two(toy):
    assert builds_after([5, 6, 32, 5, 33, 64, 65]) == [1, 2, 2, 2, 3, 3, 4]


def test_keys_and_values_that_grow_share_a_bucket(toy):
    """Dynamo gives each of them a symbol of its own, as it does in a dynamic KV cache."""
    fast, query = compiled(F.scaled_dot_product_attention, **TOY), torch.randn(1, 2, 1, 8)
    for length in (5, 6, 7, 20):
        key, value = torch.randn(2, 1, 2, length, 8).unbind()
        want = F.scaled_dot_product_attention(query, key, value)
        torch.testing.assert_close(fast(query, key.clone(), value.clone()), want)
    assert npu.report().builds == 2 and set(placed()) == {"aicore"}


@pytest.mark.parametrize("buckets", [[1, 10, 40], " 40, 10 ", "[10, 40]"])
def test_named_buckets_and_sizes_beyond_them(toy, buckets):
    assert builds_after([5, 6, 10, 11, 40, 41, 64], buckets=buckets) == [1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize("buckets", [32, [0], ["a"], [1.5]])
def test_bad_buckets(toy, buckets):
    with pytest.raises(npu.OptionError, match="option 'buckets'"):
        builds_after([2], buckets=buckets)


@pytest.mark.parametrize(
    "shapes, builds", [("strict", [1, 2, 3]), ("adaptive", [1, 2, 2]), ("full", [1, 1, 1])]
)
def test_the_option_shapes(toy, shapes, builds):
    assert builds_after([5, 6, 7], dynamic=True, shapes=shapes) == builds


def test_a_build_holds_up_no_call_that_has_its_program(toy, monkeypatch):
    model = nn.Linear(4, 4).requires_grad_(False)
    fast = torch.no_grad()(compiled(model, **TOY))
    for rows in (3, 4):
        fast(torch.randn(rows, 4))
    building, may_finish, build = threading.Event(), threading.Event(), ToyDevice.build

    def slow_build(*args):
        building.set()
        assert may_finish.wait(60)
        return build(*args)

    monkeypatch.setattr(ToyDevice, "build", slow_build)
    with ThreadPoolExecutor(1) as pool:
        long, short = torch.randn(50, 4), torch.randn(9, 4)
        later = pool.submit(fast, long)
        assert building.wait(60)
        torch.testing.assert_close(fast(short), model(short))
        assert not later.done()
        may_finish.set()
        torch.testing.assert_close(later.result(), model(long))


def exported(model, path, dim, **options):
    example = (torch.randn(2, 9, WIDTH),)
    npu.export(model, example, path, dynamic_shapes=[{1: dim}], options=TOY | options)
    return npu.load(path)


def test_a_package_takes_every_size_up_to_its_last_bucket(toy, tmp_path):
    model = Steps(["attention", "convolution", "mean"])
    loaded = exported(model, tmp_path / "p", Dim("n"), buckets=[1, 16, 40])
    assert npu.report().builds == 3
    for length in (1, 2, 16, 17, 40):
        x = torch.randn(2, length, WIDTH)
        torch.testing.assert_close(loaded(x), model(x))
    with pytest.raises(ValueError, match="is 41, but the package takes sizes from 1 to 40"):
        loaded(torch.randn(2, 41, WIDTH))


def test_a_package_says_why_it_needs_too_many_programs(toy, tmp_path):
    def function(x):
        return F.scaled_dot_product_attention(*[x.mT.contiguous()[:, None]] * 3, scale=0.5)

    with pytest.raises(npu.UnsupportedError, match=r"needs 62 programs .* heads changes"):
        exported(function, tmp_path / "p", Dim("n", min=3, max=64))


def test_forty_lengths_on_hexagon():
    model = Listener().eval()
    fast = on_npu(model, fallback=False)
    for length in range(3, 121, 3):
        x = torch.randn(1, 4, length)
        assert_near(fast(x), model(x), label=f"length {length}")
    assert npu.report().builds <= 5 and set(placed()) == {"aicore"}


@torch.no_grad()
def test_a_hexagon_package_with_buckets(tmp_path):
    model, shapes = Listener().eval(), [{2: Dim("n", min=8, max=48)}]
    options = {"device": "hexagon", "fallback": False}
    path = tmp_path / "model.npu"
    npu.export(model, (torch.randn(1, 4, 20),), path, dynamic_shapes=shapes, options=options)
    assert npu.report().builds == 2
    loaded = npu.load(path)
    for length in (8, 31, 33, 48):
        x = torch.randn(1, 4, length)
        assert_near(loaded(x), model(x))


@torch.no_grad()
def test_lengths_on_the_ascend_double():
    if not toolkit.compiler_folder():
        pytest.skip("Huawei's compiler comes with the ascend extra, for Linux only")
    model = Steps(["attention", "group_norm", "convolution", "joined", "mean"])
    with toolkit.installed():
        fast = compiled(model, True, device="ascend", shapes="full", fallback=False)
        for length in (9, 32, 21):
            x = torch.randn(2, length, WIDTH)
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
        assert (npu.report().builds, set(placed())) == (1, {"aicore"})
        del fast
        torch.compiler.reset()
