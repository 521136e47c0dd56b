"""A fixed, quick part of scripts/check/conformance.py."""

import re
from pathlib import Path

import pytest
import torch

from check import conformance
from torch_npu_backend._frontend.ops.table import RULES

GENERATED = """
    add sub mul div.floor_rounding div.trunc_rounding remainder fmod pow clamp lerp sign where lt eq
    logical_xor bitwise_not bitwise_left_shift exp log tanh erf sigmoid round nan_to_num masked_fill
    sum prod mean amax argmin max.reduction_with_dim any var_mean linalg.vector_norm softmax
    log_softmax nn.functional.layer_norm nn.functional.group_norm nn.functional.gelu addmm bmm addr
    nn.functional.conv1d nn.functional.conv2d nn.functional.conv3d nn.functional.avg_pool2d
    nn.functional.avg_pool3d cat stack flip tril repeat constant_pad_nd diagonal_copy unfold_copy
    gather index_select scatter_add index_add index_copy index_fill slice_scatter
    arange eye full_like roll
"""
WITH_ATEN = """
    sort topk cumsum fft.rfft linalg.qr nn.functional.conv_transpose2d nn.functional.embedding_bag
    nn.functional.max_pool2d nn.functional.batch_norm nn.functional.dropout grid_sampler_2d
    nn.functional.scaled_dot_product_attention nn.functional.interpolate.bilinear randn_like
"""
OTHER_DTYPES = """
    add div.floor_rounding remainder pow lt where sum argmin cat bitwise_not index_add
"""


def outcome_of(name, dtype):
    outcome = conformance.check(name, dtype, {}, most=6)
    assert outcome.samples
    assert not outcome.failures + outcome.inherited
    assert not outcome.off_device
    return outcome


@pytest.mark.parametrize("name", GENERATED.split())
def test_generated_kernels(name):
    floats = torch.float32 in conformance.table()[name].supported_dtypes("cpu")
    ops = outcome_of(name, "float32" if floats else "int32").ops
    assert ops["aicore"]
    # Rules leave a corner, such as an empty input, to ATen.
    assert ops["aicpu"] < ops["aicore"]


@pytest.mark.parametrize("name", WITH_ATEN.split())
def test_long_tail(name):
    ops = outcome_of(name, "float32").ops
    assert ops["aicore"] + ops["aicpu"]


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "bfloat16", "float16", "float64"])
def test_other_dtypes(dtype):
    for name in OTHER_DTYPES.split():
        if getattr(torch, dtype) in conformance.table()[name].supported_dtypes("cpu"):
            assert outcome_of(name, dtype).ops["aicore"]


@pytest.mark.parametrize(
    "name", ["gather", "index_select", "scatter_add", "softmax", "neg", "nn.functional.tanhshrink"]
)
def test_what_eager_refuses_is_refused(name):
    outcome = conformance.check(name, conformance.REFUSALS, {})
    assert outcome.samples
    assert not outcome.failures


NOT_ATEN = ("prims.", "torch_npu_backend.")


def test_every_rule_names_a_real_overload():
    names = {
        name.removeprefix("aten::").replace("::", ".")
        for name in torch._C._dispatch_get_all_op_names()
    }
    assert set(RULES) <= names


def test_the_documented_table_is_current_and_covers_the_core_ops():
    text = (Path(__file__).parents[3] / "docs" / "ops.md").read_text()
    on_host = dict(re.findall(r"^\| `(\S+)`[ *]*\| ([^|]*?) *\|", text, re.MULTILINE))
    assert {name for name in RULES if not name.startswith(NOT_ATEN)} <= set(on_host)
    # The size or the value of their result is not known until they have run.
    assert {op for op, at in on_host.items() if at == "cpu"} == {"nonzero", "_local_scalar_dense"}
