"""Models that keep a KV cache, and the checks of it that hold on every device."""

import copy
import functools

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
import zoo

DEPTH = 16


def _scatter(cache, at, rows):
    cache.scatter_(2, at.view(1, 1, -1, 1).expand_as(rows), rows)


def _index_put(cache, at, rows):
    cache[:, :, at] = rows


def _for_each_sequence(cache, at, rows):
    cache[torch.arange(2)[:, None], :, torch.stack([at, at + 1])] = rows.transpose(1, 2)


def _through_views(cache, at, rows):
    cache[0].index_copy_(1, at, rows[0])
    cache[1:, :, at] = rows[1:]


def _slices(cache, at, rows):
    cache[:1, :, 1:5:2] = rows[:1]
    cache[1, :, 4] = rows[1, :, 0]


# Each puts two new rows in a cache of [2, heads, length, depth].
SPELLINGS = [
    lambda cache, at, rows: cache.index_copy_(2, at, rows),
    lambda cache, at, rows: cache[:, :, 3:5].copy_(rows),
    lambda cache, at, rows: cache.transpose(1, 2).index_copy_(1, at, rows.transpose(1, 2)),
    _scatter,
    _index_put,
    _for_each_sequence,
    _through_views,
    _slices,
]


def write_in_every_way(caches, at, x, weight):
    rows = x @ weight
    for write, cache in zip(SPELLINGS, caches, strict=True):
        write(cache, at, rows)
    return [nn.functional.scaled_dot_product_attention(x, cache, cache) for cache in caches]


class Decoder(nn.Module):
    """Attention over caches in buffers. Each layer counts its own length."""

    def __init__(self, *lengths):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(DEPTH, 3 * DEPTH) for _ in lengths)
        for layer, length in zip(self.layers, lengths, strict=True):
            layer.register_buffer("keys", torch.zeros(1, 1, length, DEPTH))
            layer.register_buffer("values", torch.zeros(1, 1, length, DEPTH))
            layer.register_buffer("filled", torch.tensor(0))

    def forward(self, x):
        for layer in self.layers:
            query, key, value = layer(x)[None, None].chunk(3, -1)
            at = torch.arange(len(x)) + layer.filled
            layer.filled.add_(len(x))
            layer.keys.index_copy_(2, at, key)
            layer.values.index_copy_(2, at, value)
            shown = torch.arange(layer.keys.shape[2]) <= at[:, None]
            attend = nn.functional.scaled_dot_product_attention
            x = x + attend(query, layer.keys, layer.values, shown)[0, 0]
        return x

    def prompt(self, x):
        return self(x)

    def state(self):
        return [buffer.clone() for buffer in self.buffers()]


def tokens(count, dtype=torch.float32):
    return torch.randn(count, DEPTH).to(dtype)


def copied_bytes(call):
    """By the name of each of the profile's copies."""
    with npu.profile() as profile:
        call()
    moved = {}
    for task in profile.to_dict()["tasks"]:
        if task["kind"] == "copy":
            moved[task["name"]] = moved.get(task["name"], 0) + task["bytes"]
    return moved


def _write_through_numpy(tensor):
    tensor.numpy()[..., 0, :] = 0.25


# What a user may do to a cache between two calls.
CHANGES = [
    lambda tensor: tensor.zero_(),
    lambda tensor: tensor.copy_(tensor.flip(-1)),
    lambda tensor: tensor.data[..., :1, :].fill_(2),
    lambda tensor: setattr(tensor, "data", torch.ones_like(tensor)),
    lambda tensor: torch.compile(lambda x: x.mul_(-1), backend="npu", options={"device": "host"})(
        tensor
    ),
    _write_through_numpy,
]


