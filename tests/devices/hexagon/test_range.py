"""The range watch. An ordinary call stays on the NPU, and the CPU takes one that float16 spoils."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_npu_backend as npu
from hexagon_support import V75, V81, assert_near, on_npu, reasons
from support import placed

LOWEST = torch.finfo(torch.float32).min
attend = F.scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings("ignore:.*PyTorch runs a region")


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


X, W, U = draw(6, 16), draw(16, 16, seed=1) / 4, draw(16, 16, seed=2) / 4
Q, K, V = draw(3, 1, 2, 6, 16, seed=3)
IMAGE, FILTERS = draw(1, 4, 6, 6), draw(4, 4, 3, 3, seed=4) / 6
ONE_ROW = torch.tensor([1.0, 0, 0, 0, 0, 0])[:, None]
LAYER, BLANK = nn.Linear(16, 16), nn.Linear(16, 16)
LAYER.weight.data, BLANK.weight.data = U.clone(), U * 0
CAUSAL = torch.ones(6, 6).tril()
FEW = (torch.arange(16) < 4).float()
# Frozen, so that they are judged when a program is built.
TABLE, SCALES, MEANS, SPREADS = map(
    nn.Parameter,
    (X * torch.tensor([[1, 1, 1, 2e-7, 1e-9, 0]]).T, FEW * 1e4 + 1e-3, FEW * 1e3, 100 - FEW * 99),
)
UNEVEN, PADDED = nn.Linear(16, 16), nn.Embedding.from_pretrained(X * (1 - ONE_ROW))
UNEVEN.weight.data, UNEVEN.bias.data = U * (1 - FEW + 1e-4)[:, None], X[0] * (1 - FEW + 1e-6)


def normalized(h):
    return h / h.sum(-1, keepdim=True)


def unscalable_norm(h):
    """GELU cares about scale, so what overflows before it can't be rescaled."""
    return F.layer_norm(F.gelu(h), (16,))


