import pytest
import torch
from torch._higher_order_ops.while_loop import while_loop

import torch_npu_backend as npu
from support import compiled, placed


def assert_one_program():
    report = npu.report()
    assert (report.regions, report.builds + report.cache_hits) == (1, 1), report
    assert set(placed()) == {"aicore"}


def run_both(function, calls, **settings):
    """Eager control flow compiles too, so it goes first and the report is ours alone."""
    wanted = [function(*args) for args in calls]
    torch.compiler.reset()
    fast = compiled(function, **settings)
    torch.testing.assert_close([fast(*args) for args in calls], wanted)


@torch.no_grad()
def test_cond_takes_either_branch_in_one_program():
    def f(x, w):
        hidden = x.sin()
        branches = lambda h: ((h @ w).relu(), h + 1), lambda h: (h.cos() @ w.t(), h * 2)
        a, b = torch.cond(x.sum() > 0, *branches, (hidden,))
        return a + hidden, b.sum(0)

    x, w = torch.rand(5, 8), torch.randn(8, 8)
    run_both(f, [(x, w), (-x, w), (x, w)])
    assert_one_program()


@torch.no_grad()
def test_a_branch_that_is_not_taken_raises_nothing():
    def f(table, ids):
        return torch.cond(ids.max() < 4, lambda: table[ids] * 2, lambda: table[:2] + 0, ())

    table = torch.randn(4, 3)
    run_both(f, [(table, torch.tensor([3, 1])), (table, torch.tensor([9, 1]))])
    assert_one_program()


@torch.no_grad()
def test_while_loop_swaps_its_carried_values():
    def f(count, a, b, w):
        scale = w.tanh()  # made before the loop, and read on every turn

        def body(i, a, b):
            return i + 1, b.t().contiguous() + 0, ((a @ scale).sin() @ scale).softmax(1) + b

        return while_loop(lambda i, a, b: i < count, body, (torch.tensor(0), a, b))

    args = [torch.randn(6, 6) for _ in range(3)]
    run_both(f, [(torch.tensor(count), *args) for count in (0, 1, 5)])
    assert_one_program()


@torch.no_grad()
def test_cond_inside_while_loop():
    def collatz(n):
        def step(n, steps):
            return torch.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,)), steps + 1

        return while_loop(lambda n, steps: n > 1, step, (n, torch.tensor(0)))[1]

    fast = compiled(collatz)
    assert [fast(torch.tensor(n)).item() for n in (1, 6, 27)] == [0, 8, 111]
    assert_one_program()


@torch.no_grad()
def test_control_flow_with_symbolic_sizes():
    def f(x):
        return torch.cond(x.shape[0] > 4, lambda x: x.softmax(0), lambda x: x * x.shape[0], (x,))

    calls = [(torch.randn(n, 3),) for n in (2, 7, 4, 9)]
    wanted = [x.softmax(0) if len(x) > 4 else x * len(x) for (x,) in calls]
    fast = compiled(f, dynamic=True, shapes="full")
    torch.testing.assert_close([fast(*args) for args in calls], wanted)
    assert_one_program()


@torch.no_grad()
def test_cond_falls_back_whole_when_a_branch_must():
    def f(x):
        return torch.cond(x.sum() > 0, torch.tanh, torch.cos, (x,)) + 1

    run_both(f, [(torch.rand(4),), (-torch.rand(4),)], cpu_ops=["aten.tanh"])
    (fallback,) = npu.report().fallbacks
    assert fallback.op == "cond"
    assert "aten.tanh" in fallback.reason


def test_gradient_of_cond():
    def f(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.exp, (x,)).sum()

    fast = compiled(f)
    for x, derivative in ((torch.rand(5), torch.cos), (-torch.rand(5), torch.exp)):
        (gradient,) = torch.autograd.grad(fast(x.requires_grad_()), x)
        torch.testing.assert_close(gradient, derivative(x))
    assert set(placed()) == {"aicore"}


def test_written_input_that_overlaps_only_on_a_later_call():
    def f(a, b):
        a.add_(1)
        return a * b

    fast = compiled(f)
    fast(torch.zeros(4), torch.ones(4))
    ours, eagers = torch.arange(6.0), torch.arange(6.0)
    with pytest.warns(UserWarning, match="overlaps"):
        got = fast(ours[:4], ours[2:])
    torch.testing.assert_close((got, ours), (f(eagers[:4], eagers[2:]), eagers))
    assert set(placed()) == {"aicore"}