@torch.no_grad()
def assert_changes_are_seen(device, assert_close):
    model = Decoder(40)
    eager, fast = copy.deepcopy(model), torch.compile(model, backend="npu", options=device)
    for change in CHANGES:
        for _ in range(2):
            assert_close(fast(x := tokens(1)), eager(x))
        assert_close(model.state(), eager.state())
        for own in (model, eager):
            change(own.layers[0].values)
    kept = [own.layers[0].values.numpy() for own in (model, eager)]
    for number in (3, -3):
        for array in kept:
            array[:] = number
        assert_close(fast(x := tokens(1)), eager(x))
    assert npu.report().taken_over == 0


@torch.no_grad()
def assert_a_long_prompt_changes_nothing(device, assert_close, path=None):
    """Only the last layer's cache is too short. With a `path`, the model runs as a package."""
    model, first, second = Decoder(12, 6), tokens(4), tokens(4)
    eager = copy.deepcopy(model)
    if path:
        methods = {"prompt": {"args": (first,)}, "state": {"args": ()}}
        fast = npu.load(npu.export(model, (tokens(1),), path, methods=methods, options=device))
        prompt, state = fast.prompt, fast.state
    else:
        prompt = fast = torch.compile(model, backend="npu", options=device, dynamic=False)
        state = model.state
    assert_close(prompt(first), eager(first))
    before = state()
    with pytest.raises(IndexError, match=r"out of (range|bounds)") as error:
        prompt(second)
    assert "layers.1.keys" in "".join([str(error.value), *getattr(error.value, "__notes__", [])])
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert_close(fast(x := tokens(1)), eager(x))
    assert_close(state(), eager.state())
    if path:
        fast.reset_state()
        assert_close(fast(x), model(x))
    assert npu.report().ops["cpu"] == 0


class Choosing(Decoder):
    def forward(self, x, at):
        return super().forward(x).index_select(1, at)


@torch.no_grad()
def assert_a_later_error_changes_nothing(device, assert_close, path=None):
    """The op that fails runs on the CPU, after the layers that have computed the new rows."""
    model, x, at = Choosing(64), tokens(1), torch.tensor([3])
    eager, options = copy.deepcopy(model), device | {"cpu_ops": ["aten.index_select"]}
    if path:
        methods = {"state": {"args": ()}}
        fast = npu.load(npu.export(model, (x, at), path, methods=methods, options=options))
    else:
        fast = torch.compile(model, backend="npu", options=options)
    assert_close(fast(x, at), eager(x, at))
    before = fast.state()
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        fast(tokens(1), at + DEPTH)
    torch.testing.assert_close(fast.state(), before, rtol=0, atol=0)
    moved = copied_bytes(lambda: assert_close(fast(x, at), eager(x, at)))
    assert_close(fast.state(), eager.state())
    assert moved["outputs"] < model.layers[0].keys.nbytes / 4
    assert {fallback.op for fallback in npu.report().fallbacks} == {"aten.index_select.default"}


def llama(dtype):
    transformers = zoo.hugging_face()
    sizes = {"vocab_size": 90, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=1, pad_token_id=0
    )
    return transformers.LlamaForCausalLM(config).eval().to(dtype)


@torch.no_grad()
def bytes_of_a_token(model, device, length, assert_close, measure=copied_bytes):
    """What `measure` gives for the last step of `generate`, whose logits and cache are eager's."""
    torch.compiler.reset()
    fast, measured = torch.compile(model.forward, backend="npu", options=device), []

    def forward(**arguments):
        if arguments["input_ids"].shape[1] > 1:
            return model.forward(**arguments)
        results = []
        measured.append(measure(lambda: results.append(fast(**arguments))))
        return results[0]

    twin = copy.copy(model)
    twin.forward = functools.wraps(model.forward)(forward)
    ids = torch.tensor([[0, 0, 5], [7, 3, 8]])
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    settings |= {"cache_implementation": "static", "max_cache_len": length}
    answers = []
    for own in (twin, model):
        # The same tokens whatever the logits, which a random model leaves close together.
        forced = {"suppress_tokens": [token for token in range(90) if token != 9]}
        result = own.generate(ids, attention_mask=(ids != 0).long(), **settings, **forced)
        layer = result.past_key_values.layers[0]
        assert layer.keys.shape[2] == length
        answers.append([result.logits, layer.keys, layer.values])
    assert_close(*answers)
    assert npu.report().taken_over == 0
    return measured[-1]


