"""Times for each op. The emulator stands in for hardware here, to test the path and no figure."""

import dataclasses

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from hexagon_support import assert_near, on_npu
from torch_npu_backend._devices.hexagon import provider, timing

CSV = """Msg Timestamp,Message,Time,Unit of Measurement,Timing Source,Event Level,Event Identifier
0,BACKEND,300,CYCLES,BACKEND,ROOT,Accelerator (execute) time (cycles)
0,NODE,100,CYCLES,BACKEND,SUB-EVENT,Input OpId_2 (cycles)
0,NODE,300,CYCLES,BACKEND,SUB-EVENT,Gemm_0:OpId_35 (cycles)
0,NODE,0,CYCLES,BACKEND,SUB-EVENT,Cast_1:OpId_47 (cycles)
0,BACKEND,80,US,BACKEND,ROOT,Accelerator (execute) time
0,EXECUTE,95,US,BACKEND,ROOT,QNN (execute) time
"""


def test_nodes_share_the_accelerators_time_by_their_cycles():
    assert timing.read_times(CSV) == [("Input", 20), ("Gemm_0", 60)]
    assert timing.read_times("") == []


@pytest.fixture
def as_hardware(monkeypatch):
    info = provider.discover()
    choose = provider.choose_provider
    monkeypatch.setattr(provider, "discover", lambda: dataclasses.replace(info, mode="hardware"))
    monkeypatch.setattr(provider, "choose_provider", lambda options, _: choose(options, info.mode))


@torch.no_grad()
def test_on_hardware_a_profile_has_a_row_for_each_op(as_hardware, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)), torch.randn(8, 32)
    fast = on_npu(model)
    with npu.profile() as profile:
        for _ in range(2):
            assert_near(fast(x), model(x))
    tasks = [task for task in profile.to_dict()["tasks"] if task["kind"] == "aicore"]
    assert {task["ops"][0] for task in tasks if task["module"] == "1"} == {"aten.tanh.default"}
    names = [(task["name"], task["module"]) for task in tasks]
    assert names[: len(names) // 2] * 2 == names  # each call has its own, once
    assert {"0", "2"} < {task["module"] for task in tasks}
    assert "qnn_graph" not in profile.table() and "Tanh" in profile.table()
    assert not list(tmp_path.iterdir())

    monkeypatch.setattr(timing, "read_times", lambda _: [])  # as if the vendor had said nothing
    with npu.profile() as profile:
        fast(x)
    assert "qnn_graph" in profile.table()
