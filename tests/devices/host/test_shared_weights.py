"""Each weight is packed once, however many programs and layers read it."""

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from quantization_support import error
from support import compiled, placed
from torch_npu_backend._devices.host import frozen

WIDTH = 256
MATRIX = 4 * WIDTH * WIDTH  # bytes in float32


@pytest.fixture(autouse=True)
def allocated(monkeypatch):
    """The bytes of every value that is prepared, even if it is dropped again."""
    sizes, allocate = [], frozen.FrozenWeights._allocate

    def counting(self, positions):
        sizes.extend(self._described[at]["nbytes"] for at in positions)
        return allocate(self, positions)

    monkeypatch.setattr(frozen.FrozenWeights, "_allocate", counting)
    with torch.no_grad():
        yield sizes


def square():
    return nn.Linear(WIDTH, WIDTH, bias=False)


class Language(nn.Module):
    """Four matrices: three that multiply one input, and a table that is also the output layer."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH)
        self.query, self.key, self.value, self.head = (square() for _ in range(4))
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        positions = torch.arange(len(ids))[:, None].cos()  # each length prepares its own
        return self.head(self.query(x) * self.key(x) + self.value(x) * positions)


@pytest.mark.parametrize(
    ("scheme", "bits"), [(None, 32), ("w8", 8), ("w4", (3 * (4 + 32 / 32) + 8) / 4), ("w8a8", 8)]
)
def test_all_lengths_share_one_packed_copy(scheme, bits, allocated):
    model, ids = Language(), torch.arange(128)
    model = npu.quantize(model, [(ids,)], scheme=scheme) if scheme else model
    fast = compiled(model, dynamic=False, freeze=True)
    for length in (1, 128):
        # With w8a8, a sum in another order can round to the next integer.
        allowed = 1e-2 if scheme == "w8a8" else 1e-5
        assert error(fast(ids[:length]), model(ids[:length])) < allowed
    assert npu.report().graphs == 2
    assert set(placed()) == {"aicore"}
    assert 1 <= sum(allocated) / (4 * MATRIX * bits / 32) < 1.15  # the rest is scales


@pytest.mark.parametrize("tie", ["parameter", "memory"])
def test_layers_with_one_weight_share_its_packed_copy(tie, allocated):
    model, x = nn.Sequential(square(), nn.Tanh(), square()), torch.randn(3, WIDTH)
    weight = model[0].weight
    model[2].weight = weight if tie == "parameter" else nn.Parameter(weight.data)
    fast = compiled(model, freeze=True)
    for turn in (1, 2):
        torch.testing.assert_close(fast(x), model(x))
        assert allocated == [MATRIX] * turn
        weight.mul_(0.5)
    assert set(placed()) == {"aicore"}


def test_graphs_that_read_different_sets_of_weights_share_them(allocated):
    model, x = Language(), torch.randn(2, WIDTH)
    for function in (
        lambda x: model.query(x) * model.key(x),
        lambda x: model.value(x) * model.key(x) + model.query(x),
    ):
        torch.testing.assert_close(compiled(function, freeze=True)(x), function(x))
    assert allocated == [MATRIX] * 3
    assert set(placed()) == {"aicore"}
