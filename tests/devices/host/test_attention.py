"""Attention on `host` skips the keys that a mask hides, and reads halves as they are."""

import re

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support import compiled, placed

FILLED, KEYS = 70, 400


def attend(query, key, value, mask):
    """As transformers spells grouped heads."""
    key, value = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (key, value))
    return scaled_dot_product_attention(query, key, value, mask)


def operands(queries, dtype=torch.float32):
    mask = torch.ones(queries, KEYS, dtype=torch.bool).tril(FILLED - queries)
    return *(
        torch.randn(1, h, n, 32, dtype=dtype) for h, n in [(6, queries), *[(2, KEYS)] * 2]
    ), mask


@pytest.mark.parametrize("queries", [1, 35])
@torch.no_grad()
def test_what_a_mask_hides_matters_just_as_in_eager(queries):
    fast = compiled(attend)
    cases = [(1, 5.0), (1, torch.nan), (1, torch.inf), (2, torch.nan), (2, -torch.inf), (2, 3e38)]
    for operand, value in cases:
        for position in (FILLED + 1, KEYS - 1):
            inputs = operands(queries)
            inputs[operand][0, 1, position, 7] = value
            torch.testing.assert_close(fast(*inputs), attend(*inputs), equal_nan=True)
    inputs = operands(queries)
    inputs[3][0] = False
    torch.testing.assert_close(got := fast(*inputs), attend(*inputs))
    assert not got[:, :, 0].any() and set(placed()) == {"aicore"}


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
@torch.no_grad()
def test_a_cache_of_halves_is_neither_widened_nor_repeated(dtype, name, tmp_path):
    query, key, value, mask = inputs = operands(1, dtype)
    got = compiled(attend, dump_dir=tmp_path)(*inputs)
    torch.testing.assert_close(
        got, attend(query.float(), key.float(), value.float(), mask).to(dtype)
    )
    assert set(placed()) == {"aicore"}
    code, program = (
        "".join(path.read_text() for path in tmp_path.rglob(files))
        for files in ("*.cpp", "*program.txt")
    )
    assert code.count(f"Element::{name}") == 2
    assert int(re.search(r"workspace: (\d+)", program)[1]) < key.nbytes
