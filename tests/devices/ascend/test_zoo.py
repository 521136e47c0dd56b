"""The zoo at its real shapes, through the generated task code and Huawei's compiler.

Two layers of each kind hold every distinct kernel. `scripts/on_double.py` runs the whole models.
"""

import pytest
import torch

import accuracy
import zoo
from ascend_double.toolkit import missing_from_bitcode
from ascend_support import LIBRARY_OPS, fused, launched

LAYERS = ("layer", "layers", "h")
ALWAYS = ("smollm2", "resnet50")


def shallow(model):
    for parent in list(model.module.modules()):
        for name, child in list(parent.named_children()):
            if name in LAYERS and isinstance(child, torch.nn.ModuleList | torch.nn.Sequential):
                is_stack = len(child) > 2 and type(child[1]) is type(child[2])
                # A bottleneck's three convolutions are a stack too, but change the width.
                if is_stack and not hasattr(parent, "shortcut"):
                    setattr(parent, name, child[:2])
    return model


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ALWAYS else pytest.mark.long) for n in zoo.ZOO]
)
def test_model_runs_whole_with_every_kernel_fused(cann, name):
    result = accuracy.measure(shallow(zoo.load(name)), {"device": "ascend", "streams": 2})

    assert result.fallbacks == []
    assert (result.device, result.regions, result.aicore_share) == ("ascend", 1, 1)
    assert result.error <= 1e-4 and result.same_choice is not False
    assert launched() - fused() <= LIBRARY_OPS, "Huawei's compiler rejected a kernel"
    assert fused() and {kernel.name for kernel in cann.kernels} == fused()
    assert not missing_from_bitcode(cann.kernels)
