"""Quantized models on Qualcomm's compiler and emulator."""

import re

import pytest
import torch
from torch import nn
from torchao import quantization as ao

import torch_npu_backend as npu
from hexagon_support import on_npu, reasons
from quantization_support import Residual, error, examples, mlp, with_pt2e
from support import placed


def run_as_integers(model, x, folder, layers):
    """The result, from one region in which each layer reads and writes integers."""
    got = on_npu(model, fallback=False, dump_dir=folder)(x)
    assert (npu.report().regions, set(placed())) == (1, {"aicore"})
    (text,) = (path.read_text() for path in folder.rglob("*model.onnx.txt"))
    found = re.findall(r"(\w+) = (?:Conv|Gemm|MatMul) .*\((.*)\)", text)
    assert len(found) == layers
    for name, operands in found:
        assert all(operand.startswith("DequantizeLinear") for operand in operands.split(", "))
        assert f"= QuantizeLinear ({name}," in text
    return got


def test_a_residual_network_is_one_region_of_integer_layers(tmp_path):
    model = npu.quantize(Residual(), examples(4, 3, 8, 8), scheme="w8a8")
    x = torch.randn(2, 3, 8, 8)
    assert error(run_as_integers(model, x, tmp_path, layers=4), model(x)) < 0.015


def test_layers_that_read_one_another_through_views(tmp_path):
    layers = [
        nn.Conv1d(4, 4, 3, groups=4),
        nn.ReLU(),
        nn.Linear(6, 8),
        nn.Flatten(),
        nn.Linear(32, 5),
    ]
    model = npu.quantize(nn.Sequential(*layers), examples(8, 4, 8), scheme="w8a16")
    x = torch.randn(2, 4, 8)
    assert error(run_as_integers(model, x, tmp_path, layers=3), model(x)) < 0.003


@pytest.mark.parametrize(("scheme", "tolerance"), [("w8a8", 0.005), ("w8a16", 0.001)])
def test_channels_whose_weights_are_all_but_zero(scheme, tolerance, tmp_path):
    model, x = nn.Sequential(nn.Conv2d(16, 32, 1)), torch.randn(1, 16, 4, 4).relu()
    with torch.no_grad():
        model[0].weight.mul_(torch.logspace(0, -10, 32).view(-1, 1, 1, 1))[-2:].zero_()
        model[0].bias[-1] = 0
    model = npu.quantize(model, [(x,)], scheme=scheme)
    assert error(run_as_integers(model, x, tmp_path, layers=1), model(x)) < tolerance


def test_pt2e_layers_need_no_scale_for_their_output(tmp_path):
    x = torch.randn(2, 3, 8, 8)
    model = with_pt2e(Residual(), x)
    assert error(run_as_integers(model, x, tmp_path, layers=4), model(x)) < 0.015


def test_a_scheme_that_it_lacks_is_an_error(tmp_path):
    model, x = mlp(), torch.randn(2, 64)
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    message = "hexagon has no quantization scheme 'dynamic w8a8'.*'w8a8' or 'w8a16'"
    with pytest.raises(npu.UnsupportedError, match=message):
        on_npu(model)(x)
    with pytest.raises(npu.UnsupportedError, match=message):
        npu.export(model, (x,), tmp_path / "model.npu", options={"device": "hexagon"})


def test_weights_that_are_not_frozen_leave_with_a_reason():
    x = torch.randn(4, 64)
    model = npu.quantize(mlp()[:1], [(x,)], scheme="w8a16")
    assert error(on_npu(model, freeze=False)(x), model(x)) < 1e-3
    assert set(placed()) == {"cpu"}
    assert all("need frozen" in reason for reason in reasons())
