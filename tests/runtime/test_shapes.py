from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_npu_backend as npu
from support import compiled, placed


def model(x):
    return (x * 2).softmax(-1).sum(0) / x.shape[0]


def programs_after_each(shapes, function=model, /, **options):
    fast, counts = compiled(function, dynamic=True, **options), []
    for shape in shapes:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), function(x), check_stride=True)
        counts.append(npu.report().builds + npu.report().cache_hits)
    assert (npu.report().graphs, set(placed())) == (1, {"aicore"})
    return counts


@pytest.mark.parametrize(
    ("policy", "counts"),
    [
        ("strict", [1, 2, 3, 3, 4, 4]),
        ("adaptive", [1, 2, 2, 2, 3, 3]),
        ("full", [1, 1, 1, 1, 1, 1]),
    ],
)
def test_policies(policy, counts):
    shapes = [(3, 8), (4, 8), (50, 8), (3, 8), (4, 33), (50, 8)]
    assert programs_after_each(shapes, shapes=policy) == counts


def test_max_programs_drops_the_oldest():
    shapes = [(3, 8), (4, 8), (3, 8), (50, 8), (50, 8)]
    assert programs_after_each(shapes, shapes="strict", max_programs=2) == [1, 2, 2, 3, 3]


def test_a_dropped_program_comes_back():
    shapes = [(3, 8), (4, 8), (3, 8), (3, 8)]
    assert programs_after_each(shapes, shapes="strict", max_programs=1) == [1, 2, 3, 3]


def test_sizes_that_are_not_polynomials():
    def halves(x):
        half = x.shape[0] // 2
        return torch.cat([x[half:], x[:half] * 2])[::3] + torch.arange(x.shape[1])

    shapes = [(9, 4), (12, 5), (31, 2), (8, 3)]
    assert programs_after_each(shapes, halves, shapes="full") == [1] * 4


def test_symbolic_strides():
    fast = compiled(lambda x: x + 1, dynamic=True, shapes="full")
    for rows, width in ((3, 9), (4, 20), (5, 7)):
        x = torch.randn(rows, width)[:, 1:7]
        torch.testing.assert_close(fast(x), x + 1)
    assert set(placed()) == {"aicore"}


def test_threads_with_different_sizes():
    fast = compiled(model, dynamic=True, shapes="strict", max_programs=1)
    inputs = [torch.randn(rows, 8) for rows in (3, 4, 50)] * 4
    fast(inputs[0])
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(fast, inputs)), list(map(model, inputs)))
    assert set(placed()) == {"aicore"}
