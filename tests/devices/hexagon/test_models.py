"""Two whole models. The emulator is too slow for the rest, which scripts/accuracy.py runs."""

import pytest

import accuracy
import zoo
from hexagon_support import V75, V81


@pytest.mark.parametrize(
    ("name", "left_padded", "soc"),
    [pytest.param("resnet50", False, V75, marks=pytest.mark.long), ("minilm", True, V81)],
)
def test_model_is_one_region_and_matches_eager(name, left_padded, soc):
    options = {"device": "hexagon", "soc": soc, "fallback": False}
    result = accuracy.measure(zoo.load(name, left_padded), options)

    assert (result.mode, result.graphs, result.regions) == ("emulator", 1, 1)
    assert result.aicore_share == 1
    assert result.error <= 0.05
    assert result.cosine >= 0.999
    assert result.same_choice is (True if name == "resnet50" else None)
