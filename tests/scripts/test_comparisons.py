from math import nan

import pytest

from check import conformance


def test_a_number_that_is_nan_matches_only_nan():
    conformance.assert_same([nan, 1.0], [nan, 1.0], values=True)
    with pytest.raises(AssertionError, match="nan is not 1"):
        conformance.assert_same([nan], [1.0], values=True)
