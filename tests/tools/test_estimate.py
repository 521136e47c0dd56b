"""`npu.estimate`, with Qualcomm's real compiler."""

import json
import types

import numpy as np
import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from torch_npu_backend._devices.hexagon import child
from torch_npu_backend._devices.hexagon.estimate import estimate_model
from torch_npu_backend._devices.hexagon.provider import Provider

pytest.importorskip("onnxruntime_qnn")
HEXAGON = {"device": "hexagon"}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(64, 256), nn.Linear(256, 2048)

    def forward(self, x, *, scale=1.0):
        return self.large(self.small(x).tanh()) * scale


def test_it_gives_the_cost_by_module_and_runs_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(child, "run_once", None)
    model, x = Pair(), torch.randn(32, 64)
    cost = npu.estimate(model, x, options=HEXAGON, kwargs={"scale": 2.0})
    data = json.loads(json.dumps(cost.to_dict()))
    rows = {(row["module"], row["op"]): row for row in data["rows"]}
    small, large = rows["small", "aten.addmm.default"], rows["large", "aten.addmm.default"]
    assert 0 < small["microseconds"] < large["microseconds"]
    assert large["ddr_bytes"] == pytest.approx(2 * 256 * 2048, rel=0.1)  # its float16 weight
    for key in ("microseconds", "ddr_bytes"):
        assert sum(row[key] for row in data["rows"]) == pytest.approx(data[key])
    (program,) = data["programs"]
    assert program["bytes"] > 2 * 256 * 2048
    assert (data["chip"], data["fallbacks"]) == ("SA8255", [])
    assert all(word in str(cost) for word in ("estimate", "SA8255", "large", "addmm", "uncosted"))
    assert not list(tmp_path.iterdir())
    assert npu.report().graphs == 0

    monkeypatch.setattr(child, "estimate_model", None)
    compiled = torch.compile(model, backend="npu")
    assert npu.estimate(compiled, x, options=HEXAGON, kwargs={"scale": 2.0}) == cost  # cached


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = nn.Linear(32, 32), 0
        self.register_buffer("total", torch.zeros(8, 32))

    def forward(self, x, cache):
        self.steps += 1
        self.total += x
        self.layer.bias.mul_(2)
        cache.keys.append(x.mul_(2))
        if x.abs().sum() > 0:
            x = self.layer(x).softmax(-1)
        return x + torch.rand(32)


def test_it_follows_graph_breaks_and_leaves_all_state_as_it_was():
    model, x, cache = Stateful(), torch.randn(8, 32), types.SimpleNamespace(keys=[])
    before = [t.clone() for t in (x, model.layer.bias, torch.get_rng_state())]
    cost = npu.estimate(model, x, cache, options=HEXAGON)
    assert {"aten.addmm.default", "aten.sum.default"} <= {row.op for row in cost.rows}, str(cost)
    assert "aten.rand.default" in [fallback.op for fallback in cost.fallbacks]
    assert "aten.rand.default" in str(cost)
    assert (model.steps, cache.keys, model.total.any()) == (0, [], False)
    assert all(map(torch.equal, before, (x, model.layer.bias, torch.get_rng_state())))


def test_a_device_without_a_cost_model_says_so():
    with pytest.raises(npu.UnsupportedError, match="the host device has no cost model"):
        npu.estimate(torch.tanh, torch.ones(2), options={"device": "host"})


def test_each_partition_of_another_tools_model_counts_once(tmp_path):
    from onnx import TensorProto, helper, numpy_helper

    def cost_of(*ops):
        nodes = [
            helper.make_node(op, [f"v{n}", *["w"] * (op == "MatMul")], [f"v{n + 1}"], op)
            for n, op in enumerate(ops)
        ]
        x, y = (
            [helper.make_tensor_value_info(f"v{n}", TensorProto.FLOAT, [256, 256])]
            for n in (0, len(ops))
        )
        weight = numpy_helper.from_array(np.ones((256, 256), np.float32), "w")
        graph = helper.make_graph(nodes, "g", x, y, [weight])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
        (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return estimate_model(path, Provider("CPU", {}), whole=False)

    split = cost_of("MatMul", "Trilu", "Softmax")  # the NPU has no Trilu
    first, second = cost_of("MatMul"), cost_of("Softmax")
    assert split.microseconds == first.microseconds + second.microseconds
    (matmul,), (alone,) = ([n for n in c.nodes if n.name == "MatMul"] for c in (split, first))
    assert matmul.kernels == pytest.approx(alone.kernels, rel=0.05)
