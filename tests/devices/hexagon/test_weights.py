"""Programs have their sizes and weights baked in."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from hexagon_support import assert_near, assert_on_npu, on_npu, reasons
from support import compiled, placed
from torch_npu_backend._compile.specialize import MAX_CHANGES
from torch_npu_backend._devices.hexagon import vendor

X = torch.linspace(-2, 2, 24).view(3, 8)


def test_each_change_builds_once():
    model = nn.Linear(8, 8)
    fast = on_npu(model, fallback=False)
    assert_near(fast(X), model(X))
    model.load_state_dict(nn.Linear(8, 8).state_dict())
    assert_near(fast(X), model(X))
    model.weight.data = torch.randn(8, 8)
    assert_near(fast(X), model(X))
    fast(X)
    assert (npu.report().graphs, npu.report().builds) == (1, 3)


def test_statistics_that_eager_training_updates_are_noticed():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=1)).eval()
    fast = on_npu(model, fallback=False)
    fast(X)
    model.train()(torch.randn(32, 8) + 3)  # this counts no version
    model.eval()
    assert_near(fast(X), model(X))


def test_writes_that_count_no_version():
    model = nn.Linear(8, 11)
    fast, array = on_npu(model, fallback=False), model.bias.detach().numpy()
    fast(X)
    model.weight.data[-1].mul_(-3)
    assert_near(fast(X), model(X))
    array[-1] += 2
    assert_near(fast(X), model(X))
    assert npu.report().builds == 3


def test_reads_neither_load_a_program_nor_count_as_changes():
    model = nn.Linear(8, 9)
    fast = on_npu(model, fallback=False)
    for _ in range(MAX_CHANGES + 1):
        assert_near(fast(X), model(X))
        torch.save(model.state_dict(), io.BytesIO())
        model.bias.detach().numpy()
        model.load_state_dict(copy.deepcopy(model).state_dict())
    assert (npu.report().builds, npu.report().cache_hits) == (1, 0)
    model.share_memory()
    assert_near(fast(X), model(X))
    assert npu.report().builds == 1


def test_weights_can_be_swapped():
    model, other = nn.Linear(8, 2), nn.Linear(8, 2)
    fast = on_npu(model, fallback=False)
    fast(X)
    torch.utils.swap_tensors(model.weight, other.weight)
    assert_near(fast(X), model(X))


def test_weights_that_keep_being_replaced_become_inputs():
    model = nn.Linear(8, 10)
    fast = on_npu(model, fallback=False)
    with pytest.warns(UserWarning, match="now sent to the device on each call"):
        for _ in range(MAX_CHANGES + 3):
            assert_near(fast(X), model(X))
            nn.utils.vector_to_parameters(torch.randn(90), model.parameters())
    assert npu.report().builds == MAX_CHANGES + 1


def test_each_instance_has_its_own_weights():
    models = [nn.Linear(8, 5), nn.Linear(8, 5)]
    fast = [on_npu(model, fallback=False) for model in models]
    for _ in range(2):
        for model, function in zip(models, fast, strict=True):
            assert_near(function(X), model(X))
    assert npu.report().builds == 2


def test_a_weight_that_keeps_changing_becomes_an_input():
    model = nn.Linear(8, 6)
    fast = on_npu(model, fallback=False)
    with pytest.warns(UserWarning, match="now sent to the device on each call"):
        for _ in range(MAX_CHANGES + 4):
            assert_near(fast(X), model(X))
            model.bias.detach().add_(1)
    assert npu.report().builds == MAX_CHANGES + 1


@pytest.mark.filterwarnings("error:.*sent to the device")
@pytest.mark.parametrize("in_place", [True, False])
def test_returning_to_an_earlier_adapter_builds_nothing(in_place):
    model = nn.Linear(8, 12)
    merged = [model.weight.detach() + torch.randn(12, 2) @ torch.randn(2, 8) for _ in range(3)]
    merged = [weight + in_place for weight in merged]  # apart from the other case's, in the cache
    fast = on_npu(model, fallback=False)
    for weight in merged * 4:
        if in_place:
            model.weight.data.copy_(weight)
        else:
            model.weight.data = weight.clone()
        assert_near(fast(X), model(X))
    # In place, the programs stay loaded once the first adapter has come back.
    assert (npu.report().builds, npu.report().cache_hits) == (3, 2 if in_place else 9)


def test_without_freezing_every_write_is_seen():
    model = nn.Sequential(nn.Linear(8, 7), nn.LayerNorm(7))
    fast = on_npu(model, fallback=False, freeze=False)
    fast(X)
    model[0].weight.data.mul_(-3)
    assert_near(fast(X), model(X))
    assert npu.report().builds == 1


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        assert_on_npu(nn.Linear(8, 3), X)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8))
        self.register_buffer("total", torch.zeros(3, 8))

    def forward(self, x):
        return self.total.add_(x @ self.weight.cumsum(0).sin()) * 2


def test_work_on_weights_is_done_once_and_written_buffers_stay_live():
    model = Stateful()
    fast, step = on_npu(model, fallback=False), X @ model.weight.cumsum(0).sin()
    for calls in (1, 2, 3):
        assert_near(fast(X), 2 * calls * step)
    assert_near(model.total, 3 * step)
    assert npu.report().builds == 1


@pytest.mark.parametrize("how", ["the model is deleted", "the compiler is reset"])
def test_sessions_go_when(how, monkeypatch):
    sessions, open_session = weakref.WeakSet(), vendor.open_session

    def watched(*arguments):
        sessions.add(session := open_session(*arguments))
        return session

    monkeypatch.setattr(vendor, "open_session", watched)
    model = nn.Linear(8, 8)
    fast = on_npu(model)
    fast(X)
    assert len(sessions) == 1
    if "deleted" in how:
        del model, fast
    else:
        torch.compiler.reset()
    gc.collect()
    assert len(sessions) == 0


def test_a_program_per_shape_and_then_the_host():
    model = nn.Linear(8, 4)

    def function(x):
        return model(x + torch.arange(x.shape[0])[:, None]).view(-1) / x.shape[0]

    fast = on_npu(function, dynamic=True, shapes="strict", max_programs=2)
    for rows in (2, 3, 2):
        x = torch.randn(rows, 8)
        assert_near(fast(x), function(x))
    assert (npu.report().graphs, npu.report().builds, reasons()) == (1, 2, [])

    with pytest.warns(UserWarning, match="max_programs=2") as warned:
        for rows in (5, 6, 7):
            x = torch.randn(rows, 8)
            torch.testing.assert_close(fast(x), function(x))
    assert len(warned) == 1
    assert (npu.report().builds, npu.report().taken_over) == (2, 3)
    assert npu.report().ops["cpu"] > 0
    assert {kernel["kind"] for kernel in npu.report().kernels} == {"aicore", "cpu"}


def test_graphs_that_need_gradients_run_on_the_host():
    model = nn.Linear(8, 8)
    want = torch.autograd.grad(model(X).tanh().sum(), model.weight)
    with pytest.warns(UserWarning, match="needs gradients"):
        loss = compiled(lambda x: model(x).tanh().sum(), device="hexagon")(X)
    torch.testing.assert_close(torch.autograd.grad(loss, model.weight), want)
    assert set(placed()) == {"cpu"}
    assert all("needs gradients" in reason for reason in reasons())
    assert {kernel["kind"] for kernel in npu.report().kernels} == {"cpu"}
