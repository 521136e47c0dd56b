import importlib.metadata
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from torch_npu_backend._api import cli, selftest
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._devices.host.executable import HostExecutable

CHECKOUT = Path(__file__).parents[2]
PACKAGE = CHECKOUT / "tests/fixtures/format1.npu"


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        assert cli.main(list(map(str, words))) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


def test_both_ways_to_start_it(run):
    printed = subprocess.check_output(
        [sys.executable, "-m", "torch_npu_backend", "devices", "--json"]
    )
    assert json.loads(printed) == run("--json", "devices")
    assert {"name": "host", "available": True, "mode": "cpu", "reason": None} in json.loads(printed)
    scripts = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["scripts"]
    assert importlib.metadata.EntryPoint("", scripts["torch-npu-backend"], "").load() is cli.main


def test_devices_says_why_one_is_unavailable(run, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    assert "no C++ compiler" in run("devices")
    assert "no C++ compiler" in run("selftest", "--device", "host", status=1)
    assert "did you mean 'host'" in run("selftest", "--device", "hots", status=1)


def test_selftest_passes(run):
    result = run("selftest", "--device", "host", "--json")
    assert result["passed"] and [check["op"] for check in result["checks"]] == list(selftest.CASES)
    assert all(check["error"] <= selftest.CPU_TOLERANCE for check in result["checks"])
    assert {"torch-npu-backend", "torch"} <= result["details"].keys()


def test_selftest_finds_a_wrong_device(run, monkeypatch):
    monkeypatch.setattr(selftest, "CASES", {"relu": (lambda x: torch.relu(x), [(8,)])})
    monkeypatch.setattr(HostExecutable, "__call__", lambda _, x, outputs, n: outputs[0].zero_())
    text = run("selftest", "--device", "host", status=1)
    assert "differs from eager" in text and "0 of 1 passed" in text


def test_inspect(run, tmp_path):
    summary = run("inspect", PACKAGE, "--json")
    (size,) = summary["symbols"]
    assert summary["inputs"] == [{"name": "x", "dtype": "float32", "shape": [size, 4]}]
    assert (summary["format"], summary["device"], summary["regions"]) == (1, "host", 2)
    assert summary["weights"] == {"tensors": 1, "bytes": 16, "files": []}
    text = run("inspect", PACKAGE)
    assert f"float32[{size}, 4]" in text and "aten.tanh.default" in text

    (tmp_path / "cut.npu").write_bytes(PACKAGE.read_bytes()[:900])
    assert "truncated" in run("inspect", tmp_path / "cut.npu", status=1)
    assert "No such file" in run("inspect", tmp_path / "absent", "--json", status=1)["error"]


def test_cache_clear_removes_only_our_entries(run, tmp_path, monkeypatch):
    root = tmp_path / "cache"
    monkeypatch.setenv("TORCH_NPU_BACKEND_CACHE_DIR", str(root))
    assert run("cache", "info", "--json")["entries"] == 0 and not root.exists()
    for digit in "01":
        Cache(root, 2**20).put(digit * 64, Artifact({}, {"object": b"code"}))
    size = sum(path.stat().st_size for path in root.rglob("*.npu"))
    theirs = {root / "notes.txt", root / "artifacts/model.npu", root / f"{'2' * 64}.npu"}
    for path in theirs:
        path.write_text("not ours")

    info = run("cache", "info", "--json")
    assert (info["path"], info["entries"], info["bytes"]) == (str(root), 2, size)
    assert run("cache", "clear", "--cache-dir", tmp_path / "other", "--json")["removed"] == 0
    assert "removed 2 entries" in run("cache", "clear")
    assert {path for path in root.rglob("*") if path.is_file()} == theirs
    monkeypatch.setenv("TORCH_NPU_BACKEND_CACHE_DIR", "none")
    assert "the cache is off" in run("cache", "clear")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert torch.__version__ in "".join(capsys.readouterr().out.split())
