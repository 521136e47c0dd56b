"""State that a model reaches through plain objects, and not through its modules."""

import copy
from types import SimpleNamespace

import pytest
import torch

import torch_npu_backend as npu


class Reader(torch.nn.Module):
    def forward(self, x, cache):
        return x + cache.rows[0].sum(0) * cache.count


class Held(torch.nn.Module):
    def __init__(self, write, registered=True):
        super().__init__()
        self.cache = SimpleNamespace(rows=[torch.zeros(4, 3)], count=torch.tensor(0))
        self.reader, self.write = Reader(), write
        if registered:
            self.register_buffer("rows", self.cache.rows[0])
            self.register_buffer("count", self.cache.count)

    def forward(self, x):
        before = self.reader(x, self.cache)
        self.write(self, x)
        return before, self.reader(x, self.cache)


def through_the_object(model, x):
    model.cache.rows[0].index_copy_(0, model.cache.count[None], x)
    model.cache.count += 1


def through_the_buffers(model, x):
    model.rows.index_copy_(0, model.count[None], x)
    model.count.add_(1)


def by_assignment(model, x):
    model.cache.rows[0] = model.cache.rows[0] + x


@pytest.mark.parametrize("write", [through_the_object, through_the_buffers])
def test_writes_are_seen_by_every_way_to_the_tensor(write, tmp_path):
    model = Held(write)
    eager, count = copy.deepcopy(model), model.cache.count
    loaded = npu.load(npu.export(model, (torch.ones(1, 3),), tmp_path / "held.npu"))
    assert model.cache.count is count
    assert count == 0
    for x in torch.randn(3, 1, 3):
        torch.testing.assert_close(loaded(x), eager(x))
    assert npu.report().ops["cpu"] == 0


def test_an_assignment_is_refused_and_taken_back(tmp_path):
    model = Held(by_assignment)
    with pytest.raises(npu.UnsupportedError, match=r"replaces the tensor 'cache\.rows\.0'"):
        npu.export(model, (torch.ones(1, 3),), tmp_path / "held.npu")
    assert model.cache.rows[0] is model.rows


def test_a_counter_that_is_no_buffer_is_refused_and_left_as_it_was(tmp_path):
    model = Held(through_the_object, registered=False)
    with pytest.raises(npu.UnsupportedError, match="buffer"):
        npu.export(model, (torch.ones(1, 3),), tmp_path / "held.npu")
    assert type(model.cache.count) is torch.Tensor
    assert model.cache.count == 0
