"""Models in float16 and bfloat16 keep their operands whole up to the kernels."""

import copy
import re

import pytest
import torch
from torch import nn

from support import compiled, placed
from torch_npu_backend._devices.host import generate


class Mixed(nn.Module):
    """An odd and an even depth, of convolutions and of matmuls, and a product of activations."""

    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            nn.Conv2d(3, 32, 3, 2), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 34, 1)
        )
        self.rows = nn.Sequential(nn.Linear(34, 21), nn.Linear(21, 8))

    def forward(self, x):
        rows = self.images(x).flatten(2).transpose(1, 2)
        return self.rows(rows), rows @ rows.transpose(1, 2)


@pytest.mark.parametrize(
    ("dtype", "has_unit", "formats"),
    [
        (torch.bfloat16, True, {"Bfloat16Input", "Bfloat16", "Float32"}),
        (torch.float16, False, {"Float16Input", "Float16", "Float32"}),
    ],
)
@torch.no_grad()
def test_halves_are_multiplied_whole(dtype, has_unit, formats, monkeypatch, tmp_path):
    monkeypatch.setattr(generate, "bfloat16_speed", lambda: 16 if has_unit else 1)
    model, x = Mixed().to(dtype), torch.randn(1, 3, 41, 41).to(dtype)
    results = compiled(model, freeze=True, dump_dir=tmp_path)(x)
    assert set(placed()) == {"aicore"}
    for ours, exact in zip(results, copy.deepcopy(model).float()(x.float()), strict=True):
        assert ours.dtype is dtype
        assert (ours - exact).abs().max() < 2 * torch.finfo(dtype).eps * exact.abs().max()
    code = "".join(path.read_text() for path in tmp_path.rglob("*.cpp"))
    assert set(re.findall(r"Weights weights\{k(\w+)", code)) == formats
    assert ("packed_winograd(context" in code) != has_unit  # which needs float32
    assert ("kBfloat16Pairs" in code) == (dtype is torch.bfloat16)


@pytest.mark.parametrize(("side", "transforms"), [(28, True), (7, False)])
@torch.no_grad()
def test_a_slow_unit_takes_only_small_images_from_winograd(side, transforms, monkeypatch, tmp_path):
    monkeypatch.setattr(generate, "bfloat16_speed", lambda: 2)
    layer = nn.Conv2d(128, 128, 3, padding=1).bfloat16()
    x = torch.randn(1, 128, side, side).bfloat16()
    ours = compiled(layer, freeze=True, dump_dir=tmp_path)(x)
    exact = copy.deepcopy(layer).float()(x.float())
    assert (ours - exact).abs().max() < 2 * torch.finfo(x.dtype).eps * exact.abs().max()
    assert set(placed()) == {"aicore"}
    code = "".join(path.read_text() for path in tmp_path.rglob("*.cpp"))
    assert ("packed_winograd(context" in code) == transforms
