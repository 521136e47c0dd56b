"""What OpInfo's samples don't reach."""

import pytest
import torch

from support import assert_like_eager, compiled, placed


def test_aten_kernels_take_flipped_views():
    def f(a, b):
        return a.flip(0) @ b, b.flip(1)[:, :2].cumsum(1)

    assert_like_eager(f, *torch.randn(2, 4, 4).double(), on=("aicore", "aicpu"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scalars_are_rounded_to_halves_where_eager_rounds_them(dtype):
    def f(x):
        return x % 0.1, torch.fmod(x, 0.3), x - 0.1, x + 70000.0, x * 0.1

    assert_like_eager(f, torch.tensor([100, -60000, 0.1, 3], dtype=dtype), rtol=0, atol=0)


def test_a_boolean_sum_is_a_boolean():
    flags = torch.ones(256, dtype=torch.bool)
    assert_like_eager(lambda x: (x.sum(dtype=torch.bool), x[:3].sum(dtype=torch.bool).int()), flags)


def test_a_norm_whose_order_changes():
    fast, x = (
        compiled(lambda x, p: torch.linalg.vector_norm(x, p), True, shapes="full"),
        torch.randn(5),
    )
    for order in (3, 4):
        torch.testing.assert_close(fast(x, order), torch.linalg.vector_norm(x, order))
    assert set(placed()) == {"aicore"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.select_scatter(x, x[0] + 9, 0, 5),
        lambda x: torch.slice_scatter(x, x + 1, 0, 2, 4),
        lambda x: x.byte().clamp(max=300),
        lambda x: x.half().masked_fill(x > 0, -1e9),
    ],
)
def test_what_does_not_fit_raises_as_in_eager(function):
    x = torch.arange(4.0)
    with pytest.raises((IndexError, RuntimeError)) as eagers:
        function(x)
    with pytest.raises(eagers.type):
        compiled(function)(x)


def test_a_symbolic_position_is_checked():
    fast = compiled(lambda x, i: torch.select_scatter(x, x[0] + 9, 0, i), True, shapes="full")
    assert fast(torch.zeros(4), 2).tolist() == [0, 0, 9, 0]
    with pytest.raises(IndexError):
        fast(torch.zeros(4), 7)
    assert set(placed()) == {"aicore"}


def test_resizing_a_signal_whose_last_place_float32_rounds_up():
    def double(x):
        return torch.nn.functional.interpolate(x, scale_factor=2.0, mode="linear")

    x = torch.randn(1, 1, 2**23 + 1000)
    torch.testing.assert_close(compiled(double)(x), double(x))
    assert "cpu" not in placed()
