"""The schemes `w8` and `w4` on the double."""

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from ascend_support import launched, on_ascend
from hexagon_support import assert_near
from quantization_support import Formats, Stored, assert_generates, tiny_llama
from support import placed

WEIGHT_ONLY = "aclnnWeightQuantBatchMatmulV2"
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
IDS = torch.tensor([[0, 39, 4], [8, 1, 32]])


def launches(name):
    return sum(kernel["launches"] for kernel in npu.report().kernels if kernel["name"] == name)


@torch.no_grad()
def assert_all_on_ascend(model, *args, tolerance, **options):
    assert_near(on_ascend(model, fallback=False, **options)(*args), model(*args), tolerance)
    assert (npu.report().regions, set(placed())) == (1, {"aicore"})


def test_every_format_as_a_layer_and_as_an_embedding(cann):
    """The library's op doesn't take the one layer that is in groups of 6."""
    model = Formats()
    assert_all_on_ascend(model, torch.randn(3, 96).half(), IDS, tolerance=3e-3)
    assert (launches(WEIGHT_ONLY), launches("aclnnMatmul")) == (len(model) - 1, 1)


def test_float32_takes_the_library_op_only_if_asked(cann):
    layer = Stored(8, 64, 32, -8, 7)

    def widened(x):
        return layer(x.float(), IDS[0, :1])[0]

    x = torch.full((2, 64), 60000, dtype=torch.float16)
    assert_all_on_ascend(widened, x, tolerance=1e-5)
    assert WEIGHT_ONLY not in launched()
    torch.compiler.reset()
    assert_all_on_ascend(widened, torch.randn(2, 64), tolerance=3e-3, precision="fp16")
    assert WEIGHT_ONLY in launched()


@pytest.mark.parametrize("bits", [8, 4])
def test_more_outputs_than_the_library_takes(cann, bits):
    layer = Stored(66000, 64, *{8: (64, -128, 127), 4: (32, -8, 7)}[bits])
    x, ids = torch.randn(1, 64, dtype=torch.float16), torch.tensor([65999])
    assert_all_on_ascend(layer, x, ids, tolerance=3e-3)
    assert launches(WEIGHT_ONLY) == 2


@pytest.mark.filterwarnings("ignore:.*8 bits")
@pytest.mark.parametrize("freeze", [True, False])
def test_a_convolution_and_weights_that_are_not_frozen(cann, freeze):
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(64, 8)).half()
    model, x = npu.quantize(model, scheme="w4"), torch.randn(2, 4, 66).half()
    assert_all_on_ascend(model, x, tolerance=3e-3, freeze=freeze)
    assert (WEIGHT_ONLY in launched()) == freeze


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_package_holds_a_tied_table_once_as_integers(cann, dtype, tmp_path):
    model = nn.Sequential(nn.Embedding(2048, 256), nn.Linear(256, 2048, bias=False)).to(dtype)
    model[1].weight = model[0].weight
    model = npu.quantize(model, scheme="w8")
    path = npu.export(model, (IDS,), tmp_path / "model.npu", options={"device": "ascend"})
    assert path.stat().st_size < 1.3 * 2048 * 256
    assert_near(npu.load(path)(IDS), model(IDS), TOLERANCES[dtype])
    assert (WEIGHT_ONLY in launched()) == (dtype is torch.bfloat16)


@pytest.mark.parametrize("scheme", [pytest.param("w8", marks=pytest.mark.long), "w4"])
def test_generate_with_a_static_cache(cann, scheme):
    assert_generates(tiny_llama(scheme, torch.float16), device="ascend")
    assert launches(WEIGHT_ONLY) == 8 * npu.report().regions
