"""Values that overflow float16 on their way to a norm are computed at a smaller scale."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_npu_backend as npu
from hexagon_support import assert_near, on_npu, reasons

X = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
NORMS = {
    "rms": lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "layer": lambda x: F.layer_norm(x, (32,), eps=1e9),  # an epsilon that matters
    "unit": lambda x: F.normalize(x, dim=-1),
}


class Block(nn.Module):
    """For inputs of `100 * X`, its hidden values and its stream reach several times 65,504."""

    def __init__(self, norm="rms"):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)
        self.up.weight.data *= 20
        self.down.weight.data *= 4
        self.norm = NORMS[norm]

    def forward(self, x):
        return self.norm(x + self.down(F.relu(self.gate(x)) * self.up(x)))


@pytest.mark.parametrize("norm", NORMS)
def test_an_overflow_in_the_first_call(norm):
    model = Block(norm)
    assert_near(on_npu(model, fallback=False)(100 * X), model(100 * X))
    report = npu.report()
    assert (report.regions, report.ops["cpu"]) == (1, 0)
    assert f"{256 if norm == 'unit' else 16} times smaller" in report.rescaled[0]
    assert "test_rescaling.py" in str(report)


@pytest.mark.filterwarnings("ignore:.*PyTorch runs a region")
def test_later_overflows_are_rescaled_cached_and_still_watched(tmp_path):
    model = Block()
    fast = on_npu(model, cache_dir=tmp_path)
    for size, builds, taken_over in [(1, 1, 0), (100, 2, 0), (400, 3, 0), (3e3, 3, 1), (1, 3, 1)]:
        assert_near(fast(size * X), model(size * X), label=size)
        assert (npu.report().builds, npu.report().taken_over) == (builds, taken_over)
    assert "beyond float16's range" in reasons()[0]
    torch.compiler.reset()
    assert_near(on_npu(model, cache_dir=tmp_path)(400 * X), model(400 * X))
    assert (npu.report().builds, npu.report().taken_over) == (0, 0)
    assert "256 times smaller" in npu.report().rescaled[0]


@pytest.mark.parametrize("kind", ["quantized", "not frozen", "padded"])
def test_other_kinds_of_program(kind):
    model = npu.quantize(Block(), scheme="w8") if kind == "quantized" else Block()
    fast = on_npu(model, dynamic=kind == "padded", fallback=False, freeze=kind != "not frozen")
    for x in (X, X[:5], 100 * X[:7], 100 * X[:6]) if kind == "padded" else [100 * X]:
        assert_near(fast(x), model(x))
    assert npu.report().rescaled


def test_a_package_is_rescaled_for_its_example(tmp_path):
    model, path = Block(), tmp_path / "block.npu"
    options = {"device": "hexagon", "cache_dir": tmp_path / "cache"}
    with pytest.raises(npu.DeviceError, match="beyond float16's range"):
        npu.load(npu.export(model, (X,), path, options=options))(100 * X)
    loaded = npu.load(npu.export(model, (100 * X,), path, options=options))
    assert npu.report().rescaled
    for x in (X, 100 * X):
        assert_near(loaded(x), model(x))
