"""Rows that an ordinary number masks whole, as left padding makes them."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu_backend as npu
from hexagon_support import V75, V81, assert_near, assert_on_npu, on_npu, reasons

VISIBLE = torch.ones(1, 1, 8, 8).tril().bool() & (torch.arange(8) >= 3)


def attend(x, mask):
    return (x @ x.mT / 4 + mask).softmax(-1, dtype=torch.float32)


def fused(x, mask):
    return F.scaled_dot_product_attention(x, x, x, mask)


@pytest.mark.parametrize("soc", [V75, V81])
def test_constant_masks(soc):
    def masked(x, half, visible):
        return (
            attend(x, torch.where(visible, 0, -1e4)),
            attend(x, (1 - visible.float()) * -1e9),
            attend(half, torch.where(visible, 0, -65504.0).half()),
            fused(x, (1 - visible.float()) * -2e4),
            fused(x, (1 - visible.float()) * -2e9),
            (x @ x.mT / 4).masked_fill(~visible, -3e4).softmax(-1),
        )

    x = torch.randn(1, 2, 8, 16)
    assert_on_npu(masked, x, x.half(), VISIBLE, soc=soc)


@pytest.mark.parametrize("function", [attend, fused])
@pytest.mark.parametrize(
    ("dtype", "numbers"), [(torch.float32, [-1e4, -1e9, -65504]), (torch.float16, [-65504])]
)
def test_masks_as_inputs(function, dtype, numbers):
    x, fast = torch.randn(1, 2, 8, 16, dtype=dtype), on_npu(function, fallback=False)
    for number in numbers:
        mask = torch.where(VISIBLE, 0.0, number).to(dtype)
        assert_near(fast(x, mask), function(x, mask), label=number)
    assert npu.report().builds == 1


@pytest.mark.filterwarnings("ignore:.*PyTorch runs a region")
def test_the_cpu_takes_rows_that_the_npu_would_get_wrong():
    x, fast = torch.randn(1, 2, 8, 16), on_npu(attend)
    mask, large = torch.where(VISIBLE, 0, -1.0), x * torch.tensor([4] + [1] * 7)[:, None]
    for scores, masks, taken_over in [
        (x, mask * 1e9, 0),
        (large, mask * torch.finfo().max, 0),
        (large, mask * 1e9, 1),  # scores that outlast the rounding
        (x, mask * 1e7, 2),  # rounded to whole numbers
        (x, mask * 1e9 - 1e9 * torch.ones(8, 8).triu(1), 3),  # two numbers in a row
    ]:
        assert_near(fast(scores, masks), attend(scores, masks))
        assert npu.report().taken_over == taken_over
    assert any("only partly rounds" in reason for reason in reasons())
