"""The trial, with right lowerings made wrong on purpose."""

import json
import zipfile

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from hexagon_support import assert_near, fallen, on_npu, reasons
from npu_codegen.targets.hexagon import operators
from support import placed
from torch_npu_backend._compile.reference import Reference
from torch_npu_backend._devices.contract import Rejected
from torch_npu_backend._devices.hexagon import child, provider

X = torch.linspace(-2, 2, 64).view(4, 16).sin()


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_NPU_BACKEND_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def model():
    layers = [nn.Linear(16, 16, bias=False), nn.Tanh(), nn.Linear(16, 16, bias=False), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(16, 4, bias=False)).eval()


def spoil_tanh(monkeypatch, guarded_too=True):
    def tanh(onnx, node, x):
        right = operators.pointwise(onnx, node, x)
        return onnx.add("Abs", [right], right.shape) if guarded_too or not onnx.guarded else right

    monkeypatch.setitem(operators.BROADCASTING, "tanh", tanh)


def forbid_the_child(monkeypatch):
    for name in ("compile_model", "run_once"):
        monkeypatch.setattr(child, name, lambda *_: pytest.fail("a warm start used the child"))


def assert_tanh_left(because):
    assert fallen() == ["aten.tanh.default"] * 2
    assert all(because in reason for reason in reasons())
    assert placed() == {"aicore": 3, "cpu": 2}


@pytest.mark.parametrize("first", [X, X * 0, X * 1e6], ids=["ordinary", "zeros", "out_of_range"])
@pytest.mark.filterwarnings("ignore:.*PyTorch runs a region")
def test_a_wrong_op_is_found_whatever_the_first_call_holds(monkeypatch, model, first):
    spoil_tanh(monkeypatch)
    fast = on_npu(model)
    assert_near(fast(first), model(first))
    assert_near(fast(X), model(X))
    assert [f.op for f in npu.report().fallbacks if "wrong answer" in f.reason] == [
        "aten.tanh.default"
    ] * 2
    assert placed() == {"aicore": 3, "cpu": 2}


def test_a_warm_start_repeats_no_trial_and_no_search(monkeypatch, model):
    spoil_tanh(monkeypatch)
    on_npu(model)(X)
    assert npu.report().builds == 3  # the probes of the search don't count
    torch.compiler.reset()
    forbid_the_child(monkeypatch)
    assert_near(on_npu(model)(X), model(X))
    assert_tanh_left("wrong answer")


def test_the_guarded_lowering_keeps_the_region_on_the_npu(monkeypatch, model):
    spoil_tanh(monkeypatch, guarded_too=False)
    for _ in range(2):
        torch.compiler.reset()
        assert_near(on_npu(model, fallback=False)(X), model(X))
        assert placed() == {"aicore": 5}
        assert "guarded lowering, since in its trial" in str(npu.report())
        forbid_the_child(monkeypatch)


def test_garbage_that_looks_like_an_overflow_gets_the_guarded_lowering(monkeypatch, model):
    def tanh(onnx, node, x):
        right = operators.pointwise(onnx, node, x)
        return right if onnx.guarded else onnx.add("Div", [right, zeros(onnx, x)], right.shape)

    def zeros(onnx, x):
        return onnx.add("Floor", [onnx.add("Sigmoid", [x], x.shape)], x.shape)

    monkeypatch.setitem(operators.BROADCASTING, "tanh", tanh)
    layers = nn.Sequential(model[1], nn.Linear(16, 4))
    layers[1].weight.data.fill_(1e3)
    assert_near(on_npu(layers, fallback=False)(X.abs()), layers(X.abs()))
    assert placed() == {"aicore": 2} and npu.report().guarded


def test_ops_that_fail_only_together_lose_their_lightest(monkeypatch, model):
    def matmul(onnx, node, *operands):
        right = plain(onnx, node, *operands)
        return onnx.add("Neg", [right], right.shape) if node.inputs[0].op == "tanh" else right

    plain = operators.DENSE["matmul"]
    monkeypatch.setitem(operators.DENSE, "matmul", matmul)
    assert_near(on_npu(model[:3])(X), model[:3](X))
    assert (fallen(), placed()) == (["aten.tanh.default"], {"aicore": 2, "cpu": 1})


def test_a_crash_in_a_run_is_the_childs(monkeypatch):
    def run_once(*_):
        raise Rejected("Qualcomm's runtime crashed (SIGSEGV)")

    monkeypatch.setattr(child, "run_once", run_once)
    assert_near(on_npu(torch.tanh)(X), X.tanh())
    assert reasons() == ["in its trial Qualcomm's runtime crashed (SIGSEGV)"]


def test_a_passing_fault_in_a_trial_is_neither_cached_nor_exported(monkeypatch, model, tmp_path):
    def run_once(*_):
        raise Rejected("Qualcomm's runtime was killed", lasting=False)

    with monkeypatch.context() as patch:
        patch.setattr(child, "run_once", run_once)
        assert_near(on_npu(model)(X), model(X))
        assert placed() == {"cpu": 5}
        with pytest.raises(npu.DeviceError, match="can't be built now"):
            npu.export(model, (X,), tmp_path / "m.npu", options={"device": "hexagon"})
    torch.compiler.reset()
    assert_near(on_npu(model)(X), model(X))
    assert placed() == {"aicore": 5}


