"""Of a KV cache, only new rows come back, and only those are narrowed and measured."""

import copy
import functools

import pytest
import torch

import state_support as support
import torch_npu_backend as npu
from hexagon_support import assert_near, fallen, on_npu
from state_support import Decoder, copied_bytes, tokens
from support import placed
from torch_npu_backend._devices.hexagon import state

DEVICE = {"device": "hexagon"}
near = functools.partial(assert_near, tolerance=0.01)


@pytest.fixture
def scanned(monkeypatch):
    """The size of each tensor of state whose extremes are looked for."""
    sizes, extremes = [], state.extremes
    monkeypatch.setattr(state, "extremes", lambda x: sizes.append(x.numel()) or extremes(x))
    return sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_spelling_returns_only_rows(dtype):
    ours = [torch.randn(2, 2, 64, 16).to(dtype) for _ in support.SPELLINGS]
    eagers, fast = copy.deepcopy(ours), on_npu(support.write_in_every_way, fallback=False)
    weight = torch.randn(16, 16).to(dtype) / 4
    for start in (0, 2, 5):
        rest = torch.tensor([start + 2, start]), torch.randn(2, 2, 2, 16).to(dtype), weight
        near(fast(ours, *rest), support.write_in_every_way(eagers, *rest))
        near(ours, eagers)
    assert all(torch.equal(a[:, :, 9:], b[:, :, 9:]) for a, b in zip(ours, eagers, strict=True))
    assert copied_bytes(lambda: fast(ours, *rest))["outputs"] < ours[0].nbytes
    assert (npu.report().regions, set(placed())) == (1, {"aicore"})


def test_a_token_of_generate_returns_the_same_bytes_for_any_cache():
    model = support.llama(torch.float16)
    short, long = (support.bytes_of_a_token(model, DEVICE, n, near) for n in (8, 256))
    assert short["outputs"] == long["outputs"] > 0
    assert npu.report().regions == 1 and not {"aten.index_copy.default", "aten.copy_.default"} & {
        *fallen()
    }


def test_the_last_rows_of_a_long_cache():
    def step(cache, at, x):
        cache.index_copy_(1, at, x * 2)
        return x @ cache.mT

    cache, at, x = torch.zeros(3, 30_001, 16), torch.tensor([30_000, 4097]), torch.randn(3, 2, 16)
    want = step(eagers := cache.clone(), at, x)
    near((on_npu(step, fallback=False)(cache, at, x), cache), (want, eagers))
    assert set(placed()) == {"aicore"} and not npu.report().guarded


def test_rows_that_are_an_input_keep_every_digit():
    def step(cache, at, rows, x):
        cache.index_copy_(0, at, rows)
        return x @ cache.T

    cache, at, rows, x = torch.randn(9, 16), torch.tensor([7, 2]), tokens(2), tokens(3)
    want = cache.index_copy(0, at, rows)
    near(on_npu(step, fallback=False)(cache, at, rows, x), x @ want.T)
    assert torch.equal(cache, want) and set(placed()) == {"aicore"}


def test_prompts_and_tokens_share_one_narrowed_cache(scanned):
    model = Decoder(64)
    eager, fast = copy.deepcopy(model), on_npu(model, dynamic=False, fallback=False)
    for count in (3, 1, 3, 1, 1):
        if model.layers[0].filled == 4:  # both programs have had their trials
            scanned.clear()
        near(fast(x := tokens(count)), eager(x).detach())
    assert max(scanned) == 3 * support.DEPTH


def test_ops_on_the_cpu_between_and_after_the_layers(scanned):
    model, weight, x = Decoder(64, 64), tokens(16), tokens(1)
    eager = copy.deepcopy(model)
    fast = on_npu(lambda x: (model(x).tanh() @ weight).tanh(), cpu_ops=["aten.tanh"])
    for _ in range(2):
        near(fast(x), (eager(x).tanh() @ weight).tanh().detach())
    near(model.state(), [tensor.detach() for tensor in eager.state()])
    scanned.clear()
    assert copied_bytes(lambda: fast(x))["outputs"] < model.layers[0].keys.nbytes / 4
    assert npu.report().regions == 2 and max(scanned) == support.DEPTH


def test_the_watch_follows_the_rows():
    def step(cache, at, rows, x):
        cache.index_copy_(0, at, rows)
        return x @ cache.T

    ours, at, x = torch.zeros(9, 16), torch.tensor([2]), tokens(3)
    eagers, fast = ours.clone(), on_npu(step)

    def write(row, rows):
        near(fast(ours, at + row, rows, x), step(eagers, at + row, rows, x))
        return npu.report().taken_over

    assert write(0, tokens(1)) == 0
    with pytest.warns(UserWarning, match="beyond float16's range"):
        assert write(1, tokens(1) * 1e6) == 1
    assert write(2, tokens(1)) == 2  # the CPU's row is in the cache
    assert write(1, tokens(1)) == 3
    assert write(3, tokens(1)) == 3
    assert torch.equal(ours, eagers)


def test_extremes_shrink_when_their_row_is_overwritten():
    tensor, mirror = torch.tensor([[1.0, -9.0], [2.0, 3.0]]), state.Mirror()
    view = {"input": 0, "shape": [2, 2], "strides": [2, 1], "offset": 0}
    narrowed = state.bring_up_to_date(mirror, tensor)
    for row, values in [(0, [0.5, 1.0]), (1, [7.0, 0.0]), (0, [1.0, 2.0]), (1, [1.5, 1.5])]:
        state.write_rows([state.Rows(view, (row,), torch.tensor(values))], [tensor], {0: mirror})
        assert narrowed.ends == [tensor.min(), tensor.max()]
        assert torch.equal(narrowed.values, tensor.half())


def test_what_the_user_does_to_a_cache_is_seen():
    support.assert_changes_are_seen(DEVICE, near)


@pytest.mark.parametrize("exported", [False, True])
def test_a_prompt_longer_than_the_cache(exported, tmp_path):
    support.assert_a_long_prompt_changes_nothing(DEVICE, near, exported and tmp_path / "m.npu")


@pytest.mark.parametrize("exported", [False, True])
def test_an_error_after_the_layers(exported, tmp_path):
    support.assert_a_later_error_changes_nothing(DEVICE, near, exported and tmp_path / "m.npu")


def test_padded_prompts():
    support.assert_padded_prompts_write_only_their_rows(DEVICE, near, torch.float32)


def test_a_moving_slice():
    support.assert_a_moving_slice_is_written_in_place(DEVICE, near)


def test_unusual_updates():
    support.assert_unusual_updates_are_right(DEVICE, near)
