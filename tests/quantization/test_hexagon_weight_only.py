"""The schemes `w8` and `w4` on Qualcomm's compiler and emulator."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torchao import quantization as ao

import torch_npu_backend as npu
import zoo
from hexagon_support import assert_near, assert_on_npu, fallen, on_npu, reasons
from npu_codegen.ir.integer_weights import IntegerWeight
from quantization_support import Formats, Stored, assert_generates, mlp, tiny_llama
from torch_npu_backend._base import quantized_ops
from torch_npu_backend._devices.hexagon.device import HexagonDevice

IDS = torch.tensor([[0, 39, 4], [8, 1, 32]])


def onnx_text(folder):
    return "".join(path.read_text() for path in folder.rglob("*model.onnx.txt"))


@pytest.mark.parametrize("guarded", [False, True])
def test_every_format_as_a_layer_and_as_an_embedding(guarded, tmp_path):
    """Whichever lowering is asked for must pass by itself."""
    build = HexagonDevice.build
    model, x = Formats(), torch.randn(5 if guarded else 1, 96)
    with mock.patch.object(HexagonDevice, "build", lambda *a, **_: build(*a[:3], guarded)):
        assert_on_npu(model, x, IDS, dump_dir=tmp_path)
    assert onnx_text(tmp_path).count("MatMulNBits <") == len(model)


def test_a_wide_layer_runs_in_parts_that_share_a_tied_table(tmp_path):
    """Its last output may not be left alone."""
    layer, x = Stored(2 * 4096 + 1, 32, 32, -8, 7, asymmetric=True), torch.randn(1, 32)
    assert_on_npu(layer, x, IDS, dump_dir=tmp_path)
    assert onnx_text(tmp_path).count("MatMulNBits <") == 2 and not npu.report().guarded
    sizes = [path.stat().st_size for path in tmp_path.rglob("constants/*")]
    assert [size for size in sizes if size >= 4096 * 16] == [layer.integers.numel()]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(4, 4, 3, padding=1)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.transposed = zoo.hugging_face().pytorch_utils.Conv1D(64, 32)
        self.mlp = mlp()

    def forward(self, x):
        y = self.convolution(x)
        return self.mlp(self.transposed(self.attention(y, x, x)[0].contiguous()) * 8)


@pytest.mark.filterwarnings("ignore:.*8 bits")
@pytest.mark.parametrize(
    ("scheme", "dtype"), [("w8", torch.float32), ("w4", torch.float16), ("w4", torch.bfloat16)]
)
def test_each_kind_of_layer_in_each_type(scheme, dtype, tmp_path):
    model, x = npu.quantize(Layers().to(dtype), scheme=scheme), torch.randn(2, 4, 32, dtype=dtype)
    tolerance = 2e-2 if dtype is torch.bfloat16 else 5e-3  # eager's own rounding is that coarse
    assert_on_npu(model, x, tolerance=tolerance, dump_dir=tmp_path)
    assert onnx_text(tmp_path).count("MatMulNBits <") == 6


def test_torchaos_weights_take_the_same_form(tmp_path):
    model = nn.Sequential(nn.Embedding(40, 64), *mlp())
    groups = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    ao.quantize_(model[:2], groups, lambda module, _: hasattr(module, "weight"))
    ao.quantize_(model[2:], ao.Int8WeightOnlyConfig(set_inductor_config=False))
    assert_on_npu(model, IDS, dump_dir=tmp_path)
    assert onnx_text(tmp_path).count("MatMulNBits <") == 2


@pytest.mark.parametrize(("scheme", "share"), [("w8", 0.6), ("w4", 0.4)])
def test_a_package_holds_integers_and_no_whole_weight_is_expanded(scheme, share, tmp_path):
    model, x = npu.quantize(nn.Linear(1024, 2048), scheme=scheme), torch.randn(1, 1024)
    spy = {"autospec": True, "side_effect": IntegerWeight.floats}
    with mock.patch.object(IntegerWeight, "floats", **spy) as floats:
        path = npu.export(model, (x,), tmp_path / "model.npu", options={"device": "hexagon"})
    assert max(call.args[0].shape[0] for call in floats.call_args_list) < 2048
    assert path.stat().st_size < share * 2 * 1024 * 2048
    assert_near(npu.load(path)(x), model(x))


def test_each_weight_goes_to_the_region_of_its_layer(tmp_path):
    model, x = npu.quantize(mlp(), scheme="w4"), torch.randn(3, 64)
    assert_near(on_npu(model, cpu_ops=["aten.gelu"], dump_dir=tmp_path)(x), model(x))
    assert (npu.report().regions, fallen()) == (2, ["aten.gelu.default"])
    assert onnx_text(tmp_path).count("MatMulNBits <") == 2


def test_a_trial_holds_few_weights_in_floats():
    """The first region is tried by itself, and is run again for the second one's input."""
    layers = [nn.Linear(32, 32) for _ in range(7)]
    model = npu.quantize(nn.Sequential(*layers[:6], nn.GELU(), layers[6]), scheme="w8")
    alive, counts, make = [], [], quantized_ops._dequantized_like

    def spy(*operands):
        weight = make(*operands)
        alive.append(StorageWeakRef(weight.untyped_storage()))
        counts.append(sum(not storage.expired() for storage in alive))
        return weight

    with mock.patch.object(quantized_ops, "_dequantized_like", spy):
        on_npu(model, cpu_ops=["aten.gelu"])(torch.randn(2, 32))
    assert len(counts) >= 13 and max(counts) <= 2


@pytest.mark.filterwarnings("ignore:.*float16")
def test_the_watch_sees_a_layer_overflow():
    layer = Stored(8, 64, 32, -8, 7, size=200)
    fast, x = on_npu(lambda x: (layer(x, IDS[0, :1])[0] / 4096).tanh()), torch.randn(2, 64)
    for given, declined in ((x, False), (x * 200, True)):
        assert_near(fast(given), (layer(given, IDS[0, :1])[0] / 4096).tanh())
        assert any("beyond float16" in reason for reason in reasons()) == declined


def test_weights_that_are_not_frozen_leave_with_a_reason():
    model, x = npu.quantize(mlp()[:1], scheme="w4"), torch.randn(4, 64)
    assert_near(on_npu(model, freeze=False)(x), model(x))
    assert "aten.addmm.default" in fallen()
    assert all("need frozen" in reason for reason in reasons())


@pytest.mark.parametrize("scheme", [pytest.param("w8", marks=pytest.mark.long), "w4"])
def test_generate_with_a_static_cache(scheme, tmp_path):
    assert_generates(tiny_llama(scheme), device="hexagon", dump_dir=tmp_path)
    programs = len(list(tmp_path.rglob("*model.onnx.txt")))
    assert onnx_text(tmp_path).count("MatMulNBits <") == 8 * programs > 0
