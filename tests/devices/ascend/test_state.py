"""A KV cache stays on the card, and the user's tensors still read right."""

import copy
import functools
import gc

import pytest
import torch

import state_support as support
import torch_npu_backend as npu
from ascend_support import launched, on_ascend
from hexagon_support import assert_near
from npu_codegen.targets.ascend import dispatch
from state_support import Decoder, copied_bytes, tokens
from support import placed

DEVICE = {"device": "ascend"}
close = functools.partial(assert_near, tolerance=1e-5)


@pytest.fixture(autouse=True)
def library_ops_only(monkeypatch):
    """Kernels take most of a build's time, and know nothing of state."""
    monkeypatch.setattr(dispatch, "_fused", lambda nest: None)


def traffic(cann, call):
    """The bytes sent and fetched. The profile must show what the double has counted."""
    before = cann.uploaded, cann.downloaded
    shown = copied_bytes(call)
    moved = cann.uploaded - before[0], cann.downloaded - before[1]
    return moved if moved == (shown["inputs"], shown["outputs"]) else None


def test_every_spelling_moves_only_rows(cann):
    ours = [torch.randn(2, 2, 64, 16) for _ in support.SPELLINGS]
    eagers, weight = copy.deepcopy(ours), torch.randn(16, 16) / 4
    fast = on_ascend(support.write_in_every_way, fallback=False, streams=2)
    for start in (0, 2, 5):
        rest = torch.tensor([start + 2, start]), torch.randn(2, 2, 2, 16), weight
        close(fast(ours, *rest), support.write_in_every_way(eagers, *rest))
        close(ours, eagers)
    assert sum(traffic(cann, lambda: fast(ours, *rest))) < ours[0].nbytes
    assert (npu.report().regions, set(placed())) == (1, {"aicore"})


def test_a_token_of_generate_moves_the_same_bytes_for_any_cache(cann):
    model, measure = support.llama(torch.float16), functools.partial(traffic, cann)
    near = functools.partial(assert_near, tolerance=0.01)
    short, long = (support.bytes_of_a_token(model, DEVICE, n, near, measure) for n in (32, 512))
    assert short == long and min(short) > 0
    assert {"aclnnInplaceScatterUpdate", "aclnnFusedInferAttentionScoreV2"} <= launched()
    assert "aclnnIndexCopy" not in launched()
    assert (npu.report().regions, set(placed())) == (1, {"aicore"})


@torch.no_grad()
def test_methods_share_the_cache_on_the_card(cann, tmp_path):
    model, methods = Decoder(256), {"prompt": {"args": (tokens(3),)}}
    path = npu.export(model, (tokens(1),), tmp_path / "m.npu", methods=methods, options=DEVICE)
    sessions, eagers = [npu.load(path), npu.load(path)], [model, copy.deepcopy(model)]
    for turn in range(3):
        before = cann.uploaded
        for loaded, eager in zip(sessions, eagers, strict=True):
            close(loaded.prompt(x := tokens(3)), eager(x))
            close(loaded(x := tokens(1)), eager(x))
        assert (cann.uploaded - before < model.layers[0].keys.nbytes) == (turn > 0)


def test_ops_on_the_cpu_between_and_after_the_layers(cann):
    model, weight = Decoder(64), tokens(16)
    eager = copy.deepcopy(model).requires_grad_(False)
    fast = on_ascend(lambda x: (model(x).tanh() @ weight).tanh(), cpu_ops=["aten.tanh"])
    for _ in range(3):
        close(fast(x := tokens(1)), (eager(x).tanh() @ weight).tanh())
    close(model.state(), eager.state())
    assert sum(traffic(cann, lambda: fast(x))) < model.layers[0].keys.nbytes / 4
    assert npu.report().regions == 2


def test_what_the_user_does_to_a_cache_is_seen(cann):
    support.assert_changes_are_seen(DEVICE, close)


@pytest.mark.parametrize("exported", [False, True])
def test_a_prompt_longer_than_the_cache(cann, exported, tmp_path):
    support.assert_a_long_prompt_changes_nothing(DEVICE, close, exported and tmp_path / "m.npu")


def test_an_error_after_the_layers(cann):
    support.assert_a_later_error_changes_nothing(DEVICE, close)


def step(cache, at, x):
    cache.index_copy_(0, at, x * 2)
    return x @ cache.T


@pytest.mark.parametrize("failing", ["aclrtMemcpy", "aclnnMatmul", "aclrtSynchronizeStream"])
def test_a_call_that_fails_changes_neither_side(cann, failing):
    fast, ours, eagers = on_ascend(step), torch.zeros(9, 16), torch.zeros(9, 16)
    close(fast(ours, at := torch.tensor([1]), x := tokens(1)), step(eagers, at, x))
    cann.failing = failing, 1
    with pytest.raises(npu.DeviceError, match=failing):
        fast(ours, at + 1, y := tokens(1))
    assert torch.equal(ours, eagers)
    close(fast(ours, at + 2, y), step(eagers, at + 2, y))


def test_of_two_writes_to_a_row_both_sides_keep_the_same(cann):
    fast, cache = on_ascend(step), torch.zeros(9, 16)
    for at in ([0, 1], [2, 2], [3, 4]):
        got = fast(cache, torch.tensor(at), x := tokens(2))
    close(got, x @ cache.T)


def test_parts_of_one_tensor_stay_on_the_card_and_go_with_it(cann):
    fast, at, x = (
        on_ascend(lambda a, b: step(a, at, x) + step(b, at, x)),
        torch.tensor([1]),
        tokens(1),
    )
    fast(*torch.zeros(2, 64, 16).clone().unbind())
    gc.collect()
    held = cann.leaks()["memory"]
    both = torch.randn(2, 64, 16)
    close(fast(both[0], both[1]), x @ both.sum(0).T)
    assert sum(traffic(cann, lambda: fast(both[0], both[1]))) < both[0].nbytes / 4  # noqa: F821
    assert cann.leaks()["memory"] == held + 2
    del both
    assert cann.leaks()["memory"] == held


def test_padded_prompts(cann):
    near = functools.partial(assert_near, tolerance=0.01)
    support.assert_padded_prompts_write_only_their_rows(DEVICE, near, torch.float16)
    assert {"aclnnInplaceIndexCopy", "aclnnFusedInferAttentionScoreV2"} <= launched()


def test_unusual_updates(cann):
    support.assert_unusual_updates_are_right(DEVICE, close)