# A function, its ordinary arguments, and those that float16 can't compute it for.
CASES = {
    "overflow under a norm": (lambda x: unscalable_norm(x @ (W * 40)), [X], [X * 3e3]),
    "overflow that a sum hides": (lambda x, y: (x @ W * 8 + y).tanh(), [X, X], [X * 9e3, X * 9e3]),
    "overflow that a factor hides": (lambda x: x @ (W * 50) / 100 @ U, [X], [X * 2e3]),
    "overflow before a relu": (lambda x: (x @ (W * 50)).relu() / 64, [X], [X * 2e3]),
    "overflow in a convolution": (
        lambda x, w: F.conv2d(F.conv2d(x, w).relu(), w / 1e3),
        [IMAGE, FILTERS * 30],
        [IMAGE * 4e3, FILTERS * 30],
    ),
    "overflow in a variance": (lambda x: (x @ W).square().mean(-1).sqrt(), [X], [X * 400]),
    "overflow in a sum": (lambda x: (x @ W).abs().sum() / 96, [X], [X * 4e3]),
    "overflow in an exponential": (lambda x: normalized((x @ W).exp()), [X], [X * 9]),
    "overflow in a power": (lambda x: (x @ W).abs().pow(2.5).sqrt(), [X], [X * 99]),
    "overflow in attention": (attend, [Q, K, V], [Q * 400, K * 400, V]),
    "large divisor": (lambda x, n: x @ W / n, [X, ONE_ROW + 2], [X * 1e3, ONE_ROW + 3e4]),
    "tiny result": (lambda x: x @ (W / 1e3) @ (U / 1e3), [X * 1e3], [X]),
    "result that vanishes": (lambda x: x @ (W / 1e3) @ (U / 1e3), [X * 1e3], [X / 1e3]),
    "tiny layer that is scaled up": (lambda x: x @ (W / 1e3) @ (U * 1e4), [X], [X / 3e3]),
    "tiny row under a norm": (
        lambda x: F.layer_norm(x @ W, (16,), eps=1e-20),
        [X],
        [X * (1 - ONE_ROW + 1e-7)],
    ),
    "tiny row that is scaled up before a norm": (
        lambda x: F.rms_norm(x @ (W * 4e3), (16,), eps=1e-7),
        [X],
        [X * (1 - ONE_ROW + 3e-8)],
    ),
    "tiny row of an input": (F.normalize, [X * (1 - ONE_ROW)], [X * (1 - ONE_ROW + 1e-9)]),
    "tiny row of a table": (
        lambda ids: F.embedding(ids, TABLE) * 1e4,
        [torch.tensor([0, 4])],
        [torch.tensor([3, 4])],
    ),
    "row of a table that vanishes under a norm": (
        lambda ids: F.layer_norm(F.embedding(ids, TABLE), (16,), eps=1e-20),
        [torch.tensor([0, 1])],
        [torch.tensor([0, 4])],
    ),
    "tiny slice under a norm": (
        lambda x: F.layer_norm(x[:1], (16,)),
        [X],
        [X * (1 - ONE_ROW + 2e-7)],
    ),
    "first row that vanishes": (
        lambda x, at: LAYER.weight @ x[at].T,
        [X, torch.tensor([0])],
        [X * (1 - ONE_ROW + 1e-9), torch.tensor([0])],
    ),
    "tiny features that are scaled up": (lambda x: x * SCALES, [X / 9], [X * (1 - FEW + 1e-7)]),
    "tiny outputs of a layer": (lambda x: UNEVEN(x)[:, :4] * 1e4, [X * 300], [X]),
    "terms that cancel": (lambda x, y: (x - y) @ W, [X, X.flip(0)], [X + 1e3, X.flip(0) + 1e3]),
    "distance that is scaled up": (
        lambda x, y: (x @ W - y @ W) * 1e3,
        [X, X.flip(0)],
        [X, X * 1.002],
    ),
    "feature with a large mean": (
        lambda x: (x - MEANS) / SPREADS @ W,
        [X * SPREADS.data],
        [X * SPREADS.data + MEANS.data],
    ),
    "even row under a norm": (lambda x: F.layer_norm(x, (16,)) @ W, [X], [X + 1e3 * ONE_ROW]),
    "tiny squares": (lambda x: x / ((x @ W).square().mean(-1, True).sqrt() + 1e-4), [X], [X / 9e3]),
    "tiny probability": (lambda x: -(x @ W).softmax(-1).clamp(min=1e-12).log(), [X], [X * 9]),
    "tail of gelu": (lambda x, b: F.gelu(x @ W / 9 + b), [X, ONE_ROW], [X, ONE_ROW * 0 - 4]),
    "root of a negative number": (lambda x: (x.abs() @ W.abs() - 1).sqrt(), [X + 3], [X / 4]),
    "zero over zero": (lambda x, n: x @ W * n / n, [X, ONE_ROW + 1], [X, ONE_ROW]),
    "logarithm of zero": (lambda x: (x.abs() @ W.abs()).log() / 9, [X], [X * (1 - ONE_ROW)]),
    "zero to a power": (lambda x, n: (x @ W.abs()).pow(n), [X.abs(), ONE_ROW], [X * 0, ONE_ROW]),
    "large angle": (lambda x: (x @ W * 3).cos(), [X], [X * 200]),
    "large float that becomes an integer": (
        lambda x, n: ((x @ W > 99) + n).long(),
        [X, ONE_ROW * 7],
        [X, ONE_ROW * 4097],
    ),
    "positions that are subtracted": (
        lambda x, n: x @ W + (n.float() - n.float().T)[:, :1],
        [X, torch.arange(6)[:, None]],
        [X, torch.arange(6)[:, None] + 9001],
    ),
    "terms that are no mask": (
        lambda a, b: (a - b).softmax(-1) @ W,
        [X, X / 2],
        [X - 9e3 * (X > 1), -9e3 * (X > 1)],
    ),
    "row far from zero": (lambda x: x.softmax(-1) @ W, [X], [X + 3e3 * ONE_ROW]),
    "row below the mask's level": (lambda x: x.softmax(-1) @ W, [X], [X - 1e5 * ONE_ROW]),
    "row of minus infinity": (lambda x: x.softmax(-1) @ W, [X], [X + (1 - ONE_ROW).log()]),
    "hidden keys that outweigh a mask": (
        attend,
        [Q, K, V, CAUSAL.log()],
        [Q, K * (1 + 9e3 * ONE_ROW.flip(0)), V, CAUSAL * 2e4 - 2e4],
    ),
    "bias that is low along a row": (attend, [Q, K, V, CAUSAL], [Q, K, V, CAUSAL - 400 * ONE_ROW]),
    "bias that grows with the position": (
        lambda x, n: (x @ X.T / 4 + n / 2).softmax(-1),
        [X, torch.arange(6)],
        [X, torch.arange(6) + 900],
    ),
    "one unlikely class": (
        lambda x, label: (x @ W).softmax(-1).gather(1, label),
        [X, ONE_ROW.long()],
        [X - W[:, 0] * 30, ONE_ROW.long() * 0],
    ),
    "root of a tiny mean": (lambda x: (x @ W).relu().pow(3).mean(-1).pow(1 / 3), [X], [X / 80]),
    "sign of a tiny input": (lambda x: x.sign() @ W, [X], [X * (1 - ONE_ROW + 1e-9)]),
    "mask times a fraction": (
        lambda x, keep: (x @ X.T + (1 - keep) * LOWEST).softmax(-1),
        [X / 4, CAUSAL],
        [X / 4, CAUSAL + (1 - CAUSAL) * 0.9999],
    ),
    "mask that keeps all, or nearly": (
        lambda x, keep: (x @ X.T + (1 - keep) * -1e4).amax(-1),
        [X, torch.ones(6, 6)],
        [X, torch.ones(6, 6) * 0.9999],
    ),
}
ON_BOTH_CHIPS = [name for name in CASES if name.startswith("overflow")]


