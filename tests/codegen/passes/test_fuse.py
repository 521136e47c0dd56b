"""What becomes one task."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_npu_backend as npu
from support import assert_like_eager, compiled


def assert_one_task(function, *args):
    assert_like_eager(function, *args)
    assert (npu.report().tasks, npu.report().workspace_bytes) == (1, 0), npu.report()


def test_a_pointwise_chain():
    assert_one_task(lambda x, y: (x * x.sigmoid() + y).clamp(-1, 1), *torch.randn(2, 5, 7))


def test_pointwise_ops_around_a_reduction():
    assert_one_task(lambda x, y: (x - y).square().sum(-1).sqrt() + 1, *torch.randn(2, 5, 7))


def test_matmul_with_bias_activation_and_residual():
    layer = nn.Linear(16, 16)
    assert_one_task(lambda x: F.gelu(layer(x)) + x, torch.randn(2, 5, 16))


@pytest.mark.parametrize("groups", [1, 2, 8], ids=["dense", "grouped", "depthwise"])
def test_convolution_with_bias_batch_norm_residual_and_activation(groups):
    convolution, norm = nn.Conv2d(8, 8, 3, padding=1, groups=groups), nn.BatchNorm2d(8).eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    assert_one_task(lambda x: (norm(convolution(x)) + x).relu(), torch.randn(1, 8, 6, 6))


def test_views_cost_no_task():
    def model(x):
        first, second = x.view(2, 3, 8).transpose(0, 1).chunk(2, -1)
        return (first[1:, None] * second[:1].expand(2, 1, 2, 4)).squeeze(1).permute(2, 0, 1)

    assert_one_task(model, torch.randn(6, 8))
    assert npu.report().ops["aicore"] == 1


def test_matmul_reads_views_in_place():
    assert_one_task(lambda x, y: x.t()[1:] @ y[:, 2:10], *torch.randn(2, 12, 12))


def test_a_gather_from_a_batched_matmul_computes_only_what_it_picks():
    def relative_scores(query, table, picks):
        scores = torch.gather(query @ table.mT, 2, picks.expand(3, 9, 9))
        return scores / 4 + query @ query.mT + scores.mT

    query, table = torch.randn(3, 9, 20), torch.randn(3, 40, 20)
    picks, table[:, 0] = torch.randint(1, 40, (9, 9)), torch.nan  # a row that nothing picks
    assert assert_like_eager(relative_scores, query, table, picks).isfinite().all()
    kinds = [kernel["name"].rpartition("_")[0] for kernel in npu.report().kernels]
    assert (kinds.count("sampled_product"), kinds.count("matmul")) == (1, 1)
    with pytest.raises((IndexError, RuntimeError), match="index"):
        compiled(relative_scores)(query, table, picks + 40)
