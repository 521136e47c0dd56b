import pytest
import torch

import torch_npu_backend as npu
import zoo
from torch_npu_backend._frontend.ops import custom

OFF_BY_ONE = """
#include <ATen/dlpack.h>
extern "C" int twice(const DLTensor* in, DLTensor* out) {
  const int64_t count = in[0].shape[0] * in[0].strides[0];
  for (int64_t i = 0; i < count; i++)
    ((float*)out[0].data)[i] = 2 * ((float*)in[0].data)[i ? i - 1 : 0];
  return 0;
}
"""


@torch.library.custom_op("test_compare::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


class Planted(torch.nn.Module):
    def __init__(self, inner, fault):
        super().__init__()
        self.inner, self.fault = inner, fault

    def forward(self, x):
        return self.fault(self.inner(x))


def minilm_with(fault):
    model = zoo.load("minilm")
    dense = model.module.encoder.layer[3].intermediate
    dense.dense = Planted(dense.dense, fault)
    return model


def test_a_wrong_custom_kernel_is_found_in_a_whole_model(monkeypatch):
    monkeypatch.setattr(custom, "KERNELS", {})
    npu.custom_kernel(twice, symbol="twice", source=OFF_BY_ONE)
    model = minilm_with(lambda x: twice(x) / 2)
    comparison = npu.compare(model.module, kwargs=model.kwargs)
    first = comparison.first_mismatch
    assert (first.op, first.module) == (
        "test_compare.twice.default",
        "encoder.layer.3.intermediate.dense",
    )
    assert first.source.startswith("test_compare.py:") and first.op in str(comparison)
    assert npu.report().graphs == 0


def test_a_float16_overflow_on_hexagon_is_found_in_a_whole_model():
    model = minilm_with(lambda x: (x * 20_000).sub(1) / 20_000)
    first = npu.compare(
        model.module, kwargs=model.kwargs, options={"device": "hexagon"}
    ).first_mismatch
    assert (first.op, first.module) == ("aten.mul.Tensor", "encoder.layer.3.intermediate.dense")


def test_a_right_model_has_no_mismatch_and_its_state_changes_once():
    def f(x, count):
        count.add_(1)
        normal = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        print(end="")  # a graph break
        return (normal + torch.rand(4)).masked_fill(x < 0, -torch.inf).max(1)

    count = torch.zeros(3, 9)[:, :2]
    comparison = npu.compare(f, torch.randn(3, 4), count)
    assert comparison.first_mismatch is None and (count == 1).all()
    assert {"aten.rand.default", "aten.max.dim"} <= {op.op for op in comparison.ops}


@pytest.mark.parametrize("how", ["wrapper", "forward", "decorator", "method"])
def test_a_model_that_is_already_compiled_is_compared(how):
    model, x = Planted(torch.nn.Linear(4, 4), torch.tanh), torch.randn(3, 4)
    if how == "wrapper":
        model = torch.compile(model, backend="npu")
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend="npu")
    elif how == "decorator":
        forward = torch.compile(Planted.forward, backend="npu")
        model.__class__ = type("Decorated", (Planted,), {"forward": forward})
    else:
        model.compile(backend="npu")
    ops = [(op.op, op.module) for op in npu.compare(model, x).ops]
    assert ops == [("aten.addmm.default", "inner"), ("aten.tanh.default", "")]
    assert npu.report().graphs == 0
    model(x)
    assert npu.report().ops["aicore"]  # it is still compiled


def test_comparing_nothing_is_not_a_pass():
    with pytest.warns(UserWarning, match="No op was compared"):
        comparison = npu.compare(lambda x: x, torch.ones(2))
    assert "No op was compared" in str(comparison)


def test_bad_options():
    with pytest.raises(npu.OptionError):
        npu.compare(torch.sin, torch.ones(2), options={"devise": "host"})
