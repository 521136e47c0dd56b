"""Ops of everyday programs that `host` takes from ATen, or gives loops of their own."""

import math

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from support import assert_like_eager, compiled, placed


def test_scatters_keep_their_order_on_any_number_of_threads():
    def scatter(x, values, index, each):
        rows = index[:, None].expand_as(values)
        return (
            x.index_add(0, index, values),
            x.scatter_add(0, rows, values),
            x.scatter_add(0, each, values),
            x.T.contiguous().scatter_add(1, each.T, values.T),
            x.index_copy(0, index, values),
            x[:, 0].index_add(0, index, values[:, 0]),
            x.slice_scatter(values[:99], 0, 3, 300, 3),
        )

    x, values = torch.randn(300, 40), torch.randn(3000, 40)
    given = x, values, torch.randint(300, (3000,)), torch.randint(300, (3000, 40))
    ours, threads = compiled(scatter), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        want = scatter(*given)
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            torch.testing.assert_close(ours(*given), want, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)
    assert set(placed()) == {"aicore"}
    given[2][-1] = 300
    with pytest.raises((IndexError, RuntimeError), match="index"):
        ours(*given)


def test_large_copies():
    def copies(x):
        views = x.permute(0, 2, 3, 1), x[:, 1:, ::2].permute(3, 1, 0, 2), x[..., 1:], x.mT[..., :3]
        filled = x[..., :1].expand_as(x), torch.full_like(x, -0.0), x.view(-1, 35, 2).flip(2)
        return [y.contiguous() for y in (*views, *filled)]

    assert_like_eager(copies, torch.randn(8, 11, 19, 70), rtol=0, atol=0)


def test_images_stay_channels_last_through_transposed_convolution_and_1d_pooling():
    model = nn.Sequential(
        nn.Conv1d(4, 16, 3), nn.MaxPool1d(2), nn.ConvTranspose1d(16, 16, 4, 2, 1), nn.AvgPool1d(2)
    )
    with npu.profile() as profile:
        assert_like_eager(model, torch.randn(2, 4, 21), options={"freeze": True})
    names = [task["name"].rpartition("_")[0] for task in profile.to_dict()["tasks"]]
    assert names.count("channelwise") == 2


def test_rows_and_distances():
    def run(x, points):
        sums = x.logsumexp(-1), x.logsumexp((0, 1), keepdim=True), x[3:].logsumexp(0)
        return *sums, (x / 0.7).softmax(-1), torch.cdist(points[:30], points[30:])

    x = torch.randn(6, 2500) * 30
    x[0], x[1, 7], x[2, 9] = -math.inf, math.inf, math.nan
    assert_like_eager(run, x, torch.randn(70, 9))


def test_topk_and_sort_give_eagers_indices_with_ties_and_without():
    def best(x):
        tops = *x.topk(5), x.topk(3, largest=False).indices, x[1].topk(1).values
        return (
            *tops,
            *x.sort(descending=True, stable=True),
            x.sort().indices,
            x[:, 2:].sort().values,
        )

    function, x = compiled(best), torch.randn(3, 777)
    x[1, 776], x[2, :3] = math.nan, torch.tensor([-math.nan, math.inf, -math.inf])
    for given in (x, x.round(), x.where(x < 2, math.nan)):
        torch.testing.assert_close(function(given), best(given), rtol=0, atol=0, equal_nan=True)
    assert set(placed()) == {"aicpu"}


def test_the_fast_path_of_transformer_layers():
    plain, early = (
        nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **settings).eval()
        for settings in ({}, {"norm_first": True, "activation": "gelu"})
    )

    def run(x, padding, causal):
        return (
            early(x, src_key_padding_mask=padding),
            plain(x, src_mask=causal, src_key_padding_mask=padding),
        )

    padding = torch.arange(7) >= torch.tensor([[7], [4], [0]])
    causal = torch.ones(7, 7, dtype=torch.bool).triu(1)
    assert_like_eager(run, torch.randn(3, 7, 16), padding, causal)
