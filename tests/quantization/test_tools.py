"""Quantized models in the cache, in packages and in `npu.compare`."""

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from quantization_support import error, examples, mlp
from support import compiled, placed
from torch_npu_backend._api.quantization.losses import layer_losses


@pytest.mark.parametrize("device", ["host", "hexagon"])
def test_other_scales_or_layers_never_get_a_stale_program(device):
    model, x = mlp(), torch.randn(4, 64)
    choices = [([(x,)], ()), ([(x / 4,)], ()), ([(x,)], ["2"]), ([(x,)], ())]
    builds = []
    for calibration, exempt in choices:
        torch.compiler.reset()
        quantized = npu.quantize(model, calibration, scheme="w8a16", exempt=exempt)
        assert error(compiled(quantized, device=device)(x), quantized(x)) < 2e-3
        assert set(placed()) == {"aicore"}
        builds.append(npu.report().builds)
    # `host` reads scales in place on each call, so only the choice of layers needs a program.
    assert builds == [1, device == "hexagon", 1, 0]


@pytest.mark.parametrize(("device", "scheme"), [("host", "w4"), ("hexagon", "w8a8")])
def test_a_package_holds_integers_and_computes_the_same(device, scheme, tmp_path):
    quantized, x = npu.quantize(mlp(), examples(32, 64), scheme=scheme), torch.randn(4, 64)
    options = {"device": device}
    path = npu.export(quantized, (x,), tmp_path / "model.npu", weights="combined", options=options)
    assert set(placed()) == {"aicore"}
    assert torch.equal(npu.load(path)(x), compiled(quantized, **options)(x))
    if device == "host":
        (weights,) = set(tmp_path.iterdir()) - {path}
        assert weights.stat().st_size < 0.25 * sum(p.nbytes for p in mlp().parameters())


def test_compare_names_the_layer_that_loses_the_most():
    # One large channel, which the last layer ignores, leaves few steps for the others.
    model, x = mlp(), torch.randn(8, 64)
    nn.init.constant_(model[0].bias[:1], 30)
    nn.init.zeros_(model[2].weight[:, :1])
    comparison = npu.compare(npu.quantize(model, [(x,)], scheme="w8a8"), x)
    assert [loss.layer for loss in comparison.layers] == ["2", "0"]
    assert comparison.layers[0].activations > 10 * comparison.layers[0].weights
    assert "exempt=['2']" in str(comparison)


@pytest.mark.parametrize("scheme", ["w8", "w4"])
def test_the_loss_from_weights_follows_a_loaded_state(scheme):
    def loss(model):
        return {x.layer: x.weights for x in layer_losses(model, (), {})}["0"]

    other = mlp()
    nn.init.normal_(other[0].weight).data.pow_(3)  # long tails leave few steps for most weights
    model, saved = npu.quantize(mlp(), scheme=scheme), npu.quantize(other, scheme=scheme)
    measured = loss(model)
    model.load_state_dict(model.state_dict())
    assert loss(model) == measured < 0.7 * loss(saved)
    model.load_state_dict(saved.state_dict())
    assert loss(model) == loss(saved)
    first = npu.quantize(mlp(), scheme=scheme)
    model.load_state_dict(dict(first.state_dict()))  # without metadata, it is an estimate
    assert loss(model) == pytest.approx(loss(first), rel=0.25)


@pytest.mark.parametrize("device", ["host", "hexagon"])
def test_compare_follows_a_quantized_model_op_by_op(device):
    x = torch.randn(8, 64)
    quantized = npu.quantize(mlp(), [(x,)], scheme="w8a8")
    comparison = npu.compare(lambda x: quantized(x), x, options={"device": device})
    assert comparison.first_mismatch is None
    assert {"aten.addmm.default", "aten.mm.default"} <= {op.op for op in comparison.ops}
    assert all(op.source.startswith("test_tools.py") for op in comparison.ops)
