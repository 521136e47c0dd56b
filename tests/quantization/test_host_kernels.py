"""Which kernels quantized layers take on `host`."""

import copy
import re

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from quantization_support import error, examples
from support import compiled, placed
from torch_npu_backend._devices.host import generate


@pytest.fixture(autouse=True)
def without_vnni(monkeypatch):
    monkeypatch.setattr(generate, "has_vnni", lambda: False)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(64, 40), nn.Linear(64, 40, bias=False)

    def forward(self, x):
        return self.gate(x).sigmoid() * self.up(x)


def formats_used(model, x, folder, **options):
    with torch.no_grad():
        # A sum in another order can round to the next integer.
        assert error(compiled(model, dump_dir=folder, **options)(x), model(x)) < 2e-3
    assert set(placed()) == {"aicore"}
    code = "".join(path.read_text() for path in folder.rglob("*.cpp"))
    return set(re.findall(r"Weights weights\{k(\w+)", code))


@pytest.mark.parametrize(
    ("scheme", "reduce_range", "rows", "format"),
    [
        ("w8", False, 1, "Int8"),
        ("w4", False, 1, "Int4"),
        ("w4", False, 40, "Int4"),
        ("w8a8", False, 9, "OffsetUint8Input"),
        ("w8a8", True, 9, "Uint8Input"),
        ("w8a8", False, 1, "OffsetUint8Input"),
        ("w8a8", True, 1, "Uint8Input"),
    ],
)
def test_matmuls_keep_their_integers(scheme, reduce_range, rows, format, tmp_path):
    model = npu.quantize(Gated(), examples(30, 64), scheme=scheme, reduce_range=reduce_range)
    assert formats_used(model, torch.randn(rows, 64), tmp_path) == {format}


@pytest.mark.parametrize(
    ("reduce_range", "format"), [(False, "OffsetUint8Input"), (True, "Uint8Input")]
)
def test_convolutions_pad_with_the_zero_point(reduce_range, format, tmp_path):
    layers = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 20, 3, 2, 2)
    calibration = examples(2, 3, 12, 12)
    model = npu.quantize(
        nn.Sequential(*layers), calibration, scheme="w8a8", reduce_range=reduce_range
    )
    assert formats_used(model, calibration[0][0], tmp_path) == {"Float32", format}


@pytest.mark.parametrize("rows", [1, 9])
def test_what_is_built_for_vnni_multiplies_whole_bytes_on_any_cpu(rows, monkeypatch, tmp_path):
    monkeypatch.setattr(generate, "has_vnni", lambda: True)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Flatten(), nn.Linear(8 * 5 * 5, 24))
    for layer in model[::2]:  # the largest products, which would saturate in pairs
        layer.weight.data.sign_()
    x = torch.randn(rows, 3, 5, 5).sign()
    model = npu.quantize(model, [(x,)], scheme="w8a8")
    assert formats_used(model, x, tmp_path) == {"FullUint8Input"}


@pytest.mark.parametrize(
    ("scheme", "dtype", "rows", "function"),
    [
        ("w4", torch.bfloat16, 7, "bfloat16"),
        ("w4", torch.bfloat16, 20, "bfloat16"),
        ("w8", torch.float16, 20, "halves"),
        ("w4", torch.float32, 1, None),
    ],
)
@torch.no_grad()
def test_rounded_activations_keep_outliers_and_what_is_beside_them(
    scheme, dtype, rows, function, tmp_path
):
    layer = nn.Linear(128, 128, bias=False)
    layer.weight[1:, 5] = 0
    exact = npu.quantize(nn.Sequential(layer), scheme=scheme)
    fast = compiled(copy.deepcopy(exact).to(dtype), dump_dir=tmp_path)
    weight = exact[0].expanded_weight()
    if function == "bfloat16" and rows >= 8 and torch.cpu.get_capabilities().get("avx512_bf16"):
        weight = weight.bfloat16().float()  # the unit takes weights as eager rounds them
    for outlier in (1, 300, 6e4, torch.inf, torch.nan):
        x = torch.randn(rows, 128).to(dtype)
        x[0, 5] = outlier
        want = (x.float() @ weight.T).to(dtype)
        torch.testing.assert_close(fast(x), want, equal_nan=True, atol=1e-3, rtol=1e-2)
    assert set(placed()) == {"aicore"}
    code = "".join(path.read_text() for path in tmp_path.rglob("*.cpp"))
    assert set(re.findall(r"packed_matmul_of_(\w+)\(", code)) == {function} - {None}


@torch.no_grad()
def test_only_a_layer_in_bfloat16_may_round_its_weights(tmp_path):
    full = npu.quantize(nn.Sequential(nn.Linear(128, 64)), scheme="w4")
    half, x = copy.deepcopy(full).bfloat16(), torch.randn(48, 128).bfloat16()
    rounded, exact = compiled(lambda x: (half(x), full(x.float())), dump_dir=tmp_path)(x)
    torch.testing.assert_close(rounded, half(x), atol=8e-3, rtol=8e-3)
    torch.testing.assert_close(exact, full(x.float()), atol=2e-4, rtol=0)
    assert set(placed()) == {"aicore"}
    code = "".join(path.read_text() for path in tmp_path.rglob("*.cpp"))
    assert set(re.findall(r"packed_matmul_of_(\w+)\(", code)) == {"bfloat16", "halves"}


@pytest.mark.parametrize(("depth", "format"), [(64, "OffsetUint8Input"), (62, "Int16Input")])
def test_the_largest_products_are_exact_without_vnni(depth, format, tmp_path):
    model = nn.Linear(depth, 24)
    model.weight.data.sign_()
    x = torch.randn(9, depth).sign() + 0.25  # all far from the zero, on both sides of it
    assert formats_used(npu.quantize(model, [(x,)], scheme="w8a8"), x, tmp_path) == {format}


def test_winograds_method_keeps_the_integers(tmp_path):
    model, x = nn.Conv2d(36, 40, 3, padding=1), torch.randn(2, 36, 9, 7)
    assert formats_used(npu.quantize(model, [(x,)], scheme="w8a8"), x, tmp_path) == {"Int16Points"}


def test_without_freezing_the_integers_are_read_in_place(tmp_path):
    model = npu.quantize(Gated(), scheme="w8")
    assert formats_used(model, torch.randn(3, 64), tmp_path, freeze=False) == set()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(64, 32)

    def forward(self, x):
        return self.encoder(x) @ self.encoder.weight


def test_groups_along_the_columns_are_expanded(tmp_path):
    model = npu.quantize(Tied(), scheme="w4")
    assert formats_used(model, torch.randn(3, 64), tmp_path) == {"Int4", "Float32"}
