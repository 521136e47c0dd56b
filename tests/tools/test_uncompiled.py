"""The report tells of the code that Dynamo never gave to the backend."""

import torch
from torch import nn

import torch_npu_backend as npu


def compiled(model):
    return torch.compile(model, backend="npu")


def branching(x):
    if x.sum() > 0:
        return x + 1
    return x


@torch.no_grad()
def test_an_lstm_that_runs_in_eager_until_the_next_reset():
    compiled(nn.LSTM(4, 4))(torch.randn(2, 4))
    (entry,) = npu.report().to_dict()["uncompiled"]
    assert entry["kind"] == "eager" and "LSTM" in entry["reason"]
    assert all(text in str(npu.report()) for text in ("Nothing has been", "LSTM", "allow_rnn"))
    torch.compiler.reset()
    assert str(npu.report()) == "Nothing has been compiled."


def test_what_came_before_a_reset_is_left_out_though_no_report_saw_it():
    compiled(nn.GRU(4, 4))(torch.randn(2, 4))
    torch.compiler.reset()
    compiled(branching)(torch.ones(3))
    (entry,) = npu.report().uncompiled
    line = branching.__code__.co_firstlineno + 1
    assert (entry.kind, entry.function) == ("graph break", "branching")
    assert entry.source == f"test_uncompiled.py:{line}"
    assert "torch.cond" in entry.advice and entry.source in str(npu.report())


def test_a_function_over_the_recompile_limit():
    def tagged(x, tag):
        return x.view(len(tag), -1)

    with torch._dynamo.config.patch(recompile_limit=1):
        for tag in ("a", "bb"):
            compiled(tagged)(torch.ones(2), tag)
    (entry,) = npu.report().uncompiled
    assert (entry.kind, entry.function) == ("eager", "tagged")
    assert "tag == 'a'" in entry.reason and "recompile_limit" in entry.advice


def test_a_break_in_a_loop_sends_the_whole_method_to_eager():
    class Looping(nn.Module):
        def forward(self, x):
            for _ in range(2):
                print(end="")
            return x + 1

    compiled(Looping())(torch.ones(3))
    (entry,) = npu.report().uncompiled
    assert (entry.kind, entry.function) == ("eager", "Looping.forward") and "print" in entry.reason


def test_a_tool_lists_its_own_and_leaves_the_report_alone():
    comparison = npu.compare(branching, torch.ones(3))
    assert [entry.function for entry in comparison.uncompiled] == ["branching"]
    assert "breaks the graph" in str(comparison)
    assert npu.report().uncompiled == []
