"""Graphs that are more than static inference on tensors."""

import copy

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from support import assert_like_eager, compiled, placed

MIXED = ("aicore", "cpu")


def test_tensor_constants():
    def model(x):
        return (
            x * torch.tensor([[1.5], [-2.0]]),
            torch.where(torch.tensor([True, False, True]), x, torch.tensor(7.0)),
            x[:, torch.tensor([2, 0])],
            x + torch.tensor([1, 2, 3], dtype=torch.bfloat16),
            torch.cat([torch.tensor([]), x[0]]),
        )

    assert_like_eager(model, torch.randn(2, 3))


def test_constants_of_equal_bytes_keep_their_own_types():
    def model(x):
        one_as_bits = torch.tensor([0x3F800000] * 2, dtype=torch.int32)
        wide, narrow = torch.tensor([1, 2]), torch.tensor([1, 0, 2, 0], dtype=torch.int32)
        return x * torch.tensor([1.0, 1.0]), x * one_as_bits, wide + 1, narrow + 1

    assert_like_eager(model, torch.randn(2))


def test_a_returned_constant_belongs_to_the_caller():
    fast = compiled(lambda x: (x + 1, torch.tensor([1.0, 2.0])))
    fast(torch.randn(2))[1].zero_()
    assert fast(torch.randn(2))[1].tolist() == [1.0, 2.0]
    assert set(placed()) == {"aicore"}


def test_training_steps():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    twin, x = copy.deepcopy(model), torch.randn(5, 6)
    for run in (model, compiled(twin)):
        optimizer = torch.optim.SGD(run.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    assert npu.report().graphs == 2 and placed()["aicore"] > placed().get("cpu", 0)


def test_gradients_arrive_in_any_layout():
    def model(x):
        return x.sin() * x

    x, fast = torch.randn(3, 3, requires_grad=True), compiled(model)
    for gradient in (torch.randn(3, 3), torch.randn(3, 3).t(), torch.tensor(2.0).expand(3, 3)):
        got, want = (torch.autograd.grad(run(x), x, gradient) for run in (fast, model))
        torch.testing.assert_close(got, want)
    assert set(placed()) == {"aicore"}


def test_gradients_with_symbolic_sizes():
    def model(x):
        return (x.exp().mean(0) * x).flatten()

    fast = compiled(model, dynamic=True)
    for rows in (3, 5):
        x = torch.randn(rows, 4, requires_grad=True)
        got, want = (torch.autograd.grad(run(x).sum(), x) for run in (fast, model))
        torch.testing.assert_close(got, want)
    assert (npu.report().graphs, set(placed())) == (2, {"aicore"})


def test_cond_falls_back_whole_if_a_branch_must():
    def model(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1

    fast = compiled(model, cpu_ops="cos")
    for x, branch in ((torch.ones(3), torch.sin), (-torch.ones(3), torch.cos)):
        torch.testing.assert_close(fast(x), branch(x * 2) + 1)
    assert [fallback.op for fallback in npu.report().fallbacks] == ["cond"]
    assert npu.report().regions == 2


def test_item_splits_a_region():
    def model(x):
        return x * (x + 1).sum().item() + (x > 0).sum().item()

    fast = compiled(model)
    for x in torch.randn(3, 6):
        torch.testing.assert_close(fast(x), model(x))
    assert (npu.report().graphs, npu.report().regions) == (1, 2)
    assert {fallback.op for fallback in npu.report().fallbacks} == {
        "aten._local_scalar_dense.default"
    }


def test_sizes_that_depend_on_data_fall_back():
    def model(x):
        found = (x > 0).nonzero()
        return found * 2, x[x > 0].sum() + x, x * found.shape[0]

    fast = compiled(model)
    for x in (torch.randn(6), -torch.ones(6), torch.ones(6)):
        torch.testing.assert_close(fast(x), model(x))
    assert set(placed()) == set(MIXED)
    assert any("depends on the data" in fallback.reason for fallback in npu.report().fallbacks)


def test_graph_breaks():
    def model(x):
        y = x * 2
        return y + 1 if y.sum() > 0 else y - 1

    fast = torch.compile(model, backend="npu")
    for x in (torch.ones(3), -torch.ones(3)):
        torch.testing.assert_close(fast(x), model(x))
    assert (npu.report().graphs, set(placed())) == (3, {"aicore"})


@pytest.mark.parametrize(
    "values",
    [(2, 3, 7, 0, 1, -5, 2**40), (0.5, 1.5, -2.25, 0.0, 1e30)],
    ids=["int", "float"],
)
def test_python_numbers_that_change(values):
    def model(x, number):
        return x * number + (number + 1) / 2

    fast, x = compiled(model), torch.randn(4)
    for number in values:
        torch.testing.assert_close(fast(x, number), model(x, number))
    report = npu.report()
    assert report.builds + report.cache_hits <= 3 and set(placed()) == {"aicore"}


def test_a_position_that_changes():
    def model(x, start):
        return x[start : start + 2] * 2, x[start] + start // 2

    fast, x = compiled(model), torch.randn(9, 3)
    for start in (2, 3, 5, 7, 8, 0, -4, -3):
        torch.testing.assert_close(fast(x, start), model(x, start))
    assert set(placed()) == {"aicore"}


def test_autocast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        want, got = model(x), compiled(model)(x)
    assert got.dtype is torch.bfloat16
    torch.testing.assert_close(got, want)
    assert "cpu" not in placed()


def test_inference_mode():
    def model(x, state):
        state.add_(x * torch.tensor([1.0, 2.0]))
        return state.sort().values

    with torch.inference_mode():
        x, ours, theirs = torch.randn(2), torch.ones(2), torch.ones(2)
        torch.testing.assert_close((compiled(model)(x, ours), ours), (model(x, theirs), theirs))
    assert set(placed()) == {"aicore", "aicpu"}


def test_default_dtype_and_device_do_not_leak_in():
    x = torch.randn(3, dtype=torch.float32)
    with torch.device("meta"):
        got = compiled(lambda x: x * torch.tensor([1.0, 2.0, 3.0], device="cpu"))(x)
    torch.testing.assert_close(got, x * torch.tensor([1.0, 2.0, 3.0]))
    assert set(placed()) == {"aicore"}


def test_two_instances_of_a_model_keep_their_own_weights():
    x = torch.randn(2, 8)
    for _ in range(2):
        model = nn.LayerNorm(8)
        nn.init.normal_(model.weight)
        assert_like_eager(model, x)
    assert npu.report().graphs == 1
