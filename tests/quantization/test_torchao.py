"""Models that users have quantized with torchao."""

import pytest
import torch
from torch import nn
from torchao import quantization as ao

import torch_npu_backend as npu
from quantization_support import Residual, error, layer_forms, mlp, with_pt2e
from support import compiled, placed

I4, I8 = (-8, 7), (-128, 127)
GROUPS, ASYMMETRIC = ao.PerGroup(32), ao.MappingType.ASYMMETRIC
CONFIGS = {
    "int8": (ao.Int8WeightOnlyConfig(set_inductor_config=False), (I8, None)),
    "int4 in groups": (ao.IntxWeightOnlyConfig(torch.int4, GROUPS, ASYMMETRIC), (I4, None)),
    "dynamic int8": (ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False), (I8, I8)),
    "dynamic int4": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS), (I4, I8)),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_quantized_weights_reach_the_same_form(name):
    (config, form), model, x = CONFIGS[name], mlp(), torch.randn(2, 5, 64)
    ao.quantize_(model, config)
    with layer_forms() as forms, torch.no_grad():
        assert error(compiled(model)(x), model(x)) < (1e-3 if form[1] else 1e-5)
    assert (forms, set(placed())) == ([form] * 2, {"aicore"})


@torch.no_grad()
def test_a_checkpoint_loaded_into_quantized_weights_is_noticed():
    model, edited, x = nn.Linear(64, 32), nn.Linear(64, 32), torch.randn(3, 64)
    edited.load_state_dict(model.state_dict())
    edited.weight[-1].neg_()
    for each in (model, edited):
        ao.quantize_(each, CONFIGS["int8"][0])
    fast = compiled(model)
    fast(x)
    model.load_state_dict(edited.state_dict())
    assert error(fast(x), edited(x)) < 1e-5
    model.weight.qdata.data[-1] = 0
    assert error(fast(x), model(x)) < 1e-5
    assert set(placed()) == {"aicore"}


def test_quantized_weights_go_into_a_package(tmp_path):
    model = nn.Sequential(nn.Embedding(10, 64), *mlp())
    ao.quantize_(model, CONFIGS["int4 in groups"][0], lambda module, _: hasattr(module, "weight"))
    ids = torch.tensor([[1, 7, 3]])
    with layer_forms() as forms:
        loaded = npu.load(npu.export(model, (ids,), tmp_path / "model.npu"))
    assert error(loaded(ids), model(ids)) < 1e-5
    assert (forms, set(placed())) == ([(I4, None)] * 2, {"aicore"})


@pytest.mark.parametrize("dynamic", [False, True])
def test_pt2e_reaches_the_same_form(dynamic):
    model, x = (mlp(), torch.randn(2, 5, 64)) if dynamic else (Residual(), torch.randn(2, 3, 8, 8))
    model = with_pt2e(model, x, dynamic)
    with layer_forms() as forms, torch.no_grad():
        assert error(compiled(model)(x), model(x)) < 3e-3
    assert (set(forms), set(placed())) == ({(I8, (0, 255))}, {"aicore"})
