"""What a new device gets from the contract and its Target, with no other code of its own."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torch_npu_backend as npu
import toy_device
from support import assert_like_eager, compiled, placed
from torch_npu_backend._api.selftest import CASES, MORE_CASES, check_device
from toy_device import ToyDevice

TOY = {"device": "toy", "cache_dir": None}


@pytest.fixture(autouse=True)
def toy(install):
    install("toy = toy_device:ToyDevice")


@pytest.fixture
def change_target(monkeypatch):
    def change(**fields):
        monkeypatch.setattr(ToyDevice, "target", dataclasses.replace(ToyDevice.target, **fields))

    return change


def test_it_is_short_and_passes_the_selftest():
    assert len(Path(toy_device.__file__).read_text().splitlines()) < 200
    problems = {check.op: check.problem for check in check_device(npu.devices()[-1])}
    assert problems == dict.fromkeys(CASES | MORE_CASES)


def test_the_trial_catches_its_wrong_answers(monkeypatch):
    monkeypatch.setitem(toy_device.FLOATS, "tanh", np.sin)
    x = torch.randn(4, 8)
    assert_like_eager(lambda x: (x @ x.t()).tanh(), x, on=("aicore", "cpu"), options=TOY)
    (fallback,) = npu.report().fallbacks
    assert fallback.op.startswith("aten.tanh") and "wrong answer" in fallback.reason


def test_it_gets_the_formulas_whose_ops_it_has():
    def spelled_out(x, y):
        chosen = torch.where(x >= y, x.bool(), (x > 0) ^ (y > 0))
        return -torch.sigmoid(x), chosen.any(0), chosen.prod(1, dtype=torch.bool), -x.long()

    assert_like_eager(spelled_out, torch.randn(4, 3).round(), torch.randn(4, 3), options=TOY)
    with pytest.raises(npu.UnsupportedError, match="the NPU has no ceil of f32"):  # it has no floor
        compiled(lambda x: x.ceil(), fallback=False, **TOY)(torch.rand(4))


def test_a_limit_of_its_target_is_a_refusal(change_target):
    change_target(max_rank=2)
    with pytest.raises(npu.UnsupportedError, match="no tensors of over 2 axes"):
        compiled(lambda x: x + 1, fallback=False, **TOY)(torch.rand(2, 2, 2))


def test_it_ignores_the_options_that_it_does_not_list(change_target, recwarn):
    change_target(options=frozenset({"power"}))
    assert_like_eager(lambda x: x + 1, torch.rand(3), options=TOY | {"power": "low", "tune": True})
    (warning,) = [str(w.message) for w in recwarn if "ignores" in str(w.message)]
    assert warning.endswith("the toy device ignores the option 'tune'")


def test_its_models_can_be_exported(tmp_path):
    model, ids = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)), torch.tensor([4, 0])
    path = npu.export(model, (ids,), tmp_path / "toy.npu", options=TOY | {"fallback": False})
    loaded = npu.load(path)
    torch.testing.assert_close(loaded(ids), model(ids))
    with pytest.raises(IndexError):
        loaded(ids + 1)


def test_fixed_sizes_need_not_mean_inference_only(change_target):
    change_target(inference_only=False)
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast = compiled(layer, fallback=False, **TOY)
    got, want = (torch.autograd.grad(f(x).tanh().sum(), layer.weight) for f in (fast, layer))
    torch.testing.assert_close(got, want)
    assert set(placed()) == {"aicore"}


@pytest.mark.parametrize("bakes_weights", [True, False])
def test_fixed_sizes_need_not_mean_baked_weights(change_target, monkeypatch, bakes_weights):
    change_target(bakes_weights=bakes_weights)
    inputs, build = [], ToyDevice.build

    def noting(self, graph, dump):
        inputs.append(len(graph.inputs))
        return build(self, graph, dump)

    monkeypatch.setattr(ToyDevice, "build", noting)
    assert_like_eager(nn.Linear(4, 3), torch.randn(2, 4), options=TOY)
    assert inputs == [1 if bakes_weights else 3]


def test_the_report_counts_only_the_programs_of_the_last_division(monkeypatch):
    """The first region is built before the second fails, and is taken again by the next try."""

    def split(x):
        return ((x @ x).cos() @ x).tanh()

    monkeypatch.setitem(toy_device.FLOATS, "tanh", np.sin)
    assert_like_eager(split, torch.randn(4, 4), on=("aicore", "cpu"), options=TOY)
    report = npu.report()
    launches = sum(kernel["launches"] for kernel in report.kernels if kernel["kind"] == "aicore")
    assert (report.regions, report.builds, launches) == (2, 2, 2)


def test_a_package_leaves_to_aten_what_the_cpu_compiles_only_for_fixed_sizes(tmp_path):
    def pooled(x):
        return nn.functional.adaptive_avg_pool2d((x @ torch.eye(4)).double(), 2)

    rows = {"x": {1: torch.export.Dim("rows", min=4, max=16)}}
    path = npu.export(
        pooled, (torch.randn(3, 8, 4),), tmp_path / "m", dynamic_shapes=rows, options=TOY
    )
    x = torch.randn(3, 7, 4)
    torch.testing.assert_close(npu.load(path)(x), pooled(x), rtol=1e-5, atol=1e-5)
    assert set(placed()) == {"aicore", "cpu"}
