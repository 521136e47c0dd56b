import os
import shutil

import pytest
import torch

import torch_npu_backend as npu
from support import assert_like_eager, compiled, placed
from torch_npu_backend._devices import toolchain

REAL_COMPILER = os.environ.get("CXX") or shutil.which("c++")


def double(x):
    return x * 2


def host():
    return next(device for device in npu.devices() if device.name == "host")


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_host_is_available_and_is_not_called_an_npu():
    assert (host().available, host().mode, host().reason) == (True, "cpu", None)


def test_no_compiler_gives_one_warning_then_the_cpu(no_compiler):
    with pytest.warns(UserWarning, match=r"no C\+\+ compiler.*apt install") as caught:
        assert_like_eager(double, torch.randn(5), on=("cpu",))
        assert_like_eager(lambda x: x.t().softmax(0) + 1, torch.randn(2, 3), on=("cpu",))
    assert sum("compiler" in str(warning.message) for warning in caught) == 1
    assert (npu.report().regions, npu.report().builds) == (0, 0)
    assert not host().available and "apt install" in host().reason


def test_no_compiler_is_an_error_without_fallback(no_compiler):
    with pytest.raises(npu.UnsupportedError, match="apt install"):
        compiled(double, fallback=False)(torch.randn(5))


STAND_IN = 'echo "xcode-select: note: No developer tools were found" >&2; exit 1'
OLD_GCC = f'exec {REAL_COMPILER} -w -U__clang__ -U__GNUC__ -D__GNUC__=8 "$@"'


@pytest.mark.parametrize("named", [False, True], ids=["on the path", "as CXX"])
@pytest.mark.parametrize(("body", "cause"), [(STAND_IN, "developer tools"), (OLD_GCC, "GCC 9")])
def test_an_unfit_compiler_counts_as_none(no_compiler, tmp_path, monkeypatch, body, cause, named):
    path = script(tmp_path / "g++", body)
    if named:
        monkeypatch.setenv("CXX", path)
    with pytest.warns(UserWarning, match=f"{cause}.*apt install"):
        assert_like_eager(double, torch.randn(5), on=("cpu",))
    assert not host().available and cause in host().reason


def test_the_next_compiler_is_taken_and_a_warm_start_runs_neither(tmp_path, monkeypatch):
    runs = tmp_path / "runs"
    script(tmp_path / "g++", f'echo >> "{runs}"; {STAND_IN}')
    script(tmp_path / "clang++", f'echo >> "{runs}"; exec {REAL_COMPILER} "$@"')
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert_like_eager(double, torch.randn(5))
    runs.unlink()
    torch.compiler.reset()
    toolchain._complaint.cache_clear()  # as in a new process
    assert_like_eager(double, torch.randn(5))
    assert npu.report().cache_hits == 1 and not runs.exists()


def test_loading_a_package_runs_no_compiler(tmp_path, monkeypatch):
    x = torch.randn(5)
    path = npu.export(double, (x,), tmp_path / "double.npu")
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", 'touch "$0.ran"'))
    torch.testing.assert_close(npu.load(path)(x), x * 2)
    assert not (tmp_path / "cxx.ran").exists()


@pytest.mark.parametrize("name", ["no-such-compiler", "O'Brien/g++"])
def test_a_cxx_that_is_not_there_is_named(monkeypatch, name):
    monkeypatch.setenv("CXX", name)
    assert not host().available and name in host().reason


@pytest.mark.parametrize("form", ["path", "command"])
def test_cxx_is_a_path_or_a_command(tmp_path, monkeypatch, form):
    body = f'touch "$0.ran"; exec {REAL_COMPILER} "$@"'
    path = script(tmp_path / "O'Brien's et Zoë's tools" / "cxx", body)
    monkeypatch.setenv("CXX", path if form == "path" else f'"{path}" -DUNUSED')
    assert_like_eager(double, torch.randn(5))
    assert os.path.exists(f"{path}.ran")


def test_a_failing_compiler_raises_and_the_next_call_tries_again(tmp_path, monkeypatch):
    body = f'[ -e "$0.fixed" ] && exec {REAL_COMPILER} "$@"; echo "out of memory" >&2; exit 1'
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", body))
    fast, x = compiled(double), torch.randn(5)
    with pytest.raises(npu.CompileError, match=r"(?s)aten.mul.*test_toolchain.py.*out of memory"):
        fast(x)
    (tmp_path / "cxx.fixed").touch()
    torch.testing.assert_close(fast(x), x * 2)
    assert placed() == {"aicore": 1}


def test_a_compiler_that_writes_nothing_is_a_compile_error(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", "exit 0"))
    with pytest.raises(npu.CompileError):
        compiled(double)(torch.randn(5))


def test_a_compiler_behind_a_launcher_is_part_of_the_key(tmp_path, monkeypatch):
    launcher = script(tmp_path / "launcher", 'exec "$@"')
    for version in ("1", "2.0"):
        compiler = script(tmp_path / "cxx", f'exec {REAL_COMPILER} "$@" # {version}')
        monkeypatch.setenv("CXX", f'"{launcher}" "{compiler}"')
        torch.compiler.reset()
        assert_like_eager(double, torch.randn(5))
        assert npu.report().builds == 1
