"""A random draw moves the generator on, whether or not its values are used."""

import pytest
import torch
import torch.nn.functional as F

from support import compiled, placed

UNUSED = {
    "dropped": lambda x: torch.rand(3),
    "read by dead code": lambda x: torch.randn_like(x) * 2,
    "in place": lambda x: torch.empty(3).normal_(),
    "dropout": lambda x: F.dropout(x),
}


def assert_draws_like_eager(function, x):
    runs = []
    for run in (function, compiled(function)):
        torch.manual_seed(5)
        runs.append((run(x), torch.rand(2)))
    torch.testing.assert_close(runs[1], runs[0])
    assert "cpu" not in placed() and "aicpu" in placed()


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", UNUSED)
def test_a_draw_that_nothing_uses(name, trains):
    def model(x):
        UNUSED[name](x)
        return x + torch.rand(4)

    assert_draws_like_eager(model, torch.ones(4, requires_grad=trains))


def test_a_draw_whose_values_are_overwritten():
    assert_draws_like_eager(lambda x: torch.rand(4).copy_(x) * 2, torch.ones(4))


def test_dead_code_that_draws_nothing_stays_dead():
    def model(x):
        F.dropout(x.exp(), training=False)
        F.scaled_dot_product_attention(x, x, x)
        return x * 2

    x = torch.ones(1, 1, 2, 2)
    torch.testing.assert_close(compiled(model)(x), x * 2)
    assert placed() == {"aicore": 1}
