"""The task code's use of ACL: what it copies, what it does when a call fails, what it leaves."""

import gc
import re
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F

import torch_npu_backend as npu
from ascend_double import toolkit
from ascend_support import launched, on_ascend
from support import placed
from torch_npu_backend._devices.ascend import build
from torch_npu_backend._devices.ascend import cann as discovery
from torch_npu_backend._devices.ascend.finish import NATIVE


def branches(x, weight):
    """Two streams' worth of library ops, with kernels, scalars and arrays among their arguments."""
    left, right = F.conv2d(x, weight), F.conv2d(x * 2, weight)
    return left.expm1() + right


def operands():
    return torch.randn(1, 8, 24, 24), torch.randn(8, 8, 3, 3) / 9


@pytest.fixture
def quick_collections():
    """Programs are unloaded when Python collects them, which need not look at older objects."""
    gc.collect()
    gc.freeze()


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2048, 128), requires_grad=False)

    def forward(self, tokens):
        return F.linear(F.embedding(tokens, self.table), self.table)

    def step(self, tokens):
        return self(tokens)


def test_a_package_the_cache_and_the_card_each_hold_a_weight_once(cann, tmp_path):
    model, tokens, path = Tied(), torch.tensor([7, 2000, 3]), tmp_path / "model.npu"
    options = {"device": "ascend", "cache_dir": tmp_path / "cache"}
    npu.export(model, (tokens,), path, methods={"step": {"args": (tokens[:1],)}}, options=options)
    weights = model.table.nbytes
    assert weights < path.stat().st_size < 1.3 * weights
    assert weights < sum(file.stat().st_size for file in tmp_path.rglob("*.pack")) < 1.1 * weights

    gc.collect()
    before, loaded = cann.uploaded, npu.load(path, options={"cache_dir": tmp_path / "cache"})
    torch.testing.assert_close(loaded(tokens), model(tokens), rtol=1e-4, atol=1e-4)
    assert weights < cann.uploaded - before < 1.01 * weights and set(placed()) == {"aicore"}
    step = npu.load(path, options={"cache_dir": tmp_path / "cache"}).step
    del loaded
    gc.collect()
    torch.testing.assert_close(step(tokens[:1]), model(tokens[:1]), rtol=1e-4, atol=1e-4)
    assert cann.uploaded - before < 1.01 * weights
    del step
    assert not toolkit.leaks(cann)


def test_weights_are_uploaded_once_for_all_calls_and_sizes(cann):
    model = torch.nn.Linear(64, 256, bias=False)
    fast, inputs = on_ascend(model, dynamic=True), [torch.randn(n, 64) for n in (3, 3, 40, 3)]
    for x in inputs:
        torch.testing.assert_close(fast(x), model(x))
    assert npu.report().builds == 2 and set(placed()) == {"aicore"}
    # 40 rows are padded to 64, and that bucket is tried twice: at 40 and when it is full.
    rows_in_calls, rows_in_trials = 3 + 3 + 64 + 3, 3 + 64 + 64
    sent_rows = (rows_in_calls + rows_in_trials) * inputs[0][0].nbytes
    assert cann.uploaded == model.weight.nbytes + sent_rows

    with torch.no_grad():
        model.weight.mul_(2)
    torch.testing.assert_close(fast(inputs[0]), model(inputs[0]))


