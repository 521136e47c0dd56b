"""The NPU's own ops where they are accurate enough, and the layouts that fill its tiles."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_npu_backend as npu
from hexagon_support import V75, V81, assert_near, assert_on_npu, on_npu
from torch_npu_backend._devices.hexagon.imitations import IMITATIONS

OPTIONS = {"device": "hexagon"}


def attend(query, key, value, keep=None):
    def heads(x):
        return x.unflatten(2, (-1, 32)).transpose(1, 2)

    operands = map(heads, (query, key, value))
    y = functional.scaled_dot_product_attention(*operands, keep, enable_gqa=True)
    return y.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.scale = nn.LayerNorm(128), nn.Parameter(torch.rand(128))
        self.query, self.key, self.value = (nn.Linear(128, n) for n in (128, 64, 64))
        self.mlp = nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 128))

    def forward(self, x, keep):
        y = self.norm(x)
        x = x + attend(self.query(y), self.key(y), self.value(y), keep)
        return x + self.mlp(self.norm(x)) * self.scale


@pytest.mark.parametrize(("batch", "length"), [(1, 19), (2, 16)])
def test_a_block_takes_both_shortcuts(batch, length):
    keep = torch.rand(batch, 1, length, length) > 0.3
    keep[0, 0, 3] = False
    assert_on_npu(Block(), torch.randn(batch, length, 128), keep)
    assert (npu.report().careful, npu.report().guarded) == ([], [])


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_gelu_that_errs_too_much_is_given_up_and_the_estimate_follows(foreseen, monkeypatch):
    if not foreseen:
        monkeypatch.delitem(IMITATIONS, "gelu")
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    with torch.no_grad():
        model[1].weight *= 0.2
        model[1].bias.fill_(-2.4)  # where the NPU's table is a tenth off
        model[3].weight.fill_(0.5)
    x = torch.randn(16 + 8 * foreseen, 32)
    assert npu.estimate(model, x, options=OPTIONS | {"fallback": False}).shortcuts == ["gelu"]
    assert_on_npu(model, x, tolerance=0.01)
    (why,) = npu.report().careful
    assert "own gelu" in why and not npu.report().guarded
    assert ("in its trial" in why) != foreseen
    assert npu.estimate(model, x, options=OPTIONS | {"fallback": False}).shortcuts == []


def test_tiny_biases_keep_their_digits_in_a_later_call_with_small_values():
    linear, convolution = nn.Linear(64, 64), nn.Conv2d(4, 8, 3)
    block = nn.Sequential(nn.Hardtanh(-8, 8), nn.Linear(64, 64), nn.GELU(), linear)

    def layers(x):
        return linear(x), convolution(x.view(1, 4, 16, 32)), block(x)

    with torch.no_grad():
        for layer in (linear, convolution, block[1]):
            layer.bias *= 1e-3
        fast, x = on_npu(layers, fallback=False), torch.randn(32, 64)
        for scale in (3, 1e-3, 0):
            assert_near(fast(x * scale), layers(x * scale), 0.01)


def test_large_scores_in_a_later_call_get_the_careful_softmax():
    query, key, value = torch.randn(3, 1, 16, 64)
    fast = on_npu(attend, fallback=False)
    assert_near(fast(query, key, value), attend(query, key, value))
    assert not npu.report().careful
    large = functional.normalize(key.view(16, 2, 32), dim=2).view_as(key) * 40  # scores of 283
    assert_near(fast(large, large, value), attend(large, large, value))
    assert "own softmax" in npu.report().careful[0] and not npu.report().taken_over


def test_what_all_keys_share_costs_no_digits():
    query, key, value = torch.randn(3, 1, 64, 64).half().float()
    query[..., 0], key[..., 0] = 40, 40  # it adds 283 to every score of one head
    assert_on_npu(attend, query, key, value, tolerance=0.01)
    assert not npu.report().careful


@pytest.mark.parametrize(("batch", "heads", "soc"), [(1, 6, V75), (2, 2, V81)])
def test_one_token_attends_to_a_cache_that_is_not_copied(batch, heads, soc, tmp_path):
    def step(query, key, value, keys, values, position):
        keys.index_copy_(2, position, key)
        values.index_copy_(2, position, value)
        keep = (torch.arange(40) <= position).view(1, 1, 1, 40)
        return functional.scaled_dot_product_attention(query, keys, values, keep, enable_gqa=True)

    fast = on_npu(step, fallback=False, soc=soc, dump_dir=tmp_path)
    ours = torch.randn(2, batch, 2, 40, 32)
    for position, stale in ((17, 1), (0, 5), (39, 60_000)):  # the last one's score overflows
        ours[:, :, :, position] = stale
        token = [torch.randn(batch, n, 1, 32) for n in (heads, 2, 2)]
        eagers, given, at = ours.clone(), [x.clone() for x in ours], torch.tensor([position])
        assert_near((fast(*token, *given, at), *given), (step(*token, *eagers, at), *eagers))
        ours = eagers
    assert not (npu.report().guarded or npu.report().taken_over or npu.report().careful)
    text = next(tmp_path.rglob("*model.onnx.txt")).read_text()
    assert text.count("= ScatterND") == 1  # which marks the new row


def test_an_embedding_fetches_only_its_rows_and_checks_them():
    table, ids = nn.Embedding(20_000, 64), torch.tensor([[0, 19_999, 7]])
    assert npu.estimate(table, ids, options=OPTIONS).ddr_bytes < table.weight.numel() / 20
    fast = on_npu(table, fallback=False)
    assert_near(fast(ids), table(ids).detach())
    for bad in (-1, 20_000, 2**32):
        with pytest.raises(IndexError):
            fast(torch.tensor([[0, bad, 7]]))


def test_rearranged_convolutions_and_slices():
    long, strided, padded = nn.Conv1d(4, 8, 3, 1, 1), nn.Conv1d(8, 8, 5, 2), nn.Conv2d(4, 4, 3, 2)

    def layers(sound, image, pixels):
        capped = functional.relu6(padded(functional.pad(image * 9, (0, 1, 2, 1))))
        return strided(functional.gelu(long(sound))), capped, pixels[:, 1::2, ::2] * 2

    inputs = map(torch.randn, [(2, 4, 601), (1, 4, 8, 8), (2, 4, 6, 32)])
    assert_on_npu(layers, *inputs)
    assert (npu.report().careful, npu.report().guarded) == ([], [])


def test_tuning_takes_the_layout_with_the_lower_estimate(monkeypatch):
    from torch_npu_backend._devices.hexagon import build

    times, estimate = [], build.estimate_model

    def noting(*args):
        cost = estimate(*args)
        times.append(cost.microseconds)
        return cost

    monkeypatch.setattr(build, "estimate_model", noting)
    x = torch.randn(64, 256)
    cost = npu.estimate(
        nn.Sequential(nn.Linear(256, 256), nn.SiLU()), x, options=OPTIONS | {"tune": True}
    )
    assert times[0] != times[1] and cost.microseconds == min(times[:2])
