"""A compiled function must behave as it does in eager mode, and run where it should."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_npu_backend as npu
from support import placed


@pytest.fixture(autouse=True)
def placement(request, fresh_state):
    """Each case runs in generated kernels alone, unless it is marked with other places."""
    yield
    marker = request.node.get_closest_marker("places")
    assert set(placed()) == set(marker.args if marker else ["aicore"]), npu.report()


def build(f, **options):
    # With fullgraph, a graph break is an error and cannot pass as eager.
    return torch.compile(f, backend="npu", fullgraph=True, **options)


def close(got, want, rtol=1e-4, atol=1e-5, note=""):
    torch.testing.assert_close(
        got, want, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m: f"{note}\n{m}"
    )


def exact(got, want, note=""):
    close(got, want, rtol=0, atol=0, note=note)


def run_together(source, cache, count):
    """Run `count` interpreters at once, with every cache location under `cache`."""
    cache.mkdir(exist_ok=True)
    env = dict(os.environ)
    for name in ("TORCH_NPU_BACKEND_CACHE_DIR", "HOME", "XDG_CACHE_HOME", "TMPDIR"):
        env[name] = str(cache)
    script = cache.parent / "program.py"
    script.write_text(textwrap.dedent(source))
    children = [
        subprocess.Popen(
            [sys.executable, str(script), str(rank), str(count)],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(count)
    ]
    try:
        for child in children:
            output, _ = child.communicate(timeout=180)
            assert child.returncode == 0, output[-3000:]
    finally:
        for child in children:
            child.kill()
            child.wait()
    files = [p for p in cache.rglob("*") if p.is_file() and not p.is_symlink()]
    assert files, "nothing was cached"
    return files


def run_threads(work, count):
    """Start `work(rank)` on `count` threads at once and re-raise the first failure."""
    gate, failures = threading.Barrier(count), []

    def body(rank):
        try:
            gate.wait(30)
            work(rank)
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=body, args=(r,), daemon=True) for r in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive(), "a call never returned"
    if failures:
        raise failures[0]


@torch.no_grad()
def test_weight_updates_reach_the_next_call():
    def make():
        return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 4)).eval()

    model, x = make(), torch.randn(3, 6)
    fast = build(model)
    close(fast(x), model(x))
    model[0].weight.mul_(-1.5)
    close(fast(x), model(x), note="in-place update")
    model.load_state_dict(make().state_dict())
    close(fast(x), model(x), note="checkpoint copied in")
    model.load_state_dict(make().state_dict(), assign=True)
    close(fast(x), model(x), note="parameters replaced")
    # A write through .data leaves the version counter unchanged.
    model[2].weight.data[1, 4] += 3
    close(fast(x), model(x), note="write through .data")
    twin = make()
    close(build(twin)(x), twin(x), note="same layers, other weights")


def test_earlier_results_survive_later_calls():
    def f(x, w):
        hidden = torch.sigmoid(x @ w)
        return hidden * 3, hidden.sum(1)

    fast, w = build(f), torch.randn(7, 12)
    batches = [torch.randn(5, 7) for _ in range(6)]
    close([fast(x, w) for x in batches], [f(x, w) for x in batches])


def test_identity_arithmetic_returns_fresh_tensors():
    def f(x):
        return x * 1, x - 0, x / 1.0, x.clone()

    x = torch.randn(4, 9)
    before = x.clone()
    got, want = build(f)(x), f(x)
    # Writing to one result changes neither the input nor another result.
    for step, (a, b) in enumerate(zip(got, want, strict=True), start=1):
        a.add_(step)
        b.add_(step)
    exact(x, before)
    close(got, want)


def test_slices_are_read_from_their_own_offset():
    def f(block):
        return block * 2 + block[1], block.t() @ block

    fast, table = build(f), torch.randn(24, 11)
    # The first three share shape and strides and differ only in offset.
    views = [table[0:4], table[5:9], table[19:23], table[3:15:3], table[7].expand(4, 11)]
    for view in views:
        close(fast(view), f(view), note=f"offset {view.storage_offset()}, strides {view.stride()}")


def test_mixed_dtypes_promote_as_in_eager():
    def f(count, flag, other, half, scale):
        return (
            count * 0.25,
            count / 4,
            count > 2.5,
            flag + other,
            torch.where(flag, flag, other),
            flag.sum(),
            half * scale,  # a 0-d float64 does not widen a float16 tensor
            count.long() * 2**33 + 1,  # needs all 64 bits
        )

    count = torch.arange(-9, 10, dtype=torch.int32)
    args = (count, count % 2 == 0, count % 3 == 0, count.half(), torch.tensor(0.5).double())
    exact(build(f)(*args), f(*args))


def test_integer_division_signs():
    def f(a, b):
        return (
            a // b,
            a % b,
            torch.div(a, b, rounding_mode="trunc"),
            torch.fmod(a, b),
            a // 4,
            a % -8,
        )

    fast = build(f)
    for dtype, big in ((torch.int32, 2**30 + 3), (torch.int64, 2**60 + 3)):
        a = torch.tensor([*range(-13, 14), big, -big], dtype=dtype)[:, None]
        b = torch.tensor([-6, -4, -1, 1, 3, 8], dtype=dtype)
        exact(fast(a, b), f(a, b), note=str(dtype))


def test_nan_and_inf_are_not_simplified_away():
    def f(x):
        return (
            x * 0,
            x - x,
            x / x,
            x != x,
            x.relu(),
            x.clamp(-1, 1),
            torch.maximum(x, x.flip(1)),
            x.amax(1),
            x.amin(1),
            x.tanh(),
            x.sigmoid(),
        )

    x = torch.randn(4, 37)
    x[0, 2], x[1, 36] = float("nan"), float("nan")
    x[2, 5], x[2, 35] = float("inf"), float("-inf")
    x[3, 0], x[3, 1], x[3, 2] = 0.0, 200.0, -200.0
    close(build(f)(x), f(x))


def test_variance_of_data_far_from_zero():
    def f(x):
        return x.var(1), x.std(1, correction=0), F.layer_norm(x, x.shape[1:])

    # The mean of squares minus the squared mean loses every digit here.
    x = torch.randn(5, 777) + 6000
    got, want = build(f)(x), f(x)
    close(got[:2], want[:2], rtol=2e-3, atol=0)
    close(got[2], want[2], rtol=0, atol=2e-2)


@pytest.mark.places("aicore", "aicpu")
def test_long_sums_stay_accurate():
    def f(x, small):
        return x.sum(), x.mean(), x.view(-1, 2).sum(0), x.cumsum(0)[-1], small.sum()

    # Plain running totals drift in float32 and stop growing in float16.
    x, small = torch.full((1 << 22,), 0.3), torch.ones(20000, dtype=torch.float16)
    close(build(f)(x, small), f(x, small), rtol=1e-4, atol=0)


@pytest.mark.places("aicore", "aicpu")
def test_ties_pick_the_first_index():
    def f(x):
        return (
            x.argmax(1),
            x.argmin(1),
            x.argmax(0),
            x.argmax(),
            x.max(1).indices,
            x.sort(dim=1, stable=True).indices,
            x.sort(dim=1, stable=True, descending=True).indices,
        )

    x = torch.randint(0, 3, (9, 131)).float()
    x[4] = 1
    exact(build(f)(x), f(x))


def test_empty_tensors_flow_through():
    def f(past, new, w):
        joined = torch.cat([past.exp(), new])
        return joined @ w, past @ w, past.t() @ past, past.sum(0), past.prod(0), past.mean(0)

    fast, new, w = build(f), torch.randn(2, 5), torch.randn(5, 3)
    for rows in (0, 3, 0):
        past = torch.randn(rows, 5)
        close(fast(past, new, w), f(past, new, w), note=f"{rows} rows")


def test_one_dynamic_graph_serves_many_lengths():
    def f(x):
        n = x.shape[0]
        future = torch.full((n, n), -1e4).triu(1)
        return (x @ x.t() + future).softmax(-1) @ x / n

    fast, first = build(f, dynamic=True), torch.randn(5, 8)
    close(fast(first), f(first))
    with torch.compiler.set_stance("fail_on_recompile"):
        for n in (2, 3, 7, 9, 16, 17, 31, 64, 65, 130, 6, 5):
            x = torch.randn(n, 8)
            close(fast(x), f(x), note=f"length {n}")


def test_ceil_mode_pooling_edges():
    def f(x):
        return (
            F.max_pool2d(x, 2, ceil_mode=True),
            # No window may start inside the trailing padding.
            F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
            # The overhang does not count towards the divisor.
            F.avg_pool2d(x, 3, 2, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        )

    x = -1 - torch.rand(2, 3, 7, 10)  # all negative, so zero padding would win a max
    close(build(f)(x), f(x))


def test_transposed_convolution_with_dilation_and_groups():
    def f(x, w, bias):
        return (
            F.conv_transpose2d(x, w, dilation=(3, 2)),
            F.conv_transpose2d(
                x,
                w,
                bias,
                stride=(2, 3),
                padding=(1, 0),
                output_padding=(1, 2),
                groups=2,
                dilation=(2, 1),
            ),
            F.conv_transpose2d(x[1], w, stride=2, dilation=2),
        )

    args = torch.randn(2, 4, 5, 6), torch.randn(4, 3, 2, 3), torch.randn(6)
    close(build(f)(*args), f(*args))


@pytest.mark.places("aicpu")
def test_random_values_are_fresh_and_follow_the_seed():
    def f(x):
        return torch.rand_like(x), torch.rand_like(x), F.dropout(x, 0.25, training=True)

    fast, x = build(f), torch.ones(20000)
    fast(x)
    torch.manual_seed(5)
    first, second = fast(x), fast(x)
    torch.manual_seed(5)
    exact(fast(x), first, note="same seed")
    assert not torch.equal(first[0], first[1]), "two draws were merged"
    for a, b, eager in zip(first, second, f(x), strict=True):
        assert not torch.equal(a, b), "two calls drew the same values"
        # The stream may differ from eager; the distribution may not.
        close((a.mean(), a.std()), (eager.mean(), eager.std()), rtol=0, atol=0.03)


def test_backward_twice_through_a_retained_graph():
    model = nn.Sequential(nn.Linear(5, 12), nn.LayerNorm(12), nn.GELU(), nn.Linear(12, 3))
    params, x = list(model.parameters()), torch.randn(7, 5)

    def gradients(run):
        y = run(x)
        kept = torch.autograd.grad(y.square().mean(), params, retain_graph=True)
        return y, kept, torch.autograd.grad(y.sin().sum(), params)

    close(gradients(build(model)), gradients(model))


@torch.no_grad()
def test_state_buffer_is_updated_and_can_be_replaced():
    class History(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(4, 6))
            self.register_buffer("steps", torch.zeros(1, dtype=torch.long))

        def forward(self, x):
            self.rows.index_copy_(0, self.steps % 4, x)
            self.steps.add_(1)
            return self.rows.sum(0) / self.steps

    model, reference = History(), History()
    fast = build(model)
    for step in range(9):
        if step == 5:
            model.rows, reference.rows = torch.ones(4, 6), torch.ones(4, 6)
        x = torch.randn(1, 6)
        close(fast(x), reference(x), note=f"step {step}")
        exact(model.state_dict(), reference.state_dict(), note=f"step {step}")


def test_threads_share_one_compiled_function():
    def f(x, w):
        hidden = (x @ w).tanh()
        return (hidden @ w.t()).softmax(-1) + hidden.mean(1, keepdim=True)

    # No fullgraph here: it can raise spuriously when calls overlap.
    fast, w = torch.compile(f, backend="npu"), torch.randn(96, 96) / 10
    inputs = [torch.randn(64, 96) for _ in range(4)]
    wanted = [f(x, w) for x in inputs]
    fast(inputs[0], w)

    def work(rank):
        for got in [fast(inputs[rank], w) for _ in range(60)]:
            close(got, wanted[rank], note=f"thread {rank}")

    run_threads(work, 4)


@pytest.mark.places("aicore", "cpu")
def test_fallback_between_fusable_operations():
    @torch.library.custom_op("stress_open::rotate", mutates_args=())
    def rotate(x: torch.Tensor) -> torch.Tensor:
        return x.roll(1, -1)

    rotate.register_fake(lambda x: torch.empty_like(x))

    def f(x, w):
        # Each branch needs the other's fallback result, so neither fits in one kernel.
        shared = x.sin()
        left, right = shared @ w, shared * 2
        left2, right2 = left + rotate(right), right * rotate(left)
        return rotate(left2 - right2) + shared, left

    args = torch.randn(5, 8), torch.randn(8, 8)
    close(build(f)(*args), f(*args))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_can_call_and_exit():
    def f(x):
        return (x.cos() * x).sum(1)

    fast, x = build(f), torch.randn(512, 512)
    fast(x)
    other = torch.randn(512, 512)
    want = f(other)

    def child_main():
        torch.set_num_threads(1)  # as a DataLoader worker does
        close(fast(other), want, atol=1e-3)

    child = multiprocessing.get_context("fork").Process(target=child_main)
    child.start()
    child.join(60)
    hung = child.is_alive()
    if hung:
        child.kill()
        child.join()
    assert not hung, "the child never exited"
    assert child.exitcode == 0
    close(fast(other), want, atol=1e-3, note="parent after the fork")


@pytest.mark.places()
def test_processes_fill_one_cold_cache_together(tmp_path):
    source = """
        import pathlib, sys, time, torch
        import torch_npu_backend as npu

        def f(x, w):
            return (x @ w).relu().log1p().sum(1)

        rank, count = map(int, sys.argv[1:])
        torch.manual_seed(rank)
        x, w = torch.randn(9, 14), torch.randn(14, 6)
        fast = torch.compile(f, backend="npu", fullgraph=True)

        # Wait for the others so that the compilations overlap.
        here, deadline = pathlib.Path(__file__).parent, time.time() + 90
        (here / f"ready{rank}").touch()
        while len(list(here.glob("ready*"))) < count and time.time() < deadline:
            time.sleep(0.002)
        torch.testing.assert_close(fast(x, w), f(x, w), rtol=1e-4, atol=1e-5)
        assert npu.report().ops == {"aicore": 4, "aicpu": 0, "custom": 0, "cpu": 0}
    """
    run_together(source, tmp_path / "cache", 3)


def test_embedding_rejects_ids_outside_the_table():
    def f(ids, table):
        return F.embedding(ids, table).tanh() + 1

    fast, table, good = build(f), torch.randn(10, 4), torch.tensor([9, 0, 3])
    close(fast(good, table), f(good, table))
    for wrong in (10, -1, 2**32 + 1):
        ids = torch.tensor([1, wrong, 2])
        with pytest.raises(IndexError):
            f(ids, table)
        with pytest.raises((IndexError, RuntimeError), match=r"(?i)index|range|bound"):
            fast(ids, table)
        close(fast(good, table), f(good, table), note="call after an error")
