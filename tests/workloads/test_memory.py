import psutil
import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from support import compiled, placed


@torch.no_grad()
@pytest.mark.parametrize(("freeze", "copies"), [(False, 0), (None, 1)])
def test_weights_are_copied_only_to_be_packed(freeze, copies):
    def run(width):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)), nn.GELU())
        x = torch.randn(20, width)
        want, before = model(x), psutil.Process().memory_info().rss
        fast = compiled(model, dynamic=False, freeze=freeze)
        torch.testing.assert_close(fast(x), want)
        return psutil.Process().memory_info().rss - before

    run(64)  # loads what any compilation needs
    weights = 4 * 4096 * 4096 * 4
    assert run(4096) < (copies + 1 / 4) * weights
    assert npu.report().workspace_bytes < weights / 100
    assert set(placed()) == {"aicore"}
