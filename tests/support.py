"""Helpers that many tests share."""

import torch

import torch_npu_backend as npu


def compiled(function, dynamic=None, **options):
    """With fullgraph, a graph break is an error and can't pass as eager."""
    return torch.compile(function, backend="npu", fullgraph=True, dynamic=dynamic, options=options)


def placed():
    """The report's count of ops at each place that has any."""
    return {place: count for place, count in npu.report().ops.items() if count}


def assert_like_eager(function, *args, on=("aicore",), options=None, **tolerances):
    """The same values, dtypes and strides as eager, with ops at exactly the places in `on`."""
    with torch.no_grad():
        want, got = function(*args), compiled(function, **(options or {}))(*args)
    torch.testing.assert_close(got, want, equal_nan=True, check_stride=True, **tolerances)
    assert set(placed()) == set(on), npu.report()
    return got
