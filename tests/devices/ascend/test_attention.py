"""Attention of halves is one call of Huawei's op, wherever that op means the same."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

import torch_npu_backend as npu
from ascend_support import FAMILIES, attention, launched, on_ascend
from hexagon_support import assert_near
from support import placed

FUSED = "aclnnFusedInferAttentionScoreV2"


def operands(dtype):
    """The mask hides a whole row, and the keys are not contiguous."""
    query, key, value, mask = FAMILIES[attention]()
    key = key.transpose(1, 2).contiguous().transpose(1, 2)
    return query.to(dtype), key.to(dtype), value.to(dtype), mask


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_unmasked_causal_masked_and_for_one_token(cann, dtype):
    def function(query, key, value, mask):
        step = attend(query[:, :, :1], key, value, mask[:1, :, :1], enable_gqa=True)
        return *attention(query, key, value, mask), step

    inputs = operands(dtype)
    got = on_ascend(function, fallback=False)(*inputs)
    assert_near(got, function(*inputs), 2 * torch.finfo(dtype).eps)
    assert not got[2][0, :, 2].any() and set(placed()) == {"aicore"}
    assert sum(k["launches"] for k in npu.report().kernels if k["name"] == FUSED) == 4
    assert not launched() & {"aclnnMatmul", "aclnnFlashAttentionScore"}


def test_what_the_op_would_change_is_computed_in_float32(cann):
    def function(query, key, value, bias):
        query = query[:, :2]
        widened = attend(query.float(), key.float(), value.float())
        shallow = attend(query[..., :8], value[..., :8], value[..., :8])
        return attend(query, value, value, bias), shallow, widened

    query, _, value, _ = operands(torch.float16)
    inputs = query, value.flip(2), value, torch.randn(5, 7).half()
    got, want = on_ascend(function, fallback=False)(*inputs), function(*inputs)
    assert_near(got, want, 2e-3)
    torch.testing.assert_close(got[2], want[2])
    assert FUSED not in launched() and set(placed()) == {"aicore"}


@pytest.mark.parametrize("name", ["aclCreateTensorList", "aclDestroyTensorList"])
def test_a_list_that_fails_leaks_nothing(cann, name):
    fast, x = on_ascend(lambda x: attend(x, x, x)), torch.randn(1, 1, 2, 16).half()
    fast(x)
    cann.failing = name, 2
    with pytest.raises(npu.DeviceError, match=name):
        fast(x)
    assert not {"tensor", "list"} & set(cann.leaks())
