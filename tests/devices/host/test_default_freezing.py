"""With no option set, weights are packed where that pays and is safe, and else read in place."""

import numpy as np
import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from support import compiled
from torch_npu_backend._base import free_memory
from torch_npu_backend._base.watcher import exposed
from torch_npu_backend._devices.host import choosing

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def inference():
    with torch.no_grad():
        yield


def layers():
    return nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 64, bias=False))


def packed_layers(fast, model):
    """How many of them read a packed copy in one more call, whose result is checked."""
    x = torch.randn(3, 512)
    fast(x)
    with npu.profile() as profile:
        torch.testing.assert_close(fast(x), model(x))
    names = [task["name"] for task in profile.to_dict()["tasks"]]
    assert len(names) == 2
    return sum(name.startswith("packed") for name in names)


def test_weights_are_packed():
    model = layers()
    assert packed_layers(compiled(model), model) == 2
    assert npu.report().in_place == []


@pytest.mark.parametrize(
    "change",
    [lambda w: w.data.mul_(0.9), lambda w: setattr(w, "data", w * 0.9)],
    ids=["written", "replaced"],
)
def test_only_the_weight_that_keeps_changing_is_read_in_place(change):
    model = layers()
    fast, counts = compiled(model), []
    for _ in range(5):
        counts.append(packed_layers(fast, model))
        change(model[1].weight)
    assert counts == [2, 2, 2, 1, 1]
    assert "keep changing" in str(npu.report())


def test_weights_that_change_between_long_runs_stay_packed():
    model, x = layers(), torch.randn(3, 512)
    fast = compiled(model)
    for _ in range(5):
        for _ in range(choosing.CALLS_THAT_PAY + 1):
            fast(x)
        model[0].weight.mul_(0.9)
    assert packed_layers(fast, model) == 2


def test_many_instances_are_no_change():
    run, models = compiled(lambda model, x: model(x)), [layers() for _ in range(5)]
    for model in models:
        assert packed_layers(lambda x, model=model: run(model, x), model) == 2


@pytest.mark.parametrize("view", [np.from_dlpack, torch.Tensor.numpy], ids=["dlpack", "numpy"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_weight_that_another_library_holds_is_read_in_place(view, when):
    model = layers().requires_grad_(False)
    fast = compiled(model)
    if when == "after":
        assert packed_layers(fast, model) == 2
    array = view(model[1].weight)
    for _ in range(2):
        assert packed_layers(fast, model) == 1
        array[-1] += 1


def test_weights_are_read_in_place_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(choosing, "free_bytes", lambda: 4_000_000)
    model = layers()
    assert packed_layers(compiled(model), model) == 0
    assert "4 MB are free" in npu.report().in_place[0]
    assert packed_layers(compiled(model, freeze=True), model) == 2


def test_a_mask_is_computed_in_each_call_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(choosing, "free_bytes", lambda: 1000)
    scale, x = nn.Parameter(torch.randn(512)), torch.randn(512, 512)

    def masked(x):
        return x * scale + torch.ones(512, 512).tril()

    torch.testing.assert_close(compiled(masked)(x), masked(x))
    assert "MB are free" in npu.report().in_place[0]


def test_a_weight_is_exposed_if_another_library_holds_what_it_views():
    flat = torch.randn(8)
    weights = [flat[:4], flat[4:].view(2, 2)]
    assert exposed(weights, [0, 1]) == []
    array = np.from_dlpack(flat)
    assert exposed(weights, [0, 1]) == [0, 1]
    del array
    assert exposed(weights, [0, 1]) == []


def test_a_package_reads_its_weights_in_place(tmp_path):
    model = layers()
    loaded = npu.load(npu.export(model, (torch.randn(3, 512),), tmp_path / "model.npu"))
    assert packed_layers(loaded, model) == 0


@pytest.mark.parametrize(
    ("line", "folder", "limit", "held"),
    [
        ("0::/pod/app", "pod", "memory.max", "anon"),
        ("4:memory:/docker/unseen", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, folder, limit, held):
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    (tmp_path / folder).mkdir()
    (tmp_path / folder / limit).write_text("5000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 900\n{held} 2000\n")
    monkeypatch.setattr(free_memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(free_memory, "GROUPS", tmp_path)
    assert free_memory.free_bytes() == 3000