def test_a_trial_leaves_state_and_the_generator_alone():
    def step(x, total):
        total += x.half()
        return (x + torch.rand_like(x)) @ X.T

    results = []
    for function in (on_npu(step), step):
        torch.manual_seed(0)
        total = torch.zeros(4, 16).half()
        results.append((function(X, total), total, torch.rand(1)))
    assert_near(*results)
    assert placed()["aicore"]


def test_compare_shows_the_fault_that_a_trial_would_mend(monkeypatch, model):
    spoil_tanh(monkeypatch)
    comparison = npu.compare(model, X, options={"device": "hexagon"})
    assert comparison.first_mismatch.op == "aten.tanh.default"


def test_export_finds_a_wrong_op_too(monkeypatch, model, tmp_path):
    spoil_tanh(monkeypatch)
    path = npu.export(model, (X,), tmp_path / "m.npu", options={"device": "hexagon"})
    assert_tanh_left("wrong answer")
    forbid_the_child(monkeypatch)
    assert_near(npu.load(path)(X), model(X))


def test_a_package_is_tried_again_on_another_machine(monkeypatch, model, tmp_path):
    path = npu.export(model, (X,), tmp_path / "m.npu", options={"device": "hexagon"})
    (program,) = json.loads(zipfile.ZipFile(path).read("manifest.json"))["manifest"]["programs"]
    (recipe,) = program["manifest"]["replay"]["inputs"]
    assert recipe.keys() == {"low", "high", "whole", "masked", "pattern"} and not recipe["pattern"]
    monkeypatch.setattr(provider, "vendor_versions", lambda: "another machine's")

    with monkeypatch.context() as patch:
        right = child.run_once
        patch.setattr(child, "run_once", lambda *given: [-array for array in right(*given)])
        with pytest.raises(npu.DeviceError, match=r"fails its trial.*wrong answer"):
            npu.load(path)(X)
    assert_near(npu.load(path)(X), model(X))
    forbid_the_child(monkeypatch)
    assert_near(npu.load(path)(X), model(X))


@pytest.mark.parametrize("counts", [True, False])
def test_a_package_keeps_a_table_of_positions_but_none_of_the_examples_data(
    monkeypatch, model, tmp_path, counts
):
    """With noise for its rotary sines, rounding alone moves a real language model by half."""

    def rotated(x, positions):
        return model(x * (positions[:, None] * torch.linspace(0.1, 1, 16)).cos())

    example = X, torch.tensor([2, 3, 4, 5] if counts else [2, 9, 4, 5])
    path = npu.export(rotated, example, tmp_path / "m.npu", options={"device": "hexagon"})
    programs = json.loads(zipfile.ZipFile(path).read("manifest.json"))["manifest"]["programs"]
    (replay,) = (p["manifest"]["replay"] for p in programs if p["device"] == "hexagon")
    kept = [value for recipe in replay["inputs"] for value in recipe["pattern"]]
    table = (example[1][:, None] * torch.linspace(0.1, 1, 16)).cos().flatten().tolist()
    assert kept == pytest.approx(table if counts else [], abs=1e-4)
    monkeypatch.setattr(provider, "vendor_versions", lambda: "another machine's")
    assert_near(npu.load(path)(*example), rotated(*example))
    assert placed()["aicore"] >= 5


def test_noise_on_which_rounding_alone_spoils_the_answer_is_passed_over(model, tmp_path):
    def steep_unless_in_order(x, positions):
        disorder = (positions - torch.arange(4)).abs().sum().float()
        pairs = torch.cat([model[0](x), model[0](x + 1e-3)], -1)
        steps = torch.eye(pairs.shape[-1] // 2) * 300  # the watch doesn't see inside a product
        steep = pairs @ torch.cat([steps, -steps])
        return model[2]((model[0](x) * 4).tanh() * 2) + disorder * steep

    example = X, torch.arange(4)
    options = {"device": "hexagon"}
    path = npu.export(steep_unless_in_order, example, tmp_path / "m.npu", options=options)
    assert (npu.report().guarded, fallen()) == ([], [])
    (program,) = json.loads(zipfile.ZipFile(path).read("manifest.json"))["manifest"]["programs"]
    assert [0, 1, 2, 3] in [x["pattern"] for x in program["manifest"]["replay"]["inputs"]]
    assert_near(npu.load(path)(*example), steep_unless_in_order(*example))


@pytest.mark.parametrize("sway", [0.02, 0.15])
def test_an_error_that_rounding_explains_is_left_to_other_inputs(monkeypatch, model, sway):
    """The first answer is made 10% off, and the later ones are right."""
    right, factors = child.run_once, iter([1.1])
    with monkeypatch.context() as patch:
        patch.setattr(Reference, "sway", lambda *_: sway)
        patch.setattr(child, "run_once", lambda *given: spoiled(right(*given), next(factors, 1)))
        assert_near(on_npu(model)(X), model(X))
    assert fallen() == [] and len(npu.report().guarded) == (sway < 0.1)
    assert ("10% off on the inputs" in "".join(npu.report().sensitive)) == (sway > 0.1)


def spoiled(arrays, factor):
    return [array * factor for array in arrays]
