"""Ops that the NPU takes in another form, on the double."""

import pytest
import torch
from torch import nn

from ascend_support import assert_on_ascend, launched
from rewritten_programs import PROGRAMS, beside_special_pixels, special_pixels


@pytest.mark.filterwarnings("error:.*rejected a kernel")
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_rewritten_ops_match_eager(cann, program):
    assert_on_ascend(program, *PROGRAMS[program]())


def test_resizing_beside_nan_and_infinity(cann):
    assert_on_ascend(beside_special_pixels, *special_pixels())


def test_frozen_filters_are_reversed_beforehand(cann):
    x = torch.randn(2, 4, 5, 6)
    x[0, 0, 2, 2] = torch.inf  # which must reach only the outputs that it does in eager
    assert_on_ascend(nn.ConvTranspose2d(4, 3, 3, 2), x)
    assert "aclnnConvolution" in launched() and "aclnnIndexSelect" not in launched()


def test_lstm(cann):
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_on_ascend(nn.LSTM(6, 8, bias=False), torch.randn(3, 2, 6))
