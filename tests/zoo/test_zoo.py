import pytest

import accuracy
import zoo


# BERT is MiniLM's architecture, only larger.
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.long if n == "bert" else ()) for n in zoo.ZOO]
)
def test_model_runs_whole_on_the_device_and_matches_eager(name):
    result = accuracy.measure(zoo.load(name), {"device": "host"})

    assert result.fallbacks == []
    assert (result.graphs, result.regions, result.ops["cpu"]) == (1, 1, 0)
    assert result.aicore_share >= 0.9
    assert result.error <= 1e-4
    assert 0 < result.workspace_bytes <= 1.15 * result.peak_live_bytes
