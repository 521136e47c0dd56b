"""A seeded, quick part of scripts/check/fuzz.py, which asserts values and placement."""

import pytest

from check import fuzz


@pytest.mark.parametrize(("dynamic", "examples"), [(False, 25), (True, 8)])
def test_random_programs_give_eagers_results(dynamic, examples):
    fuzz.fuzz(examples, seed=1, dynamic=dynamic, options={})
