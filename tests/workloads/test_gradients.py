"""The gradients that `host` computes with its own kernels. Each test compiles one program."""

import math

import pytest
import torch
from torch.nn import functional

from support import compiled, placed
from torch_npu_backend._devices.host import draws


def results_and_gradients(function, inputs, changing_axes=()):
    torch.manual_seed(3)
    leaves = [x.clone().requires_grad_() for x in inputs]
    torch._dynamo.maybe_mark_dynamic(leaves[0], list(changing_axes))
    results = function(*leaves)
    floats = [y for y in results if y.requires_grad]
    grads = [torch.randn(y.shape, dtype=torch.float32).to(y.dtype) for y in floats]
    return [*results, *torch.autograd.grad(floats, leaves, grads)]


def assert_as_exact_as_eager(function, *inputs):
    """Both are held to float64's answer, and a second run must repeat the first bit for bit."""
    ours = compiled(function)
    got, again, eager = (results_and_gradients(f, inputs) for f in (ours, ours, function))
    exact = results_and_gradients(function, [x.double() for x in inputs])
    assert set(placed()) == {"aicore"}
    torch.testing.assert_close(got, again, rtol=0, atol=0)
    for index, (mine, theirs, right) in enumerate(zip(got, eager, exact, strict=True)):
        allowed = max(3 * (theirs - right).abs().max(), 2e-6 * right.abs().max())
        assert (mine - right).abs().max() <= allowed, index
    return ours


def test_convolutions():
    cases = [
        (functional.conv2d, (2, 3, 50, 47), (9, 3, 5, 5), {"stride": 2, "padding": 2}),
        (functional.conv2d, (3, 32, 13, 14), (32, 32, 3, 3), {"padding": 1}),
        (functional.conv2d, (2, 10, 8, 7), (16, 5, 1, 1), {"stride": 2, "groups": 2}),
        (functional.conv2d, (2, 3, 8, 7), (3, 1, 3, 2), {"padding": 1, "groups": 3}),
        (functional.conv1d, (2, 9, 17), (4, 9, 3), {"dilation": 2, "padding": 5}),
        (functional.conv3d, (2, 2, 4, 5, 6), (3, 2, 2, 3, 1), {"padding": (1, 0, 0)}),
        (functional.conv_transpose2d, (2, 5, 4, 3), (5, 6, 4, 2), {"stride": 2, "padding": 1}),
    ]

    def convolve(bias, *given):
        return [
            function(given[2 * at], given[2 * at + 1], None if at else bias, **settings)
            for at, (function, _, _, settings) in enumerate(cases)
        ]

    inputs = [torch.randn(shape) for _, *shapes, _ in cases for shape in shapes]
    assert_as_exact_as_eager(convolve, torch.randn(9), *inputs)


def test_an_image_block_with_its_channels_last():
    def block(x, wide, narrow):
        y = functional.max_pool2d(functional.conv2d(x, wide, padding=1), 3, 2, 1)
        return [functional.conv2d(y, narrow)]

    x = torch.randn(2, 32, 24, 24).to(memory_format=torch.channels_last)
    assert_as_exact_as_eager(block, x, torch.randn(32, 32, 3, 3), torch.randn(20, 32, 1, 1))


def test_an_image_block_whose_sizes_change():
    def block(x, weight):
        y = functional.batch_norm(
            functional.conv2d(x, weight, padding=1), None, None, training=True
        )
        return [y]

    x, weight = torch.randn(3, 4, 9, 10), torch.randn(5, 4, 3, 3)

    ours = compiled(block)
    for given in (x, x[:2, :, :7, :6].contiguous()):
        got, want = (results_and_gradients(f, [given, weight], [0, 2, 3]) for f in (ours, block))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert set(placed()) == {"aicore"}


def test_batch_norms():
    def normalise(x, rows, weight, bias):
        statistics = [x.new_full((5,), 0.5), x.new_full((5,), 2.0)]
        frozen = functional.batch_norm(x, x.new_ones(5), x.new_full((5,), 3.0), weight, bias)
        trained = functional.batch_norm(x, *statistics, weight, bias, True, 0.3)
        return [
            frozen,
            trained,
            functional.batch_norm(rows, None, None, training=True),
            *statistics,
        ]

    shapes = (7, 40), (5,), (5,)
    assert_as_exact_as_eager(normalise, torch.randn(4, 5, 6, 7) + 30, *map(torch.randn, shapes))