@torch.no_grad()
def assert_padded_prompts_write_only_their_rows(device, assert_close, dtype):
    """The bucket is longer than the cache, and is built for a prompt that doesn't fit."""
    model = Decoder(24).to(dtype)
    model.layers[0].keys.normal_()
    eager = copy.deepcopy(model)
    fast = torch.compile(model, backend="npu", options=device | {"buckets": [32]}, dynamic=True)
    assert_close(fast(x := tokens(5, dtype)), eager(x))
    before = model.state()
    with pytest.raises(IndexError, match="out of bounds"):
        fast(tokens(30, dtype))
    torch.testing.assert_close(model.state(), before, rtol=0, atol=0)
    for count in (3, 7):
        assert_close(fast(x := tokens(count, dtype)), eager(x))
        assert_close(model.state(), eager.state())
    assert torch.equal(model.layers[0].keys[:, :, 15:], eager.layers[0].keys[:, :, 15:])
    report = npu.report()
    assert (report.builds + report.cache_hits, report.ops["cpu"]) == (2, 0), report


@torch.no_grad()
def assert_a_moving_slice_is_written_in_place(device, assert_close):
    def step(cache, start, x):
        cache[:, start : start + x.shape[1]] = x @ x.mT @ x
        return (x @ cache.mT).amax(-1)

    ours = torch.randn(2, 200, DEPTH)
    torch._dynamo.mark_static(ours)
    eagers, fast = ours.clone(), torch.compile(step, backend="npu", options=device, dynamic=True)
    for start, count in [(3, 4), (7, 3), (10, 5)]:
        x = torch.randn(2, count, DEPTH) / 2
        assert_close(fast(ours, start, x), step(eagers, start, x))
    assert_close(ours, eagers)
    assert torch.equal(ours[:, 15:], eagers[:, 15:]) and npu.report().ops["cpu"] == 0
    assert copied_bytes(lambda: fast(ours, start, x))["outputs"] < ours.nbytes / 4


def unusual_updates(a, b, skewed, flags, counts, returned, at, x):
    product = x @ a.T
    old = b[2].clone()
    b[2], b[5] = b[5].clone(), old  # rows that come from the state itself
    a[at - 9] = x @ x.T @ x
    a[1] = 0.1
    skewed[:, at] = product.T[:4]
    flags[at] = product[:, 0] > product[:, 0] - 1
    counts.index_put_((at[0],), at[1] * 3)
    returned.index_copy_(0, at, x)
    at.add_(1)
    return product + x @ a.T, returned


def only_a_write(cache, x):
    cache[2:4] = x


def assert_unusual_updates_are_right(device, assert_close):
    ours = [tokens(9), tokens(9), torch.randn(9, 4).T, torch.zeros(9, dtype=torch.bool)]
    ours += [torch.zeros(9, dtype=torch.int32).long(), tokens(9), torch.tensor([4, 2])]
    eagers = copy.deepcopy(ours)
    fast = torch.compile(unusual_updates, backend="npu", options=device)
    write = torch.compile(only_a_write, backend="npu", options=device)
    for mode in (torch.inference_mode, torch.inference_mode, torch.no_grad):
        with mode():
            x = tokens(2) / 4
            assert_close((fast(*ours, x), ours), (unusual_updates(*eagers, x), eagers))
            write(ours[0], x), only_a_write(eagers[0], x)
    for position in (1, 5):
        assert torch.equal(ours[position], eagers[position])
    assert torch.equal(ours[0][1:4], eagers[0][1:4])
    assert npu.report().ops["aicore"] > npu.report().ops["cpu"], npu.report()
