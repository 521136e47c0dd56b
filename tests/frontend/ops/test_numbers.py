"""A number that overflows its dtype is eager's error, also if it changes between calls."""

import math

import pytest
import torch
import torch.nn.functional as F

import torch_npu_backend as npu
from support import assert_like_eager, compiled, placed

FIRST = torch.tensor([0])
OPS = {
    "full": lambda x, n: torch.full((2,), n, dtype=x.dtype),
    "fill": lambda x, n: x.clone().fill_(n),
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "index_fill": lambda x, n: x.index_fill(0, FIRST, n),
    "scatter": lambda x, n: x.scatter(0, FIRST[None], n),
    "clamp": lambda x, n: x.clamp(max=n),
    "where": lambda x, n: torch.where(x > 1, x, n),
    "pad": lambda x, n: torch.constant_pad_nd(x, (1, 1), n),
    "threshold": lambda x, n: F.threshold(x, 1, n),
    "add": lambda x, n: x.add(x, alpha=n),
    "sub": lambda x, n: x.sub(x, alpha=n),
    "addcmul": lambda x, n: x.addcmul(x, x, value=n),
    "index_add": lambda x, n: x.index_add(0, FIRST, x[:1], alpha=n),
    "addr": lambda x, n: x.addr(x[0], x[1], beta=n),
}
NUMBERS = {
    torch.int8: (2, 3, 300, 127, 128, -128, -129),
    torch.uint8: (2, 3, 255, 256, -255, -256),
    torch.float16: (2, 3, 70000, 1000),
}


def square(dtype):
    return torch.tensor([[1, 2], [3, 4]], dtype=dtype)


def assert_refuses_as_eager_does(function, calls):
    fast, refused = compiled(function), 0
    for arguments in calls:
        try:
            want = function(*arguments)
        except RuntimeError:
            refused += 1
            with pytest.raises(RuntimeError, match="without overflow") as caught:
                fast(*arguments)
            assert not isinstance(caught.value, npu.NpuError)
        else:
            torch.testing.assert_close(fast(*arguments), want, equal_nan=True)
    assert refused and set(placed()) == {"aicore"}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.int8) for name in OPS]
    + [("masked_fill", torch.uint8), ("clamp", torch.float16), ("full", torch.float16)],
)
def test_a_python_integer(name, dtype):
    assert_refuses_as_eager_does(OPS[name], [(square(dtype), n) for n in NUMBERS[dtype]])


def test_the_limit_of_hardshrink():
    calls = [(square(torch.float16), n) for n in NUMBERS[torch.float16]]
    assert_refuses_as_eager_does(lambda x, n: F.hardshrink(x, n), calls)


def test_a_size():
    calls = [(torch.ones(size, dtype=torch.int8),) for size in (2, 3, 128, 127)]
    assert_refuses_as_eager_does(lambda x: x.masked_fill(x > 0, x.shape[0]), calls)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
def test_a_tensor_of_one_number(dtype):
    numbers = (127.0, 127.5, 128.0, -128.5, -7e4, math.inf, math.nan)
    calls = [(square(dtype), torch.tensor(number)) for number in numbers]
    assert_refuses_as_eager_does(OPS["masked_fill"], calls)


def test_a_fixed_alpha():
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(lambda x: x.add(x, alpha=300))(square(torch.int8))


def test_bytes_wrap_a_fixed_negative_number_around():
    def wrapping(x):
        return x - 3, x.add(x, alpha=-3), x.masked_fill(x > 1, -1), x.clamp(-2), x.clamp(max=-255)

    assert_like_eager(wrapping, square(torch.uint8))


def test_what_eager_lets_overflow_does_so_here():
    def lenient(x, n):
        return x * n, torch.where(x > 1, x, n), x.addcmul(x, x, value=n)

    fast, x = compiled(lenient), square(torch.float16)
    for n in (2, 3, 70000):
        torch.testing.assert_close(fast(x, n), lenient(x, n))
    assert set(placed()) == {"aicore"}


def test_a_beta_that_turns_zero_ignores_the_bias():
    def blend(x, beta):
        return torch.addmm(x * math.nan, x, x, beta=beta)

    fast, x = compiled(blend), square(torch.float32)
    for beta in (2, 3, 0):
        torch.testing.assert_close(fast(x, beta), blend(x, beta), equal_nan=True)
    assert set(placed()) == {"aicore"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_limit_is_rounded_to_a_half_only_where_eager_rounds_it(dtype):
    def cut(x):
        return F.threshold(x, 0.3, 5.0), F.hardshrink(x, 0.3)

    x = torch.full((40,), 0.3, dtype=dtype)
    torch.testing.assert_close(compiled(cut)(x), cut(x))
    assert set(placed()) == {"aicore"}


def test_a_package_checks_a_size(tmp_path):
    x, shapes = torch.ones(5, dtype=torch.int8), [{0: torch.export.Dim("length", min=2)}]
    path = npu.export(
        lambda x: x.clamp(x.shape[0]), (x,), tmp_path / "m.npu", dynamic_shapes=shapes
    )
    loaded = npu.load(path)
    assert loaded(x).tolist() == [5] * 5
    with pytest.raises(RuntimeError, match="without overflow"):
        loaded(x.repeat(30))
