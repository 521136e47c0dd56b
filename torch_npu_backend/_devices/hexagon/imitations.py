"""What the NPU's own ops get wrong, as eager ops."""

import numpy as np
import torch

from npu_codegen.targets.hexagon.form import GELU
from npu_codegen.targets.hexagon.shortcuts import GELU_STRICTNESS
from torch_npu_backend._devices.contract import Imitation

# Thousandths by which the emulator's GELU is too high. Its error is near a line between these.
GELU_ERRORS = {
    **{-4.5: 0, -3.5: 0.8, -3.03: 3.7, -2.88: -1.8, -2.7: -3.4, -2.3: -0.8, -2.1: -0.3},
    **{-1.4: -2.7, -1.03: -0.1, -0.6: 3.5, -0.47: 0.3, -0.3: -0.7, 0: 0, 0.3: -0.4, 0.45: 0},
    **{0.6: 4, 0.75: 3.7, 1.15: 0, 1.55: -1.4, 2.15: 2, 2.75: -1.2, 2.97: 4.3, 3.5: 0.8, 4.5: 0},
}


def _gelu(x: torch.Tensor, approximate: str = "none") -> torch.Tensor:
    error = np.interp(
        x.to(torch.float64, copy=True).numpy(), list(GELU_ERRORS), list(GELU_ERRORS.values())
    )
    return torch.nn.functional.gelu(x) + torch.tensor(error / 1000, dtype=x.dtype, device=x.device)


IMITATIONS = {GELU: Imitation(torch.ops.aten.gelu.default, _gelu, GELU_STRICTNESS)}
