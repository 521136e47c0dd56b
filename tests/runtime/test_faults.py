"""Data that eager refuses raises eager's error, and the next call works."""

import pytest
import torch
import torch.nn.functional as F

from support import compiled, placed


def assert_raises_like_eager(function, x, good, bads, place="aicore", **options):
    fast = compiled(function, **options)
    for bad in map(torch.tensor, bads):
        with pytest.raises(Exception) as eager:
            function(x, bad)
        with pytest.raises(Exception) as ours:
            fast(x, bad)
        assert (ours.type, str(ours.value)) == (eager.type, str(eager.value))
        torch.testing.assert_close(fast(x, torch.tensor(good)), function(x, torch.tensor(good)))
    assert place in placed() and "cpu" not in placed()


INDEXING = {
    "index": (lambda x, i: x[i] * 2, -5),
    "index_select": (lambda x, i: x.index_select(0, i), -1),
    "gather": (lambda x, i: x.gather(0, i[None]), -1),
    "embedding": (lambda x, i: F.embedding(i, x), -1),
    "index_put": (lambda x, i: x.index_put((i,), x[:2]), -5),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2]), -1),
    "scatter": (lambda x, i: x.scatter(0, i[None], 1.0), -1),
    "sliced away": (lambda x, i: x[i][:1] * 2, -5),
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_bad_index(name):
    function, too_low = INDEXING[name]
    bads = [[0, 4], [0, too_low], [0, 2**40]]
    assert_raises_like_eager(function, torch.randn(4, 3), [3, 0], bads)


def test_a_bad_index_with_symbolic_sizes():
    function, x = INDEXING["index"][0], torch.randn(4, 3)
    assert_raises_like_eager(function, x, [3, 0], [[0, 4]], dynamic=True, shapes="full")


def test_a_bad_index_among_many():
    good = [1] * 200_000
    assert_raises_like_eager(lambda x, i: x[i], torch.randn(4), good, [[*good[1:], 4]])


@pytest.mark.parametrize(
    "function",
    [torch.floor_divide, torch.remainder, torch.fmod, lambda x, y: x.div(y, rounding_mode="trunc")],
    ids=["floor", "remainder", "fmod", "trunc"],
)
def test_integer_division_by_zero(function):
    assert_raises_like_eager(function, torch.tensor([7, -7]), [2, -3], [[2, 0]])


def test_division_by_a_python_zero():
    fast, x = compiled(lambda x, n: x // n), torch.tensor([7, -7])
    for n in (2, 3, 4):
        assert torch.equal(fast(x, n), x // n)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(x, 0)
    assert torch.equal(fast(x, 5), x // 5)
    assert set(placed()) == {"aicore"}


def test_the_lowest_integer_over_minus_one_does_not_kill_the_process():
    lowest, divisor = torch.tensor([-(2**63)]), torch.tensor([-1])
    quotient, remainder = compiled(lambda x, y: (x // y, x % y))(lowest, divisor)
    assert (quotient.item(), remainder.item(), set(placed())) == (-(2**63), 0, {"aicore"})


def test_a_fault_after_a_write_in_place():
    def model(counts, index):
        counts.index_add_(0, index, torch.ones_like(index))
        return 6 // counts

    fast, counts = compiled(model), torch.tensor([-1, 1])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(counts, torch.tensor([0]))
    assert fast(torch.tensor([1, 1]), torch.tensor([0])).tolist() == [3, 6]
    assert set(placed()) == {"aicore"}


def test_a_bad_index_that_was_drawn_at_random():
    def model(x):
        return x[torch.randint(2, (1,))]

    def outcome(run, seed):
        torch.manual_seed(seed)
        try:
            return run(torch.ones(1)).item()
        except IndexError:
            return "IndexError"

    fast = compiled(model)
    ours, theirs = ([outcome(run, seed) for seed in range(16)] for run in (fast, model))
    assert ours == theirs and set(ours) == {1.0, "IndexError"}
    assert set(placed()) == {"aicore", "aicpu"}


def test_an_error_in_an_aten_kernel(capfd):
    def model(x, index):
        return x.take(index) * 2

    assert_raises_like_eager(model, torch.randn(4), [3, 0], [[0, 4], [5, 0]], place="aicpu")
    assert capfd.readouterr().err == ""


def test_an_error_in_a_fallback_keeps_its_type():
    fast = compiled(lambda x: torch.linalg.cholesky(x * 2))
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-torch.eye(2))
    torch.testing.assert_close(fast(torch.eye(2) * 2), torch.eye(2) * 2)
    assert {"aicore", "aicpu"} <= set(placed())


def test_a_dtype_that_eager_refuses_in_an_empty_tensor():
    with pytest.raises(NotImplementedError, match="Bool"):
        compiled(F.softsign)(torch.zeros(0, dtype=torch.bool))
