"""The inputs on which the NPU, left to itself, gives wrong answers or crashes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_npu_backend as npu
from hexagon_support import (
    V75,
    V81,
    assert_falls_back,
    assert_near,
    assert_on_npu,
    fallen,
    on_npu,
    reasons,
)
from support import placed

LOWEST = torch.finfo(torch.float32).min


def test_the_emulator_computes_in_float16_without_being_told_a_chip():
    x = torch.full((8,), 1 + 2**-10)
    assert (on_npu(lambda x: x + 2048)(x) == 2050).all()  # float32 would give 2049.001
    assert npu.report().mode == "emulator"


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


def spelled_out_layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)


def test_norms_of_values_whose_squares_overflow():
    rms = RmsNorm()

    def norms(x):
        return rms(x), spelled_out_layer_norm(x), x.norm(dim=-1), F.normalize(x), x.abs().mean()

    x = 1000 * torch.randn(4, 64)
    x[0] = 0
    assert_on_npu(norms, x)


def test_gelu_spelled_out():
    def gelus(x):
        exact = x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))
        return exact, 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    assert_on_npu(gelus, torch.linspace(-4, 4, 64))


@pytest.mark.parametrize("soc", [V75, V81])
def test_softmax_of_rows_far_from_zero(soc):
    offsets = torch.tensor([0, -20, -100, 30, 100, 300])[:, None]
    scores = (2 * torch.randn(1, 1, 6, 257) + offsets).half().float()
    # The watch can't know that these inputs lose nothing in float16, and would decline them.
    assert_on_npu(lambda x: (x.softmax(-1), x.log_softmax(-1)), scores, soc=soc, precision="fp16")


def test_softmax_of_very_short_and_very_long_rows():
    rows = [torch.randn(shape) / 4 for shape in ((3, 1), (2, 3, 5), (1, 2**14), (1, 70_000))]
    rows[-1][0, 0] = 6  # or every result would be subnormal
    assert_on_npu(lambda *rows: [x.softmax(-1) for x in rows], *rows, tolerance=1e-2)


def test_gelu_in_each_tiling():
    inputs = [torch.randn(shape) for shape in ((2, 6, 10), (5, 256), (5, 7), (1, 2, 3, 4))]
    assert_on_npu(lambda *inputs: [F.gelu(x) for x in inputs], *inputs)


def test_activations_after_a_matmul_keep_their_digits():
    layer = nn.Linear(384, 1536)

    def activations(x):
        return F.gelu(layer(x[0])).clamp(max=0), layer(x[1]).sigmoid(), layer(x[2, :1] / 8).tanh()

    assert_on_npu(activations, torch.randn(3, 32, 384), tolerance=3e-3)


def test_functions_at_the_ends_of_their_domains():
    x = torch.tensor([-6e4, -100, 1])
    assert_on_npu(lambda x: (x.exp(), x.atan(), x.sigmoid(), F.gelu(x)), x)
    beyond, undefined = "beyond float16's range", "is negative, or too small"
    cases = (torch.exp, 100, beyond), (torch.log, 0, undefined), (torch.log, -1, undefined)
    for function, extreme, because in cases:
        torch.compiler.reset()
        x = torch.tensor([extreme, 1.0])
        with pytest.warns(UserWarning, match=because):
            torch.testing.assert_close(on_npu(function)(x), function(x), equal_nan=True)


def attend_twice(q, k, v, mask):
    by_hand = torch.softmax(q @ k.mT / 4 + mask, -1) @ v
    return by_hand, F.scaled_dot_product_attention(q, k, v, mask)


@pytest.mark.parametrize("soc", [V75, V81])
def test_masks_as_inputs(soc):
    q, k, v = torch.randn(3, 1, 2, 8, 16)
    fast = on_npu(attend_twice, fallback=False, soc=soc)
    for hidden in (LOWEST, -math.inf, -1e9, -65504.0, -1e4):
        mask = torch.full((1, 1, 8, 8), hidden).triu(1)
        assert_near(fast(q, k, v, mask), attend_twice(q, k, v, mask), label=hidden)
    assert npu.report().builds == 1


@pytest.mark.parametrize("soc", [V75, V81])
def test_masks_as_constants(soc):
    def masked(scores, keep):
        causal = torch.full((8, 8), LOWEST).triu(1)
        return (
            (scores + causal).softmax(-1),
            (scores + (1.0 - keep) * LOWEST).softmax(-1),
            (scores + causal + (1.0 - keep) * LOWEST).softmax(-1),
            scores.masked_fill(keep == 0, -math.inf).softmax(-1),
        )

    assert_on_npu(masked, 3 * torch.randn(2, 8, 8), (torch.arange(8) < 5).float(), soc=soc)


@pytest.mark.parametrize("soc", [V75, V81])
def test_fully_masked_rows_are_as_in_eager(soc):
    def two_layers(x, mask):
        for _ in range(2):
            x = x + F.scaled_dot_product_attention(x, x, x, mask)
        return x

    x, fast = torch.randn(1, 2, 8, 16), on_npu(two_layers, fallback=False, soc=soc)
    visible = torch.ones(1, 1, 8, 8).tril().bool() & (torch.arange(8) >= 3)
    for hidden in (-math.inf, LOWEST):
        mask = torch.where(visible, 0, hidden)
        assert_near(fast(x, mask), two_layers(x, mask), label=hidden)


def test_an_infinity_that_is_no_mask_is_not_clamped():
    x = torch.randn(4, 4)
    assert_falls_back(
        lambda x: (x @ x).masked_fill(x > 0, -math.inf), x, because="range", regions=1
    )
    assert fallen() == ["aten.masked_fill.Scalar"]


def test_guards_against_nan_and_inf_stay_on_the_cpu():
    x = torch.tensor([1, math.nan, math.inf, -math.inf])
    guards = lambda x: (x.isnan(), x.isinf(), x.nan_to_num(0, 1, -1))  # noqa: E731
    assert_falls_back(guards, x, because="no NaN or infinity", regions=0)


@pytest.mark.parametrize(
    ("x", "y", "because"),
    [
        (math.nan, 1, "an input is NaN or beyond"),
        (1, math.inf, "an input is NaN or beyond"),
        (1e5, 10, "an input is NaN or beyond"),
        (1e-3, 1e-9, "too small for float16"),
        (6e4, 0.25, "a value is beyond"),
        (1e3, 6e4, "a value is beyond"),
    ],
)
def test_floats_that_float16_cannot_hold_go_to_the_cpu_for_that_call(x, y, because):
    fast, plain = on_npu(torch.div), torch.tensor([3.0, 4.0])
    x, y = torch.tensor([x, 2.0]), torch.tensor([y, 4.0])
    assert_near(fast(plain, plain + 1), plain / (plain + 1))
    assert reasons() == []
    with pytest.warns(UserWarning, match=because):
        torch.testing.assert_close(fast(x, y), x / y, equal_nan=True)
    assert because in reasons()[0]


def test_a_call_that_the_npu_cannot_hold_raises_without_fallback():
    with pytest.raises(npu.UnsupportedError, match="float16"):
        on_npu(torch.div, fallback=False)(torch.tensor([1e5, 1]), torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*too small for float16")
def test_tiny_constants_stay_on_the_cpu():
    x = torch.tensor([1e-3, 0])
    assert_falls_back(lambda x: (x / 1e-9, x / (x.flip(0) + 1e-9)), x, because="too small")
    assert npu.report().taken_over == 1  # the sum runs on the NPU, whose watch sees the divisor
    assert set(fallen()) == {"aten.div.Tensor"}


def test_rotary_tables_are_computed_on_the_cpu_before_the_region():
    def rotate(x, weight, positions):
        frequencies = torch.tensor([[1.0], [0.31], [0.1], [0.03]])
        angles = (frequencies @ positions[None].float()).T
        return (x @ weight * angles.cos() + x * angles.sin()) @ weight

    arguments = torch.randn(6, 4), torch.randn(4, 4), torch.arange(6) + 3001
    assert_falls_back(rotate, *arguments, because="angles", regions=1)
    assert placed()["aicore"] == 5


def test_any_other_product_over_one_element_stays_on_the_npu():
    function = lambda x, weight: (x @ weight).logcumsumexp(0)  # noqa: E731
    assert_falls_back(function, torch.randn(6, 1), torch.randn(1, 4), because="no such op")
    assert fallen() == ["aten.logcumsumexp.default"]


@pytest.mark.parametrize("value", [2**31, -(2**40), 100_000])
def test_int64_that_would_wrap_goes_to_the_cpu(value):
    fast, small = on_npu(lambda x: x * x + 1), torch.tensor([-30_000, 7])
    assert torch.equal(fast(small), small * small + 1)
    assert reasons() == []
    large = torch.tensor([value, 7])
    with pytest.warns(UserWarning, match="integer input is too large"):
        assert torch.equal(fast(large), large * large + 1)


def test_int64_constants_beyond_int32():
    assert_falls_back(lambda x: x + 2**40, torch.arange(3), because="int32", regions=0)


def test_bad_indices_raise_as_in_eager():
    table = nn.Embedding(10, 4)
    fast = on_npu(table, fallback=False)
    assert_near(fast(torch.tensor([0, 9])), table(torch.tensor([0, 9])))
    for bad in (10, -1, 2**32):
        with pytest.raises(IndexError):
            fast(torch.tensor([0, bad]))


def test_an_index_just_outside_a_long_table_raises():
    """In float16 it would equal its neighbour inside."""
    table, fast = torch.randn(70_001), on_npu(lambda table, at: table[at], fallback=False)
    inside = torch.tensor([70_000, -70_001, -1])
    assert_near(fast(table, inside), table[inside])
    for bad in (70_001, -70_002):
        with pytest.raises(IndexError):
            fast(table, torch.tensor([0, bad, 1]))


def test_a_bad_constant_index_raises_as_in_eager():
    with pytest.raises(IndexError):
        on_npu(lambda x: x[torch.arange(3) * 2] + 1)(torch.randn(4))


def test_weights_beyond_float16_keep_their_layer_on_the_cpu():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data[0, 0] = 1e6
    assert_falls_back(model, torch.randn(2, 4), because="beyond float16's range", regions=1)
    assert placed() == {"aicore": 1, "cpu": 1}


def test_empty_tensors_never_reach_the_npu():
    def function(x, empty):
        return empty @ x, empty.clone(), torch.cat([empty, x]) * 2, empty.sum(0)

    assert_falls_back(function, torch.randn(3, 3), torch.empty(0, 3), because="empty")


@pytest.mark.parametrize(
    ("function", "because"),
    [
        (lambda x: x.double() * 2, "f64"),
        (lambda x: x.cumprod(0), "no such op"),
        (lambda x: x.isnan(), "no NaN"),
        (lambda x: x.argmax(1), "all of its digits"),
        (lambda x: x.prod(1), "no product"),
        (lambda x: x.long() // 2, "no fmod"),
        (lambda x: x.abs().to(torch.uint8) + 1, "no u8"),
    ],
)
def test_what_the_npu_lacks(function, because):
    assert_falls_back(function, 4 * torch.randn(3, 4), because=because, regions=0)


def test_batch_norm_with_a_tiny_variance_is_folded():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps=1e-12), nn.ReLU()).eval()
    model[0].weight.data *= 1e-5
    model[0].bias.data *= 1e-5
    model[1].running_var.fill_(1e-10)
    assert_on_npu(model, torch.randn(1, 3, 8, 8))


def test_a_bias_of_negative_zeros():
    layer = nn.Linear(16, 16)
    layer.bias.data = torch.tensor([-0.0, -1e-9] * 8)
    layer.weight.data[0] *= 0
    assert_on_npu(layer, torch.randn(6, 16) * 2e-4)


def test_a_graph_of_constants_is_computed_once_and_returned_fresh():
    fast, x = on_npu(lambda x: torch.ones_like(x).cumsum(0), fallback=False), torch.empty(3)
    fast(x).zero_()
    assert fast(x).tolist() == [1, 2, 3]
    assert (npu.report().regions, npu.report().builds, placed()) == (0, 0, {})
