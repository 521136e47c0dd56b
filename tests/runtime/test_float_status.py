import pytest
import torch
import torch.nn.functional as F

import torch_npu_backend as npu
from hexagon_support import on_npu
from support import compiled, placed


@pytest.fixture(autouse=True)
def cleared():
    npu.clear_float_status()
    yield
    npu.clear_float_status()


def hidden(x, w):
    return ((x @ w).exp() * 2).tanh()  # one kernel, and tanh hides the inf


def test_the_first_op_is_named_even_inside_a_fused_kernel():
    fast, x, w = compiled(hidden, check_overflow=True), torch.ones(3, 4), torch.ones(4, 5)
    torch.testing.assert_close(fast(x, w), hidden(x, w))
    assert not npu.float_status().overflow
    for scale, op in ((30, "exp"), (22.1, "mul"), (1e38, "mm")):
        npu.clear_float_status()
        assert fast(x * scale, w).isfinite().all()
        fast(x * 30, w), fast(x, w)  # it is sticky
        status = npu.float_status()
        assert status.overflow and status.op.startswith(f"aten.{op}.")
        assert status.source == f"test_float_status.py:{hidden.__code__.co_firstlineno + 1}"
    assert placed() == {"aicore": 4}


def test_off_it_adds_nothing():
    compiled(hidden)(torch.full((3, 4), 30.0), torch.ones(4, 5))
    assert (npu.float_status().overflow, npu.report().tasks) == (False, 1)


def test_a_mask_is_not_an_overflow_and_hides_none():
    def f(x, keep):
        mask = torch.zeros(keep.shape).masked_fill(~keep, -torch.inf)
        attended = F.scaled_dot_product_attention(*[x.tanh()[None, None]] * 3, attn_mask=keep)
        return ((x + mask) * 4).softmax(-1), attended, (x + mask).half()

    fast, keep = compiled(f, check_overflow=True), torch.ones(4, 4, dtype=torch.bool).tril()
    fast(torch.randn(4, 4), keep)
    assert not npu.float_status().overflow
    fast(torch.full((4, 4), 1e38), keep)
    assert npu.float_status().op == "aten.mul.Tensor"
    npu.clear_float_status()
    fast(torch.full((4, 4), 1e5), keep)
    assert npu.float_status().op == "aten._to_copy.default"
    assert set(placed()) == {"aicore"}


def test_hexagon_reports_a_saturated_output():
    fast, x = on_npu(lambda x, w: x @ w, check_overflow=True), torch.ones(4, 8)
    fast(x, x.t())
    assert not npu.float_status().overflow
    with pytest.warns(UserWarning, match="float16"):
        assert fast(x * 300, x.t() * 300)[0, 0] == 720_000
    assert npu.float_status().op == "aten.mm.default"