@pytest.mark.parametrize(
    ("name", "soc"), [*((name, V75) for name in CASES), *((name, V81) for name in ON_BOTH_CHIPS)]
)
def test_the_cpu_takes_only_the_call_that_float16_would_spoil(name, soc):
    function, ordinary, extreme = CASES[name]
    fast = on_npu(lambda *arguments: function(*arguments), soc=soc)
    assert_near(fast(*ordinary), function(*ordinary), 0.02)
    assert (set(placed()), reasons()) == ({"aicore"}, [])
    assert_near(fast(*extreme), function(*extreme), 1e-6)
    assert npu.report().taken_over == 1
    assert "ran on the CPU in a call" in reasons()[0]
    assert "taken over" in str(npu.report())
    assert_near(fast(*ordinary), function(*ordinary), 0.02)
    assert npu.report().taken_over == 1


STAYING = {
    "zeros": (lambda x: x @ W @ U, X * 0),
    "a dead relu": (lambda x: (x @ W.abs()).relu(), -X.abs()),
    "a layer after a dead relu": (lambda x: (x @ W.abs()).relu() @ LAYER.weight, -X.abs()),
    "a layer that starts as zeros": (lambda x: x @ U @ BLANK.weight, X),
    "a small sine": (lambda x: (x @ W).sin(), X / 3e3),
    "large values in an elu": (lambda x: [f(x @ W) for f in (F.elu, F.selu, F.celu)], X * 20),
    "equal terms": (lambda x: x @ W - x.flip(0) @ W, X[:1].repeat(6, 1)),
    "a part of zeros": (lambda x: x[:1] @ LAYER.weight, X * 0),
    "a part of a dead relu": (lambda x: (x @ W.abs()).relu()[:, :3] + 0, -X.abs()),
    "a threshold that nothing passes": (lambda x: F.threshold(x @ W, 99, 0), X),
    "a black border": (lambda x: F.pad(x, (1, 1), "replicate") @ W[:6], F.pad(X[:, :2], (1, 1))),
    "padding in two tables": (
        lambda ids: F.layer_norm(PADDED(ids) + PADDED(ids.flip(0)), (16,), eps=1e-12),
        torch.tensor([0, 1, 2, 0]),
    ),
    "silence that is kept": (lambda x: torch.cat([x, x])[-1:].clone(), X * ONE_ROW),
    "a grey image": (lambda x: LAYER((x - 0.5) / 0.25), X * 0 + 0.5),
    "a tiny branch": (lambda x: x + x @ (W / 1e3) @ (U / 1e3), X),
    "a sigmoid far below zero": (lambda x: (x @ W / 4 - 9).sigmoid(), X),
    "small values beside one": (lambda x: [f(x @ W) for f in (torch.expm1, torch.log1p)], X / 3e3),
    "a small arc tangent": (lambda x: (x @ W).atan(), X / 3e3),
    "a large negative factor": (lambda x: (x.abs() * -3e4).softmax(-1) @ W, X / 1e4),
    "a large constant divisor": (lambda x: x @ W / 50_000, X * 1e3),
    "long rows of like values": (lambda x: (x.softmax(-1), x.log_softmax(-1)), draw(1, 80_000) / 9),
    "rows that finfo.min masks whole": (
        lambda x: (x @ X.T / 4 + (1 - CAUSAL * (1 - ONE_ROW)) * LOWEST).softmax(-1),
        X,
    ),
    "a float mask with no padding": (
        lambda keep: attend(Q, K, V, (1 - keep)[:, None, None] * LOWEST),
        torch.ones(1, 6),
    ),
    "the same with -1e4": (lambda keep: attend(Q, K, V, (1 - keep) * -1e4), torch.ones(1, 6)),
    "hidden keys of any size": (
        lambda k: attend(Q[:, :, :5].abs(), k, V, torch.arange(6)[None] < 5),
        K * (1 + 1e4 * ONE_ROW.flip(0)),
    ),
    "scores that overflow below": (
        lambda k: attend(Q.abs() * 9, k, V),
        K / 9 - 6e4 * ONE_ROW,
    ),
}


