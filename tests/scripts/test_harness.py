import itertools
from functools import partial
from math import inf, nan

import pytest
import torch

import harness


def test_error_is_that_of_the_worst_output_on_its_own_scale():
    expected = {"large": torch.tensor([1000.0]), "small": torch.tensor([2.0, 0.0])}
    actual = {"large": torch.tensor([1001.0]), "small": torch.tensor([2.0, 0.5])}
    assert harness.compare(actual, expected) == pytest.approx((0.25, 2 / 4.25**0.5))


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([nan, -inf, 1.0], [nan, -inf, 1.0], 0),
        ([0.0], [0.0], 0),
        ([], [], 0),
        ([nan, 1.0], [1.0, 1.0], inf),
        ([1.0, 1.0], [inf, 1.0], inf),
        ([-inf], [inf], inf),
        ([1.0], [0.0], inf),
        ([1.0], [1.0, 1.0], inf),
        ([1], [1.0], inf),
    ],
)
def test_special_values_shapes_and_types_must_match(actual, expected, error):
    assert harness.compare(torch.tensor(actual), torch.tensor(expected))[0] == error


def test_turns_rotate_and_start_with_an_untimed_call():
    order = []
    harness.median_milliseconds({name: partial(order.append, name) for name in "abc"}, rounds=3)
    turns = [(name, len(list(calls))) for name, calls in itertools.groupby(order)]
    assert "".join(name for name, _ in turns) == "abcbcacab"
    assert all(calls > harness.BURST for _, calls in turns)


def test_options_are_literals_or_else_strings():
    texts = ["freeze=True", "fallback=false", "cpu_ops=['aten.tanh']", "dump_dir=/my dump"]
    argv = ["--device=host:0", *(f"--option={text}" for text in texts)]
    assert harness.backend_options(harness.argument_parser("").parse_args(argv)) == {
        "device": "host:0",
        "freeze": True,
        "fallback": False,
        "cpu_ops": ["aten.tanh"],
        "dump_dir": "/my dump",
    }
