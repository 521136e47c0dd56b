"""Loaded programs when the NPU is full or restarts, and in forked workers."""

import gc
import subprocess
import sys
import tempfile
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from hexagon_support import assert_near, on_npu, reasons
from torch_npu_backend._devices.contract import Declined
from torch_npu_backend._devices.hexagon import probe, session, vendor
from torch_npu_backend._devices.hexagon.provider import Provider
from torch_npu_backend._devices.hexagon.session import Session

PROVIDER = Provider("CPU", {"soc_model": "57"})


@pytest.fixture(scope="module")
def doubling():
    return probe._build(PROVIDER)


@pytest.fixture
def context_model(doubling, tmp_path):
    for name, data in doubling.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path / vendor.CONTEXT


class SmallNpu:
    """The emulator, with room for a few sessions, none of which survives a restart."""

    def __init__(self, open_session):
        self.room, self.loads, self.restarts = 2, 0, 0
        self._open_session, self._open = open_session, weakref.WeakSet()

    def open_session(self, *arguments):
        if len(self._open) >= self.room:
            raise RuntimeError("no room in the domain")
        self._open.add(opened := Mortal(self._open_session(*arguments), self))
        self.loads += 1
        return opened


class Mortal:
    def __init__(self, real, owner):
        self.real, self.owner, self.restarts = real, owner, owner.restarts
        self.get_inputs = real.get_inputs

    def run(self, *arguments):
        if self.restarts != self.owner.restarts:
            raise RuntimeError("NPU crashed")
        return self.real.run(*arguments)


@pytest.fixture
def small_npu(monkeypatch):
    small = SmallNpu(vendor.open_session)
    monkeypatch.setattr(vendor, "open_session", small.open_session)
    return small


def assert_doubles(loaded):
    np.testing.assert_array_equal(loaded.run(["y"], {"x": probe.X})[0], 2 * probe.X)


def test_the_least_recently_used_program_makes_room(doubling, small_npu):
    first, second = Session(doubling, PROVIDER), Session(doubling, PROVIDER)
    assert_doubles(first)
    third = Session(doubling, PROVIDER)
    assert_doubles(third)
    assert_doubles(first)
    assert small_npu.loads == 3
    assert_doubles(second)
    assert_doubles(first)
    assert small_npu.loads == 4


def test_a_program_that_never_fits_is_declined_and_tried_again_later(
    doubling, small_npu, monkeypatch
):
    small_npu.room = 0
    patient = Session(doubling, PROVIDER)
    monkeypatch.setattr(session, "RETRY_SECONDS", 0)
    eager = Session(doubling, PROVIDER)
    small_npu.room = 2
    with pytest.raises(Declined, match="no room in the domain"):
        assert_doubles(patient)
    assert_doubles(eager)


def test_the_cpu_takes_a_region_that_does_not_fit(small_npu):
    small_npu.room = 0
    model, x = nn.Linear(4, 4), torch.randn(4, 4)
    with pytest.warns(UserWarning, match="can't load its program"):
        assert_near(on_npu(model)(x), model(x).detach())
    assert any("no room in the domain" in reason for reason in reasons())


@pytest.mark.parametrize("in_memory_up_to", [0, 2**30])
def test_a_program_survives_a_restart_and_leaves_no_file(
    doubling, small_npu, monkeypatch, tmp_path, in_memory_up_to
):
    monkeypatch.setattr(session, "IN_MEMORY_UP_TO_BYTES", in_memory_up_to)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    small_npu.room = 1
    loaded = Session(doubling, PROVIDER)
    for small_npu.restarts in range(3):
        assert_doubles(loaded)
    assert small_npu.loads == 3 and not list(tmp_path.iterdir())
    files = [kept for kept in loaded._files.values() if not isinstance(kept, bytes)]
    assert len(files) == (0 if in_memory_up_to else 2)
    del loaded
    gc.collect()
    assert all(file.closed for file in files)


def test_a_context_model_survives_a_restart_unless_it_was_replaced(context_model, small_npu):
    loaded, x = npu.load(context_model), torch.from_numpy(probe.X)
    small_npu.restarts += 1
    assert torch.equal(loaded(x), 2 * x)
    small_npu.restarts += 1
    next(context_model.parent.glob("*.bin")).write_bytes(b"another model")
    with pytest.raises(npu.DeviceError, match="NPU crashed"):
        loaded(x)


FORKING = """
import gc, os, signal, sys, warnings, torch
import torch_npu_backend as npu

warnings.simplefilter("ignore")
torch.set_num_threads(1)
torch.set_grad_enabled(False)
x, half = torch.randn(4, 4), torch.ones(1, 8).half()

def check(model, fast=None):
    if fast is None:
        fast = torch.compile(model, backend="npu", options={"device": "hexagon"})
    torch.testing.assert_close(fast(x), model(x), atol=0.01, rtol=0)
    return fast

def where(*_):
    return "cpu" if any("forked" in f.reason for f in npu.report().fallbacks) else "npu"

def in_worker(work):
    if (worker := os.fork()) == 0:
        signal.alarm(60)
        try:
            print(work())
        except npu.DeviceError as error:
            print("refused" if "spawn" in str(error) else error)
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]), flush=True)

def forget():
    del globals()["fast"], globals()["foreign"]
    torch.compiler.reset()
    gc.collect()
    return "forgotten"

model = torch.nn.Linear(4, 4)
fast, foreign = check(model), npu.load(sys.argv[1])
in_worker(lambda: where(check(model, fast)))
in_worker(lambda: where(check(torch.nn.Linear(4, 5))))
in_worker(lambda: foreign(half))
in_worker(lambda: npu.load(sys.argv[1]))
in_worker(forget)
check(model, fast), check(torch.nn.Linear(4, 6))
print(where())
"""


def test_forked_workers_answer_or_are_refused_and_end_cleanly(context_model):
    printed = subprocess.check_output([sys.executable, "-c", FORKING, context_model], text=True)
    *workers, parent = printed.split()
    assert workers[::2] == ["cpu", "cpu", "refused", "refused", "forgotten"]
    assert (workers[1::2], parent) == (["7"] * 5, "npu")
