"""A seeded, quick part of scripts/check/fuzz_npu.py."""

import os

import pytest

from check import fuzz_npu
from hexagon_support import V75, V81
from zoo import npu_programs

# Half of each list are seeds that have caught a fault of the vendor's compiler.
SEEDS = {
    V75: [1, 2, 3, 4, 6, 7, 8, 93, 117, 130, 201, 242, 411, 446, 100056, 102509, 200110],
    V81: [9, 10, 11, 12, 13, 14, 15, 70, 185, 219, 229, 443, 452, 513],
}


@pytest.mark.parametrize(("soc", "seed"), [(soc, seed) for soc in SEEDS for seed in SEEDS[soc]])
def test_program_is_right_in_its_first_lowering(soc, seed, monkeypatch):
    monkeypatch.setenv("CXX", os.devnull)  # what the NPU leaves then takes no building
    verdict, details = fuzz_npu.judge(seed, {"device": "hexagon", "soc": soc})
    assert verdict == "stayed", f"{details}\n{npu_programs.random_program(seed)}"


@pytest.mark.parametrize(
    ("options", "tolerance", "verdict"), [({}, 1e-7, "wrong"), ({"precision": "exact"}, 1, "left")]
)
def test_judge_notices(options, tolerance, verdict, monkeypatch):
    monkeypatch.setenv("CXX", os.devnull)
    assert fuzz_npu.judge(1, {"device": "hexagon", **options}, tolerance)[0] == verdict
