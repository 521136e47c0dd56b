import json

import torch
from torch import nn

import torch_npu_backend as npu
from hexagon_support import on_npu
from support import compiled


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 24, bias=False), nn.Linear(24, 8, bias=False)])

    def forward(self, x):
        return self.layers[1](self.layers[0](x).tanh()).cumsum(0)


@torch.no_grad()
def test_tasks_map_back_to_modules_and_lines(tmp_path):
    model, x = Model(), torch.randn(5, 16)
    for _ in ("built", "cached"):
        torch.compiler.reset()
        fast = compiled(model, cpu_ops=["aten.tanh"])
        fast(x)
        with npu.profile() as profile:
            torch.testing.assert_close(fast(x), model(x))
        fast(x)  # after the block
        data = profile.to_dict()
        assert [(t["kind"], t["module"], t["flops"]) for t in data["tasks"]] == [
            ("aicore", "layers.0", 2 * 5 * 16 * 24),
            ("cpu", "", 0),
            ("aicore", "layers.1", 2 * 5 * 24 * 8),
            ("aicpu", "", 0),
        ]
    line = Model.forward.__code__.co_firstlineno + 1
    assert {task["source"] for task in data["tasks"]} == {f"test_profiler.py:{line}"}
    assert data["tasks"][0]["bytes"] == 4 * (5 * 16 + 16 * 24 + 5 * 24)
    assert data["calls"] == 1 and data["fallback_us"] > 0
    assert all(word in profile.table() for word in ("layers.1", "tanh", "GFLOP/s", "limits"))
    profile.export_chrome_trace(tmp_path / "é trace.json")
    events = json.loads((tmp_path / "é trace.json").read_text())["traceEvents"]
    assert [event["ph"] for event in events] == ["M", "X", "X", "X", "X"]


def test_a_cached_program_reports_the_lines_of_the_graph_that_uses_it():
    def first(x):
        return x.sin().sum(0)

    def second(y):
        return y.sin().sum(0)

    for function in (first, second):
        with npu.profile() as profile:
            compiled(function)(torch.randn(3, 9))
        (task,) = profile.to_dict()["tasks"]
        assert task["source"] == f"test_profiler.py:{function.__code__.co_firstlineno + 1}"
    assert npu.report().cache_hits


@torch.no_grad()
def test_tasks_appear_in_torch_profiler():
    fast, x = compiled(Model()), torch.randn(5, 16)
    fast(x)
    with torch.profiler.profile() as profile:
        fast(x)
    names = [event.name for event in profile.events() if event.name.startswith("npu::")]
    assert sorted(names) == sorted(f"npu::{kernel['name']}" for kernel in npu.report().kernels)


def test_emulator_times_are_labelled():
    with npu.profile() as profile:
        on_npu(lambda x, w: (x @ w).relu())(torch.randn(4, 8), torch.randn(8, 8))
    spans = [(task["kind"], task["mode"]) for task in profile.to_dict()["tasks"]]
    assert spans == [("copy", "cpu"), ("aicore", npu.report().mode), ("copy", "cpu")]
    assert ("say nothing of an NPU" in profile.table()) == (npu.report().mode == "emulator")


def test_an_empty_profile():
    with npu.profile() as profile:
        torch.ones(2).sum()
    assert (profile.to_dict()["tasks"], profile.table()) == ([], "No compiled code ran.")
