"""The cache as a user meets it."""

import errno
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import torch_npu_backend as npu
from support import assert_like_eager
from torch_npu_backend._base import atomic


def double(x):
    return x * 2


def start(function, *args, **options):
    """Compiles afresh and checks the result. Returns the programs built, and those read."""
    torch.compiler.reset()
    assert_like_eager(function, *args or [torch.randn(5)], options=options)
    return npu.report().builds, npu.report().cache_hits


BUILT, READ = (1, 0), (0, 1)


def programs_in(folder):
    return {path for path in folder.rglob("*.npu") if b"program.so" in path.read_bytes()}


def test_a_warm_start_in_a_new_process_runs_no_compiler(tmp_path, monkeypatch):
    log, wrapper = tmp_path / "log", tmp_path / "cxx"
    real = os.environ.get("CXX") or shutil.which("c++")
    wrapper.write_text(f'#!/bin/sh\necho "$@" >> {shlex.quote(str(log))}\nexec {real} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    monkeypatch.setenv("TORCH_NPU_BACKEND_CACHE_DIR", str(tmp_path / "cache"))
    assert start(double) == BUILT
    log.unlink()

    script = """
import torch, torch_npu_backend as npu
print(torch.compile(lambda other_name: other_name * 2, backend="npu")(torch.ones(5)).sum().item())
print(npu.report().builds, npu.report().cache_hits, npu.report().ops["aicore"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["10.0", "0", "1", "1"], done.stderr
    assert not log.exists()

    wrapper.write_text(wrapper.read_text() + "# upgraded\n")
    assert start(double) == BUILT


def test_a_damaged_entry_is_rebuilt_and_replaced(tmp_path):
    start(lambda x: x * 3, cache_dir=tmp_path)
    (other,) = programs_in(tmp_path)
    start(double, cache_dir=tmp_path)
    (entry,) = programs_in(tmp_path) - {other}
    good = entry.read_bytes()
    half = len(good) // 2
    flipped = good[:half] + bytes([good[half] ^ 1]) + good[half + 1 :]
    for bad in (flipped, good[:half], b"", other.read_bytes()):
        entry.write_bytes(bad)
        assert start(double, cache_dir=tmp_path) == BUILT
        assert start(double, cache_dir=tmp_path) == READ


def test_what_is_in_the_key(tmp_path):
    def scale_by(*values):
        return lambda x: x * torch.tensor(values)

    first, square = scale_by(1.0, 2.0, 3.0), torch.randn(3, 3)
    assert start(first, square, cache_dir=tmp_path) == BUILT
    assert start(first, torch.randn(3, 3), cache_dir=tmp_path) == READ
    assert start(scale_by(1.0, 2.0, 4.0), square, cache_dir=tmp_path) == BUILT
    assert start(first, square.t(), cache_dir=tmp_path) == BUILT
    assert start(first, square.double(), cache_dir=tmp_path) == BUILT
    assert start(first, square, cache_dir=tmp_path, cache_version="2") == BUILT
    assert start(first, square, cache_dir=tmp_path, cache_version=2) == READ
    harmless = {"fallback": False, "cpu_ops": "tanh", "cache_max_bytes": "1 GB", "device": "host"}
    assert start(first, square, cache_dir=tmp_path, **harmless) == READ


def test_the_sign_of_a_zero_is_in_the_key(tmp_path):
    assert start(lambda x: 1 / (x * 0.0), cache_dir=tmp_path) == BUILT
    assert start(lambda x: 1 / (x * -0.0), cache_dir=tmp_path) == BUILT


def test_no_cache_dir_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_BACKEND_CACHE_DIR", str(tmp_path))
    assert [start(double, cache_dir=None) for _ in range(2)] == [BUILT, BUILT]
    assert list(tmp_path.iterdir()) == []


def test_the_bound_reaches_the_cache(tmp_path):
    assert start(double, cache_dir=tmp_path, cache_max_bytes=100) == BUILT
    assert list(tmp_path.rglob("*.npu")) == []


@pytest.mark.parametrize("trouble", ["in the way", "full"])
def test_an_unusable_folder_costs_one_warning(tmp_path, monkeypatch, trouble):
    def full_disk(*args, **kwargs):
        open(*args, **kwargs).close()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def two_regions(x):
        return (x * 2).tanh() * 3

    folder = tmp_path / "cache"
    if trouble == "full":
        monkeypatch.setattr(atomic, "open", full_disk, raising=False)
    else:
        folder.touch()
    options = {"cache_dir": folder, "cpu_ops": "tanh"}
    with pytest.warns(UserWarning, match="can't use the cache folder.*cache_dir") as caught:
        assert_like_eager(two_regions, torch.randn(5), on=("aicore", "cpu"), options=options)
    assert sum("cache" in str(warning.message) for warning in caught) == 1
    assert npu.report().builds == 2
    assert not [path for path in folder.rglob("*") if path.is_file()]


def test_paths_with_spaces_and_accents(tmp_path, monkeypatch):
    folder = tmp_path / "Zoë's modèles (日本語) $HOME"
    folder.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    assert start(double, cache_dir=folder / "a cache", dump_dir=folder / "a dump") == BUILT
    assert start(double, cache_dir=folder / "a cache") == READ
    assert sorted(path.name for path in folder.glob("[an]*")) == ["a cache", "a dump"]
