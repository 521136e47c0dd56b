"""Each op that the NPU takes, on the double: as Huawei's compiler builds it, and as aclnn ops."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu_backend as npu
from ascend_double.operators import OPERATORS
from ascend_double.toolkit import missing_from_bitcode
from ascend_support import FAMILIES, assert_on_ascend, fused, launched, on_ascend
from npu_codegen.targets.ascend.signatures import SIGNATURES
from support import placed
from torch_npu_backend._devices.ascend import cann as discovery


@pytest.mark.filterwarnings("error:.*rejected a kernel")
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_family(cann, family):
    assert_on_ascend(family, *FAMILIES[family](), streams=3)
    assert fused() and {kernel.name for kernel in cann.kernels} == fused()
    assert not missing_from_bitcode(cann.kernels)


@pytest.mark.filterwarnings("error:.*rejected a kernel")
def test_shapes_that_huaweis_compiler_gets_wrong(cann):
    def traps(x, column, cube, plane):
        return x + column, x > column, (cube * plane).amax(-1)

    assert_on_ascend(traps, *map(torch.randn, [(500, 49), (500, 1), (8, 6, 40), (6, 1)]))
    assert len(fused()) == 3 and not missing_from_bitcode(cann.kernels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_frozen_weights_in_halves(cann, dtype):
    layer = torch.nn.Conv1d(4, 16, 3).to(dtype)
    assert_on_ascend(layer, torch.randn(2, 4, 18, dtype=dtype))


def test_what_the_compiler_rejects_runs_as_library_ops(refusing_compiler):
    called = set()
    for family, inputs in FAMILIES.items():
        torch.compiler.reset()
        with pytest.warns(UserWarning, match="rejected a kernel.*not today"):
            assert_on_ascend(family, *inputs(), streams=2)
        called |= launched()
    in_other_files = {"aclnnInplaceScatterUpdate", "aclnnFusedInferAttentionScoreV2"}
    assert called | in_other_files == set(SIGNATURES) == set(OPERATORS)


@pytest.mark.parametrize(
    ("function", "because"),
    [
        (lambda x: x.double() * 2, "has no f64"),
        (lambda x: x.cumprod(0), "no such op"),
        (lambda x: x.atan(), "no atan of f32"),
        (lambda x: x.prod(0), "no product"),
        (lambda x: F.max_pool2d(x[None], 2, dilation=2), "without dilation"),
        (lambda x: torch.cond(x.sum() > 0, torch.neg, torch.abs, (x,)), "no control flow"),
    ],
)
def test_what_the_npu_lacks_runs_on_the_cpu(cann, function, because):
    def model(x):
        return function(x @ x)

    x = torch.randn(6, 6)
    torch.testing.assert_close(on_ascend(model)(x), model(x))
    assert set(placed()) == {"aicore", "cpu"} and "aclnnMatmul" in launched()
    assert any(because in fallback.reason for fallback in npu.report().fallbacks), npu.report()


@pytest.mark.parametrize(
    ("image", "weight", "settings", "because"),
    [
        ((1, 1, 1_000_001), (1, 1, 3), {"stride": 1000}, "size over 1,000,000"),
        ((1, 65_536, 1), (65_536, 1, 1), {"groups": 65_536}, "groups over 65,535"),
        ((1, 1, 8), (1, 1, 3), {"padding": 256}, "padding over 255"),
        ((1, 1, 2, 2, 70), (1, 1, 1, 1, 2), {"stride": (1, 1, 64)}, "stride over 63"),
        ((1, 1, 2, 300, 2), (1, 1, 1, 2, 1), {"dilation": (1, 256, 1)}, "dilation over 255"),
        ((1, 1, 1, 2, 512), (1, 1, 1, 1, 512), {}, "kernel over 511"),
        ((1, 1, 600), (1, 1, 512), {"padding": 255, "stride": 64}, None),
    ],
)
def test_the_limits_of_convolution(cann, image, weight, settings, because):
    convolve = F.conv1d if len(image) == 3 else F.conv3d
    x, weight = torch.randn(image), torch.randn(weight) / 20
    got = on_ascend(lambda x, weight: convolve(x, weight, **settings))(x, weight)
    torch.testing.assert_close(got, convolve(x, weight, **settings))
    assert placed() == {"cpu" if because else "aicore": 1}
    assert all(because in fallback.reason for fallback in npu.report().fallbacks)


@pytest.mark.filterwarnings("error:.*rejected a kernel")
def test_a_chip_that_the_compiler_knows_by_its_twin(cann):
    cann.chip = b"Ascend910_9363"
    discovery._start.cache_clear()
    try:
        assert_on_ascend(lambda x: x.exp() + 1, torch.randn(64, 64))
    finally:
        discovery._start.cache_clear()
    assert fused() and {kernel.blocks for kernel in cann.kernels} == {40}


def test_a_bad_index_is_eagers_error_and_changes_no_input(cann):
    def lookup(table, index, count):
        count.add_(1)
        return F.embedding(index, table)

    fast, table, count = on_ascend(lookup, fallback=False), torch.randn(5, 8), torch.zeros(3)
    for bad in (5, -1, 2**40):
        with pytest.raises(IndexError):
            fast(table, torch.tensor([0, bad]), count)
    assert torch.equal(fast(table, torch.tensor([0, 4]), count), table[[0, 4]])
    assert count.tolist() == [1, 1, 1]


def test_precision_fp16_narrows_only_the_products(cann):
    a, b = torch.randn(4, 8), torch.randn(8, 4)
    got = on_ascend(lambda a, b: a @ b, precision="fp16")(a, b)
    torch.testing.assert_close(got, a.half().float() @ b.half().float())
    assert launched() == {"aclnnMatmul"}