def test_threads_take_turns(cann):
    fast, results = on_ascend(lambda x: x @ x), {}
    inputs = [torch.randn(9, 9) for _ in range(4)]
    fast(inputs[0])
    threads = [
        threading.Thread(target=lambda x=x: results.update({x: [fast(x) for _ in range(5)]}))
        for x in inputs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x in inputs:
        torch.testing.assert_close(results[x], [x @ x] * 5)
    assert cann.calls["aclnnMatmul"] == 22  # one is the trial


def test_a_thread_on_another_card_stays_there(cann):
    cann.devices = 2
    cann.aclrtSetDevice(1)  # as torch_npu does
    discovery._start.cache_clear()
    fast, x = on_ascend(lambda x: x @ x), torch.randn(9, 9)
    torch.testing.assert_close(fast(x), x @ x)
    assert cann.card() == 1 and launched() == {"aclnnMatmul"}

    cann.failing = "aclrtMemcpy", 1
    with pytest.raises(npu.DeviceError):
        fast(x)
    assert cann.card() == 1

    torch.compiler.reset()
    assert not toolkit.leaks(cann) and cann.card() == 1


@pytest.mark.parametrize("watched", [False, True], ids=["two streams", "check_overflow"])
def test_any_call_that_fails_is_a_device_error_and_leaks_nothing(cann, quick_collections, watched):
    options = {"check_overflow": True} if watched else {"streams": 2}
    x, weight = operands()
    want = branches(x, weight)
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(weight)
    module.forward = lambda x: branches(x, module.weight)
    fast = on_ascend(module, **options)

    def load_run_and_unload():
        try:
            torch.testing.assert_close(fast(x), want)
        finally:
            npu.refresh_weights()
            gc.collect()

    load_run_and_unload()  # with the trial, whose verdict is then cached
    cann.calls.clear()
    load_run_and_unload()
    calls = cann.calls.copy()
    declared = set(re.findall(r"X\((acl\w+)", (NATIVE / "cann.h").read_text()))
    declared -= {"aclGetRecentErrMsg", "aclDestroyAclOpExecutor"}
    unused = "List|Event|Scalar" if watched else "List|Overflow|SetDeviceSatMode"
    assert {name for name in declared if not re.search(unused, name)} <= set(calls)

    for name, count in calls.items():
        # Each allocation and copy has a part of its own to undo.
        for which in range(1, count + 1) if name in ("aclrtMalloc", "aclrtMemcpy") else {1, count}:
            cann.failing = name, which
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                npu.backend.reset()
                try:
                    load_run_and_unload()
                    (message,) = (str(warning.message) for warning in caught)
                    assert "can't unload" in message  # where there is no caller to raise to
                except npu.DeviceError as error:
                    message = str(error)
            assert name in message and cann.failing is None
            if re.match("aclnn|aclCreate|aclrtLaunch", name):
                assert re.search(r"task \d+ \(\w+, for aten\..* at test_runtime.py:\d+\)", message)
            assert not toolkit.leaks(cann), f"after call {which} of {name}"
    load_run_and_unload()


def test_a_task_that_fails_on_the_device(cann, monkeypatch):
    fast, inputs = on_ascend(branches, streams=2), operands()
    cann.failing_work = True
    with pytest.raises(npu.DeviceError, match=r"aclrtSynchronizeStream.*ASCEND_LAUNCH_BLOCKING=1"):
        fast(*inputs)
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    cann.failing_work = True
    with pytest.raises(npu.DeviceError, match=r"task 0 \(aclnnConvolution, for aten.convolution"):
        fast(*inputs)
    torch.testing.assert_close(fast(*inputs), branches(*inputs))


@pytest.mark.parametrize(
    "name", ["aclInit", "aclrtGetDeviceCount", "aclrtSetDevice", "aclrtGetCurrentContext"]
)
def test_a_failure_to_start(cann, name):
    discovery._start.cache_clear()
    cann.failing = name, 1
    with pytest.raises(npu.DeviceError, match=f"{name} returned 507899: an injected failure"):
        on_ascend(torch.neg)(torch.ones(3))


def test_float_status_names_the_first_op_to_overflow(cann):
    def chain(x):
        return ((x + 1).exp() * 2).sum()

    fast = on_ascend(chain, check_overflow=True)
    npu.clear_float_status()
    assert fast(torch.zeros(8)).item() == pytest.approx(16 * torch.e)
    assert not npu.float_status().overflow
    fast(torch.full((8,), 100.0))
    assert (npu.float_status().overflow, npu.float_status().op) == (True, "aten.exp.default")
    npu.clear_float_status()
    fast(torch.zeros(8))
    assert not npu.float_status().overflow and set(placed()) == {"aicore"}
    assert cann.calls["aclrtGetOverflowStatus"] and cann.mode == 1  # it was put back


@pytest.mark.parametrize(
    ("pattern", "damage", "complaint"),
    [
        (r"Task::kWait", "Task::kRecord", "a missing event"),
        (r"(npu_program\{.*, )\d+\}", r"\g<1>1024}", "out of range"),
        (
            r"(kTemporaries = \{\n)(    \d+,\n){2}",
            r"\1 0, 0,",
            "over its own operand|missing event",
        ),
    ],
)
def test_the_double_catches_wrong_task_code(cann, monkeypatch, pattern, damage, complaint):
    render = build.render_task_code
    monkeypatch.setattr(build, "render_task_code", lambda *a: re.sub(pattern, damage, render(*a)))
    with pytest.raises(npu.DeviceError, match=complaint):
        on_ascend(branches, streams=2, cache_version=pattern)(*operands())
    assert cann.violations
    cann.violations.clear()


def test_the_double_sees_what_is_still_allocated(cann):
    fast = on_ascend(branches, streams=2)
    fast(*operands())
    assert set(cann.leaks()) == {"memory", "stream", "event", "binary"}
