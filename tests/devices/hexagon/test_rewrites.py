"""Ops that the NPU takes in another form, and what keeps a model in one region."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_npu_backend as npu
from hexagon_support import (
    V81,
    assert_falls_back,
    assert_near,
    assert_on_npu,
    fallen,
    on_npu,
    reasons,
)
from npu_codegen.targets.hexagon import operators, ranking
from rewritten_programs import PROGRAMS
from support import placed


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_rewritten_ops_match_eager(program):
    inputs = PROGRAMS[program]()
    results = on_npu(program, fallback=False, soc=V81)(*inputs)
    for name, want in program(*inputs).items():
        assert_near(results[name], want, label=name)
    assert (npu.report().regions, set(placed()), npu.report().guarded) == (1, {"aicore"}, [])


def test_rewritten_ops_are_padded_to_a_bucket():
    def f(x, weight):
        y = F.conv_transpose1d(F.pad(x, (2, 1), "reflect"), weight, None, 2, 1, 1)
        return y.cumsum(1), y.topk(2, 1).values, y.unfold(2, 2, 1).sum(-1)

    fast, weight = on_npu(f, fallback=False), torch.randn(4, 5, 3)
    for length in (9, 11):
        x = torch.randn(2, 4, length)
        torch._dynamo.mark_dynamic(x, 2)
        assert_near(fast(x, weight), f(x, weight))
    assert npu.report().builds == 1


def test_a_running_sum_along_a_changing_axis_leaves_the_padding_alone():
    f, weight = lambda x, w: (x @ w).cumsum(0), torch.randn(4, 5)
    fast = on_npu(f)
    for length in (9, 11):
        x = torch.randn(length, 4)
        torch._dynamo.mark_dynamic(x, 0)
        assert_near(fast(x, weight), f(x, weight))
    assert fallen() == ["aten.cumsum.default"] and "needs a size to be fixed" in reasons()[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 8, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(16, 8, batch_first=True)

    def forward(self, x):
        y, state = self.lstm(x)
        return self.gru(y), state


def test_lstm_and_gru_compile_and_export(tmp_path):
    model, x = Recurrent().eval(), torch.randn(2, 4, 6)
    with torch._dynamo.config.patch(allow_rnn=True):
        want = assert_on_npu(model, x)
    options = {"device": "hexagon", "fallback": False}
    npu.export(model, (x,), tmp_path / "rnn.npu", options=options)
    assert_near(npu.load(tmp_path / "rnn.npu")(x), want)


def near_ties():
    """In each row eager's largest is the last, which float16 can't tell from the first."""
    weight = torch.randn(8, 6).abs() / 8
    weight[:, 0] += 1
    weight[:, -1] = weight[:, 0] + 1e-5
    return torch.rand(12, 8) + 0.5, weight


def test_the_trial_allows_either_of_two_near_ties():
    def f(x, weight, table):
        scores = x @ weight
        first = scores.argmax(1)
        return first, table[first] @ weight, scores.topk(1, sorted=False).indices[:, 0]

    x, weight = near_ties()
    table = torch.randn(6, 8)
    first, rows, best = on_npu(f)(x, weight, table)
    assert_near(rows, table[first] @ weight)
    assert not first.equal(f(x, weight, table)[0])
    assert {*first.tolist(), *best.tolist()} <= {0, 5} and set(placed()) == {"aicore"}


def test_the_trial_finds_a_choice_that_is_no_tie(monkeypatch):
    def smallest(onnx, node, x):
        return ranking.top_k(onnx, node, onnx.add("Neg", [x], x.shape))

    monkeypatch.setitem(operators.DENSE, "top_k", smallest)
    f = lambda x: (x @ x).topk(2).indices  # noqa: E731
    assert_falls_back(f, torch.arange(25.0).view(5, 5) / 8, because="wrong answer")
    assert fallen() == ["aten.topk.default"]


def test_a_choice_among_values_that_underflow_goes_to_the_cpu():
    f, x = lambda x, y: (x @ y).argmax(1), torch.randn(6, 6)
    fast = on_npu(f)
    fast(x, x.T.contiguous())
    small = x / 8000, torch.randn(6, 6) / 8000
    with pytest.warns(UserWarning, match="too small"):
        assert torch.equal(fast(*small), f(*small))


def test_argmax_has_no_limit_and_topk_has_one():
    x = torch.rand(2, 70_000)
    x[0, 69_001], x[1, 65_537] = 2, 3
    assert_on_npu(lambda x: x.argmax(1), x)
    with pytest.raises(npu.UnsupportedError, match="no row length over 65,536"):
        on_npu(lambda x: x.topk(1), fallback=False)(x)


def test_sines_between_attentions_are_computed_first():
    def f(x, step, directions):
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x) + (step @ directions).sin()
        return x

    inputs = torch.randn(1, 2, 5, 8), torch.tensor([[981.0, 40.0]]), torch.randn(2, 8)
    assert_falls_back(f, *inputs, because="large angles", regions=1)


def test_eager_may_lay_out_an_image_as_tracing_did_not():
    def f(x, residual):
        return F.group_norm((x + 1).transpose(1, 2).reshape(1, 8, 4, 4) + residual, 2).flatten()

    assert_on_npu(f, torch.randn(1, 16, 8), torch.randn(1, 8, 4, 4))