@pytest.mark.parametrize("soc", [V75, V81])
def test_what_float16_can_compute_stays_on_the_npu(soc):
    def run_all(*arguments):
        return [f(x) for (f, _), x in zip(STAYING.values(), arguments, strict=True)]

    arguments = [x for _, x in STAYING.values()]
    results = on_npu(run_all, fallback=False, soc=soc)(*arguments)
    for name, got, want in zip(STAYING, results, run_all(*arguments), strict=True):
        assert_near(got, want, 0.02, label=name)
    assert set(placed()) == {"aicore"}


def hidden_overflow():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)).eval()
    model[1].weight.data *= 1e3
    return model


def test_the_status_and_the_report_name_the_op_without_any_option():
    model = hidden_overflow()
    fast = on_npu(model)
    npu.clear_float_status()
    fast(X)
    assert not npu.float_status().overflow
    assert_near(fast(X * 1e3), model(X * 1e3), 1e-6)
    assert npu.float_status().op == "aten.addmm.default"
    (fallback,) = npu.report().to_dict()["fallbacks"]
    assert fallback["op"] == "aten.addmm.default" and fallback["module"].endswith("1")
    npu.clear_float_status()


def test_a_package_raises_and_only_fp16_drops_the_watch(tmp_path):
    model, options = hidden_overflow(), {"device": "hexagon"}
    loaded = npu.load(npu.export(model, (X,), tmp_path / "a.npu", options=options))
    with pytest.raises(npu.DeviceError, match="beyond float16's range"):
        loaded(X * 1e3)
    assert npu.float_status().overflow
    npu.clear_float_status()
    assert_near(loaded(X), model(X))

    fast = on_npu(model, precision="fp16")
    assert_near(fast(X), model(X))
    assert not torch.allclose(fast(X * 1e3), model(X * 1e3), atol=0.1)
    assert (npu.report().taken_over, npu.float_status().overflow) == (0, False)


def test_a_region_that_overflows_on_every_input_is_left_to_the_cpu():
    function = lambda x: unscalable_norm((x.abs() + 9) @ (W.abs() * 1e4))  # noqa: E731
    assert_near(on_npu(function)(X), function(X))
    assert set(placed()) == {"cpu"}
    assert all("no trial, since a value is beyond" in reason for reason in reasons())
    npu.clear_float_status()


def test_a_large_constant_bias_is_left_to_the_cpu():
    function = lambda x: (x @ X.T / 4 + torch.arange(900, 906) / 2).softmax(-1)  # noqa: E731
    assert_near(on_npu(function)(X), function(X))
    assert set(placed()) == {"cpu"}
    assert all("a bias that is added before a softmax" in reason for reason in reasons())
    npu.clear_float_status()


def test_an_infinite_input_is_no_mask():
    x = X.masked_fill(X > 2, -math.inf)
    fast = on_npu(lambda x: x.exp() @ W)
    assert_near(fast(x), x.exp() @ W)
    assert npu.report().taken_over == 1
