"""Which memory results share, and what happens to inputs that are written."""

import pytest
import torch

import torch_npu_backend as npu
from support import assert_like_eager, compiled, placed


def sharing(tensors):
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [(storages.index(s), t.storage_offset()) for s, t in zip(storages, tensors, strict=True)]


def assert_writes_like_eager(function, make_inputs, on=("aicore",), **options):
    """Twice on the same inputs, as state is used."""
    fast, runs = compiled(function, **options), []
    for run in (function, fast):
        torch.manual_seed(3)
        inputs = make_inputs()
        with torch.no_grad():
            runs.append((inputs, run(*inputs), run(*inputs)))
    torch.testing.assert_close(runs[1], runs[0])
    assert set(placed()) == set(on), npu.report()


def matrices(count):
    return lambda: [torch.randn(4, 4) for _ in range(count)]


def test_outputs_share_memory_exactly_as_in_eager():
    def model(x):
        y = x * 2
        return y, y, y.t(), y[1:, 1], x * 2, y.clone(), x, x[1], x.clone(), y[:1].expand(3, 4)

    x = torch.randn(3, 4)
    got = assert_like_eager(model, x)
    assert sharing([x, *got]) == sharing([x, *model(x)])


def test_outputs_have_eagers_strides():
    def model(last, wide):
        return (
            last + 1,
            last.contiguous(),
            last.permute(3, 1, 0, 2).relu(),
            torch.cat([last, last], 1),
            wide[:, ::2] * 2,
            wide.t().to(torch.float64),
            wide[:1].expand(5, 6) + 1,
        )

    last = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert_like_eager(model, last, torch.randn(4, 6))


def test_as_strided_reads_a_results_memory():
    assert_like_eager(lambda x: (x.t() * 2).as_strided((2, 2), (1, 3), 2) + 1, torch.randn(3, 4))


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def transpose_in_place(a, b):
    a.copy_(a.t().clone())
    b[1:] = b[:-1].clone()


def read_before_and_after(a, b):
    before = a.sum(0) + b
    a.mul_(2)
    return before, a + b


def write_through_views(a, b):
    a[1].add_(b[0])
    a.t()[2].zero_()
    b.view(-1)[::3].neg_()
    return a[1] * 1


def write_one_value_twice(a, b):
    a.index_copy_(0, torch.arange(2), b[2:] + 1)
    b.copy_(a)


def keep_the_value_before_a_scatter(a, b):
    b.copy_(a)
    a.index_copy_(0, torch.arange(2), torch.ones(2, 4))


@pytest.mark.parametrize(
    "function",
    [
        swap,
        transpose_in_place,
        read_before_and_after,
        write_through_views,
        write_one_value_twice,
        keep_the_value_before_a_scatter,
    ],
)
def test_writes_to_inputs(function):
    assert_writes_like_eager(function, matrices(2))


def test_a_write_waits_for_a_fallback_that_reads_the_old_value():
    def model(a):
        late = torch.atan2((a * 2).tanh() + 1, a.t())
        a.add_(1)
        return late

    assert_writes_like_eager(model, matrices(1), on=("aicore", "cpu"), cpu_ops="tanh atan2")


def test_a_write_to_a_slice_leaves_the_rest_of_its_base():
    base = torch.zeros(4, 6)
    part = base[1:3, 1::2]
    assert compiled(lambda x: x.add_(1))(part) is part
    assert (base.sum(), part.min(), set(placed())) == (6, 1, {"aicore"})


def test_one_tensor_passed_twice():
    def model(a, b):
        a.add_(1)
        return a * b

    assert_writes_like_eager(model, lambda: [torch.randn(4)] * 2)


def test_overlapping_inputs():
    def model(a, b):
        a.add_(1)
        return b * 2

    def overlapping():
        base = torch.randn(6)
        return base[:4], base[2:]

    assert_writes_like_eager(model, overlapping, on=("aicore", "cpu"))


@pytest.mark.parametrize("starts", [(0, 2), (1, 0), (2, 3), (0, 4), (0, None)])
def test_inputs_that_overlapped_when_traced_and_then_lie_otherwise(starts):
    def model(a, b):
        a.add_(1)
        return a + b

    def call(function, first, second):
        base = torch.arange(8.0) ** 2
        other = torch.ones(4) if second is None else base[second : second + 4]
        return function(base[first : first + 4], other), base

    fast = compiled(model)
    torch.testing.assert_close(call(fast, 0, 1), call(model, 0, 1))
    assert "aicore" in placed()
    with pytest.warns(UserWarning, match="overlaps"):
        torch.testing.assert_close(call(fast, *starts), call(model, *starts))


def test_a_write_is_seen_by_autograd():
    x, weight = torch.randn(3), torch.randn(3, requires_grad=True)
    loss = (x * weight).sum()
    compiled(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_follows_a_write_to_a_view_of_an_input():
    fast, weight = compiled(lambda x: x[0]), torch.ones(2, requires_grad=True)
    for _ in range(2):  # later calls take a shorter way
        fast(torch.ones(2, 2)).add_(weight).sum().backward()
    assert weight.grad.tolist() == [2, 2]


def test_a_kv_cache_is_updated_in_place():
    def step(cache, position, value):
        cache.index_copy_(1, position, value)
        return cache.sum(1)

    fast, ours, theirs = compiled(step), torch.zeros(2, 256, 8), torch.zeros(2, 256, 8)
    for position in torch.tensor([[0], [1], [255], [1]]):
        value = torch.randn(2, 1, 8)
        torch.testing.assert_close(fast(ours, position, value), step(theirs, position, value))
    with pytest.raises(IndexError):
        fast(ours, torch.tensor([256]), value)
    assert torch.equal(ours, theirs)
    assert set(placed()) == {"aicore"}
    assert npu.report().workspace_bytes < ours.nbytes / 10
