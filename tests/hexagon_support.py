"""Helpers for the tests that run on Qualcomm's compiler and emulator."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import torch_npu_backend as npu
from support import compiled, placed

V75, V81 = "SM8650", "SM8850"
# float16 has three digits, and a few roundings add up.
TOLERANCE = 5e-3


def on_npu(function, dynamic=None, **options):
    return torch.no_grad()(compiled(function, dynamic, device="hexagon", **options))


def assert_near(got, want, tolerance=TOLERANCE, label=""):
    """Floats agree to a share of eager's largest value. All else is equal, strides included."""
    for ours, eagers in zip(tree_leaves(got), tree_leaves(want), strict=True):
        scale = 0
        if eagers.is_floating_point() and eagers.numel():
            scale = eagers.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            ours,
            eagers,
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            check_stride=True,
            msg=lambda message: f"{label}: {message}",
        )


def assert_on_npu(function, *args, tolerance=TOLERANCE, **options):
    """Like eager, as one region with nothing on the CPU."""
    with torch.no_grad():
        want = function(*copy.deepcopy(args))
    got = on_npu(function, fallback=False, **options)(*args)
    assert_near(got, want, tolerance)
    assert (npu.report().regions, set(placed())) == (1, {"aicore"})
    return got


def assert_falls_back(function, *args, because, regions=None, **options):
    """Like eager, with an op on the CPU for the given reason."""
    with torch.no_grad():
        want = function(*args)
    assert_near(on_npu(function, **options)(*args), want)
    assert any(because in reason for reason in reasons()), npu.report()
    assert regions in (None, npu.report().regions)


def reasons():
    return [fallback.reason for fallback in npu.report().fallbacks]


def fallen():
    return [fallback.op for fallback in npu.report().fallbacks]
