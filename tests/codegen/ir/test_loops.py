import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_codegen.ir.loops import Affine, NotAffine
from npu_codegen.ir.sizes import size_symbol


@st.composite
def views(draw):
    """A view of 0, 1, 2, ..., so that each element is its own address."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=4))
    array = np.arange(math.prod(shape)).reshape(shape)
    steps = [slice(None, None, draw(st.sampled_from([1, 1, 1, 2, -1]))) for _ in shape]
    array = array[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))
    repeats = [draw(st.sampled_from([1, 2])) if n == 1 else n for n in array.shape]
    return np.broadcast_to(array, repeats)


@st.composite
def shapes_of(draw, numel):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, numel + 1) if numel % n == 0])))
        numel //= shape[-1]
    return (*shape, numel)


def address_of(array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Affine.of(array.shape, strides, int(array.flat[0]))


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(views(), st.data())
def test_reshape_is_a_view_exactly_when_numpys_is(array, data):
    shape = data.draw(shapes_of(array.size))
    reshaped = array.reshape(shape)
    if np.shares_memory(reshaped, array):
        assert address_of(array).reshape(array.shape, shape) == address_of(reshaped)
    else:
        with pytest.raises(NotAffine):
            address_of(array).reshape(array.shape, shape)


def test_reshape_with_symbolic_sizes():
    n = size_symbol(0)
    assert Affine((6, 1)).reshape((n, 6), (2 * n, 3)) == Affine((3, 1))
    assert Affine((1, n)).reshape((n, 6), (n, 2, 3)) == Affine((1, 3 * n, n))
    with pytest.raises(NotAffine):
        Affine((1, n)).reshape((n, 6), (6 * n,))
