import copy

import torch
from torch import nn

from support import compiled, placed
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._devices.host import tuning


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(600, 70)
        self.register_buffer("total", torch.zeros(50, 70))

    def forward(self, x):
        self.total += self.linear(x)
        return self.total + torch.rand(70)


@torch.no_grad()
def test_trials_change_no_state_and_happen_once(monkeypatch):
    races, race = [], tuning._race
    monkeypatch.setattr(tuning, "_race", lambda *args: races.append(args) or race(*args))
    model, x = Stateful(), torch.randn(50, 600)
    twin = copy.deepcopy(model)
    for _ in range(2):
        torch.compiler.reset()
        torch.manual_seed(1)
        got = compiled(model, tune=True, freeze=True)(x)
        torch.manual_seed(1)
        torch.testing.assert_close(got, twin(x))
        assert set(placed()) == {"aicore", "aicpu"}
    assert len(races) == 1


def test_each_kernel_gets_its_fastest_tiling_that_is_right(tmp_path):
    kernels = ["matmul_a", "loops_b", "matmul_a", "packed_product_c", "convolution_d"]
    durations = {1: [50, 1, 50, 100, 99], 2: [70, 1, 70, 60, 100], 3: [1] * 5}

    def trial(tilings):
        return durations.get(tilings[0], [100] * 5), [torch.tensor(1.0 + (tilings[0] == 3))]

    tuner = tuning.Tuner(Cache(tmp_path, 1 << 20), "a CPU")
    assert list(tuner.tilings(kernels, (), trial)) == [1, 0, 1, 2, 0]
    assert list(tuner.tilings(kernels[::-1], (), None)) == [0, 2, 1, 0, 1]


def test_the_budget_stops_the_trials(monkeypatch):
    monkeypatch.setattr(tuning, "BUDGET_SECONDS", 0)
    calls = []
    tuner = tuning.Tuner(Cache(None, 0), "a CPU")
    assert tuner.tilings(["matmul_a"], (), lambda t: (calls.append(t) or [1], [])) == bytes(1)
    assert len(calls) == 1
