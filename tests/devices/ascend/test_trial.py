"""The trial on a card whose library computes something other than we believe."""

import functools

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from ascend_double import operators, toolkit
from ascend_support import on_ascend
from support import placed


@pytest.fixture
def wrong_matmul(monkeypatch, tmp_path):
    @functools.wraps(operators.matmul)
    def matmul(a, *rest):
        return operators.matmul(a.flip(0), *rest)

    monkeypatch.setitem(operators.OPERATORS, "aclnnMatmul", matmul)
    monkeypatch.setenv("TORCH_NPU_BACKEND_CACHE_DIR", str(tmp_path / "cache"))


def model():
    return nn.Sequential(nn.Linear(16, 8, bias=False), nn.Tanh()).eval()


def test_the_op_goes_to_the_cpu_even_if_the_first_call_repeats_one_row(wrong_matmul, cann):
    layers, x = model(), torch.randn(3, 16)
    fast = on_ascend(layers)
    for given in (x[:1].repeat(3, 1), x):
        torch.testing.assert_close(fast(given), layers(given))
    (fallback,) = npu.report().fallbacks
    assert fallback.op == "aten.mm.default" and "wrong answer" in fallback.reason
    assert placed() == {"aicore": 1, "cpu": 1}


def test_a_package_is_tried_at_its_first_call(wrong_matmul, huawei_compiler, no_cann, tmp_path):
    x, options = torch.randn(3, 16), {"device": "ascend", "soc": "910B1"}
    path = npu.export(model(), (x,), tmp_path / "m.npu", options=options)
    with toolkit.installed():
        with pytest.raises(npu.DeviceError, match="fails its trial on this ascend"):
            npu.load(path)(x)
        assert placed() == {"aicore": 4}


def test_an_op_that_the_library_refuses_goes_to_the_cpu(cann, tmp_path):
    cann.refused = {"aclnnConvolution"}
    layers, x = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Linear(6, 4)).eval(), torch.randn(1, 2, 8)
    fast = on_ascend(layers, cache_dir=tmp_path)
    for _ in range(2):
        torch.testing.assert_close(fast(x), layers(x))
    (fallback,) = npu.report().fallbacks
    assert fallback.op == "aten.convolution.default" and "161002" in fallback.reason
    assert placed() == {"aicore": 1, "cpu": 1}