def test_what_only_aten_knows_the_answer_to_is_left_to_it():
    def refused(x, weight):
        return functional.conv_transpose2d(x, weight, stride=2, output_padding=2)

    def mixed(x, weight, bias):
        return functional.batch_norm(x, None, None, weight, bias, training=True)

    x = torch.ones(2, 2, 3, 3)
    with pytest.raises(RuntimeError, match="output padding must be smaller"):
        compiled(refused)(x, x + 1)
    with pytest.raises(RuntimeError, match="mixed dtype"):
        compiled(mixed)(x.bfloat16(), torch.ones(2), torch.ones(2).bfloat16())
    assert not compiled(lambda x: functional.instance_norm(x, eps=0.0))(x).any()
    assert set(placed()) == {"aicpu"}


def test_max_pooling_picks_eagers_element_among_ties_and_nans():
    def pool(x):
        return [
            *functional.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            *functional.max_pool3d(x, 2, return_indices=True),
        ]

    x = torch.randint(3, (2, 4, 9, 12)).float()
    x[torch.rand(x.shape) < 0.1] = math.nan
    x[0, :2, :4] = -math.inf
    got, want = (results_and_gradients(f, [x]) for f in (compiled(pool), pool))
    torch.testing.assert_close(got, want, equal_nan=True)
    assert set(placed()) == {"aicore"}


def test_attention():
    mask = torch.randn(2, 1, 101, 140)
    mask[0, 0, 3], mask[1, 0, :, 100:] = -math.inf, -math.inf

    def attend(query, key, value, long):
        attention = functional.scaled_dot_product_attention
        return [
            attention(query, key, value, mask.to(query.dtype), enable_gqa=True),
            attention(long, key, value.detach(), is_causal=True, scale=0.3),
            attention(query[:, :2, :5].detach(), key, value, is_causal=True),
        ]

    shapes = (2, 4, 101, 20), (2, 2, 140, 20), (2, 2, 140, 20), (2, 2, 250, 20)
    assert_as_exact_as_eager(attend, *map(torch.randn, shapes))


def test_a_wide_layer_and_losses_with_ignored_rows_and_weights():
    weight = torch.rand(6)

    def losses(x, rows, wide):
        return [
            functional.linear(rows, wide),
            functional.cross_entropy(x, labels),
            functional.cross_entropy(x, labels, weight.to(x.dtype), reduction="none"),
            functional.nll_loss(x, labels.abs() % 6, weight.to(x.dtype), ignore_index=2),
        ]

    labels = torch.tensor([0, -100, 5, 2, 2])
    inputs = [torch.randn(shape) for shape in ((5, 6), (90, 197), (203, 197))]
    ours = assert_as_exact_as_eager(losses, *inputs)
    labels[0] = 6
    with pytest.raises(IndexError):
        results_and_gradients(ours, inputs)


@pytest.mark.parametrize("words_before", [0, 1, 623])
def test_dropout_leaves_the_generator_as_eager_does(words_before):
    def drop(x):
        return functional.dropout(x, 0.1), functional.dropout(x[:3], 0.75), torch.rand(3)

    def run(function):
        torch.manual_seed(5)
        torch.rand(words_before)
        return function(torch.ones(41, 77)), torch.get_rng_state()

    torch.testing.assert_close(run(compiled(drop)), run(drop))
    assert set(placed()) == {"aicpu"}


def test_the_generators_layout_is_known_and_aten_draws_where_it_is_not(monkeypatch):
    found, tried = [], draws._tried
    monkeypatch.setattr(draws, "_tried", lambda library: found.append(tried(library)))
    x = torch.ones(41, 77)
    torch.manual_seed(5)
    got = compiled(lambda x: functional.dropout(x, 0.1))(x)  # by ATen, as nothing was bound
    torch.manual_seed(5)
    torch.testing.assert_close(got, functional.dropout(x, 0.1))
    assert found and all(found)
