import json

import torch

import torch_npu_backend as npu
from support import compiled


def model(x):
    return (x * 2).t().tanh() * 3


def test_before_anything_is_compiled():
    report = npu.report()
    assert str(report) == "Nothing has been compiled."
    assert (report.graphs, report.tasks, report.device) == (0, 0, None)
    assert report.ops == {"aicore": 0, "aicpu": 0, "custom": 0, "cpu": 0}


def test_the_dict_and_the_tables():
    compiled(model, cpu_ops="tanh", cache_dir=None)(torch.randn(2, 3))
    report = json.loads(json.dumps(npu.report().to_dict()))
    source = f"test_report.py:{model.__code__.co_firstlineno + 1}"
    expected = {
        "device": "host",
        "mode": "cpu",
        "graphs": 1,
        "regions": 2,
        "builds": 2,
        "cache_hits": 0,
        "ops": {"aicore": 2, "aicpu": 0, "custom": 0, "cpu": 1},
        "fallbacks": [
            {
                "op": "aten.tanh.default",
                "reason": "it is listed in cpu_ops",
                "source": source,
                "module": "",
            }
        ],
        "tasks": 2,
        "workspace_bytes": 0,
    }
    assert {key: report[key] for key in expected} == expected
    assert [(k["kind"], k["launches"]) for k in report["kernels"]] == [("aicore", 1)] * 2
    text = str(npu.report())
    for part in ("not an NPU", "aten.tanh.default", source, "mul"):
        assert part in text
    assert report["kernels"][0]["name"] not in text


def test_every_reset_clears_a_model_that_was_wrapped_once():
    fast = compiled(lambda x: x * 2)
    for _ in range(3):
        fast(torch.randn(5))
        assert (npu.report().graphs, npu.report().ops["aicore"]) == (1, 1)
        torch.compiler.reset()
        assert npu.report().graphs == 0


def test_it_adds_up_graphs_until_reset_and_is_a_snapshot():
    x = torch.randn(5)
    fast = compiled(lambda x: x * 2)
    fast(x)
    first = npu.report()
    fast(x)
    assert npu.report() == first
    compiled(lambda x: x * 3)(x)
    assert (npu.report().graphs, npu.report().ops["aicore"]) == (2, 2)
    assert (first.graphs, first.ops["aicore"]) == (1, 1)
    torch.compiler.reset()
    assert npu.report().graphs == 0


def test_workspace_holds_the_temporaries():
    compiled(lambda x: x.exp().softmax(-1))(torch.randn(16, 32))
    assert npu.report().workspace_bytes == 16 * 32 * 4
