import itertools

import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_codegen.ir.dtypes import DType, item_bytes
from npu_codegen.ir.loops import Buffer
from npu_codegen.ir.sizes import size_symbol
from npu_codegen.program.memory import plan_memory

N = size_symbol(0)
quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def lifetimes_of(sizes):
    buffers = st.builds(Buffer, st.sampled_from(DType), sizes)
    spans = st.builds(lambda at, n: range(at, at + n), st.integers(0, 10), st.integers(1, 5))
    return st.lists(st.tuples(buffers, spans), max_size=12).map(dict)


def assert_sound(lifetimes, n):
    def value(size):
        return int(sympy.sympify(size).xreplace({N: n}))

    plan = plan_memory(lifetimes)
    spans = {b: (value(plan.offsets[b]), value(plan.offsets[b] + b.nbytes)) for b in lifetimes}
    for buffer, (start, end) in spans.items():
        assert 0 <= start <= end <= value(plan.nbytes)
        assert start % item_bytes(buffer.dtype) == 0
    for a, b in itertools.combinations(lifetimes, 2):
        if set(lifetimes[a]) & set(lifetimes[b]):
            assert max(spans[a][0], spans[b][0]) >= min(spans[a][1], spans[b][1])
    assert value(plan.peak_live_bytes) <= value(plan.nbytes)


@quick
@given(lifetimes_of(st.integers(0, 500)))
def test_live_buffers_never_overlap(lifetimes):
    assert_sound(lifetimes, 0)


@quick
@given(lifetimes_of(st.sampled_from([3, N, 2 * N, N + 1, N * N])), st.integers(0, 99))
def test_live_buffers_never_overlap_whatever_the_symbols_are(lifetimes, n):
    assert_sound(lifetimes, n)


@pytest.mark.parametrize("numel", [1024, N])
def test_a_chain_takes_two_buffers(numel):
    plan = plan_memory({Buffer(DType.f32, numel): range(at, at + 2) for at in range(20)})
    assert plan.nbytes == plan.peak_live_bytes == 2 * 4 * numel
