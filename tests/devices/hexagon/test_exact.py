"""State, integers and casts keep the digits that float16 lacks."""

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from hexagon_support import assert_near, fallen, on_npu, reasons
from support import placed

X, W = torch.linspace(-2, 2, 64).view(4, 16).sin(), torch.linspace(-9, 9, 256).view(16, 16).cos()


def assert_the_product_stayed():
    assert placed()["aicore"] and not any("mm" in op for op in fallen())
    assert npu.report().taken_over == 0


WRITES = {
    "index_copy": lambda cache, rows: cache.index_copy_(0, torch.arange(4), rows),
    "slice": lambda cache, rows: cache[:4].copy_(rows),
    "shift": lambda cache, rows: cache.copy_(torch.cat([rows, cache[3:-1]])),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", WRITES)
def test_old_rows_of_a_cache_keep_every_digit(name, dtype):
    def step(cache, x):
        WRITES[name](cache, (x @ W).to(dtype))
        return x @ cache.float().T

    got = (torch.randn(9, 16) * torch.logspace(-12, 0, 16)).to(dtype)
    want = got.clone()
    assert_near(on_npu(step, fallback=False)(got, X), step(want, X), 0.02)
    assert torch.equal(got[4:], want[4:])
    assert_near(got[:4], want[:4], 0.02)
    assert (npu.report().regions, set(placed())) == (1, {"aicore"})


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(4094.0))
        self.register_buffer("mean", torch.full((4, 16), 3.0))

    def forward(self, x):
        self.steps += 1
        self.mean.lerp_(x @ W, 1e-4)
        return x @ W - self.mean, self.steps * 1


@pytest.mark.parametrize("exported", [False, True])
def test_small_steps_of_state_add_up(exported, tmp_path):
    model, reference = Running(), Running()
    if exported:
        fast = npu.load(npu.export(model, (X,), tmp_path / "m.npu", options={"device": "hexagon"}))
    else:
        fast = on_npu(model, fallback=False)
    for _ in range(200):
        got, want = fast(X), reference(X)
    assert_near(got, want, 2e-3)
    if not exported:
        assert model.steps.item() == 4294
        assert_near(model.mean - 3, reference.mean - 3)
    assert_the_product_stayed()
    assert all("updates state" in reason for reason in reasons())


def test_small_products_add_up_in_state():
    def step(total, x):
        total.addmm_(x, W, alpha=1e-4)
        return x @ W.T

    fast, got, want = on_npu(step), torch.full((4, 16), 3.0), torch.full((4, 16), 3.0)
    for _ in range(20):
        assert_near(fast(got, X), step(want, X))
    assert_near(got - 3, want - 3)
    assert placed()["aicore"] and all("updates state" in reason for reason in reasons())


def test_sums_of_integers_are_exact_or_left_to_the_cpu():
    fast = on_npu(lambda x, ids: (x @ W, ids.sum(-1)))
    small, large = torch.randint(9_000, (4, 512)), torch.randint(900_000, (4, 512))
    assert torch.equal(fast(X, small)[1], small.sum(-1))
    assert_the_product_stayed()
    with pytest.warns(UserWarning, match="integer input is too large"):
        assert torch.equal(fast(X, large)[1], large.sum(-1))


def test_samples_that_are_only_scaled_may_be_large():
    sound = torch.randint(-30_000, 30_000, (4, 16), dtype=torch.int16)
    function = lambda sound: (sound.float() / 32768) @ W  # noqa: E731
    assert_near(on_npu(function, fallback=False)(sound), function(sound))
    assert_the_product_stayed()


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (x * 255).long().float() % 2,
        lambda x: (x * 1000).floor() - x * 1000,
        lambda x: (x > x.flip(0) + 1e-4).float(),
        lambda x: (x - x.half().float()) * 1e4,
        lambda x: (x - x.bfloat16()) * 100,
        lambda x: (x.bfloat16() / 7 == (x / 7).bfloat16()).float(),
    ],
)
def test_a_rounding_of_an_input_sees_all_its_digits(step):
    function, x = lambda x: step(x) @ W, torch.rand(64, 16)
    x[32:] = x[:32].flip(0) + 2e-4
    assert_near(on_npu(function)(x), function(x))
    assert_the_product_stayed()
