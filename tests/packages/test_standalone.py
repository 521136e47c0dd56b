"""In a package, common ops have kernels of our own in place of ATen's, so that it deploys."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

import torch_npu_backend as npu


def exported(function, args, path, **settings):
    loaded = npu.load(npu.export(function, args, path / "model.npu", **settings))
    return loaded, {place for place, count in npu.report().ops.items() if count}


def test_orders_and_running_sums_at_any_size(tmp_path):
    def heads(x, ids):
        distinct = ids.cumsum(1, dtype=torch.float64).sin()
        return (
            x.sort(descending=True, stable=True),
            x.half().sort(dim=0),
            (ids > 2).argsort(stable=True),
            x.topk(2).values,
            distinct.topk(2, largest=False),
            (x.nan_to_num(0, 9, -9) + 0.1).cumsum(1),
            (ids > 1).cumsum(0),
        )

    def example(size):
        odd = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 0.0, *range(40)])
        return odd[torch.randint(len(odd), (3, size))], torch.randint(1, 5, (3, size))

    shapes = [{1: Dim("size", min=2)}] * 2
    loaded, places = exported(heads, example(9), tmp_path, dynamic_shapes=shapes)
    assert places == {"aicore"}
    for size in (2, 7, 1000, 270_000):  # the last is too long to sort in the scratch memory
        given = example(size)
        assert_close(loaded(*given), heads(*given), equal_nan=True)


def test_images_with_any_batch(tmp_path):
    def decode(x, weight):
        return (
            F.conv_transpose2d(x, weight, None, 2, 1),
            F.interpolate(F.pad(x, (2, 1, 0, 3), "reflect"), scale_factor=1.5, mode="bilinear"),
            F.interpolate(F.pixel_shuffle(x, 2), scale_factor=2.0),
            F.adaptive_avg_pool2d(x, (2, 4)),
        )

    x, weight = torch.randn(3, 4, 5, 6), torch.randn(4, 3, 4, 4)
    shapes = [{0: Dim("batch", min=2)}, None]
    loaded, places = exported(decode, (x[:2], weight), tmp_path, dynamic_shapes=shapes)
    assert places == {"aicore"}
    assert_close(loaded(x, weight), decode(x, weight))


@pytest.mark.parametrize("dtype, axis", [(torch.float64, 0), (torch.float32, 2)])
def test_aten_keeps_what_those_forms_lack(tmp_path, dtype, axis):
    def resize(x):
        return F.interpolate(x, (3, 7), mode="bilinear", antialias=True)

    x, shapes = torch.randn(3, 2, 5, 4, dtype=dtype), [{axis: Dim("size", min=2)}]
    loaded, places = exported(resize, (x,), tmp_path, dynamic_shapes=shapes)
    assert places == {"aicpu"}
    x = x.narrow(axis, 0, 2)
    assert torch.equal(loaded(x), resize(x))
