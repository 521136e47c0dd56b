"""The child process, bisection and the cache."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from hexagon_support import V75, V81, assert_near, assert_on_npu, fallen, on_npu, reasons
from npu_codegen.targets.hexagon import operators
from support import placed
from torch_npu_backend._devices.contract import Rejected
from torch_npu_backend._devices.hexagon import build, child, probe, processes, worker
from torch_npu_backend._devices.hexagon.provider import Provider

X = torch.linspace(-2, 2, 16).view(4, 4)
PROVIDER = Provider("CPU", {"soc_model": "57"})

# The real compiler, in a child that first misbehaves if the model holds a Tanh.
SABOTAGED = """
import json, os, pathlib, runpy, signal, sys, time

class Requests:
    def readline(self):
        if line := sys.__stdin__.readline():
            self.request = json.loads(line)
        return line

def chdir(folder, real=os.chdir):
    real(folder)
    action, model = sys.stdin.request["action"], pathlib.Path("model.onnx")
    if folder == sys.stdin.request["folder"] and {condition}:
        {action}

sys.stdin, os.chdir = Requests(), chdir
runpy.run_path({script!r}, run_name="__main__")
"""
HAS_TANH = "action == 'compile' and b'Tanh' in model.read_bytes()"


@pytest.fixture
def run_in_children(monkeypatch):
    def run(program):
        processes.end_all()
        monkeypatch.setattr(processes, "COMMAND", [sys.executable, "-c", program])

    yield run
    processes.end_all()


@pytest.fixture
def sabotage(run_in_children):
    return lambda action, condition=HAS_TANH: run_in_children(
        SABOTAGED.format(action=action, condition=condition, script=worker.__file__)
    )


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(processes, "ask", lambda *_: pytest.fail("the vendor's compiler ran"))


@pytest.fixture(scope="module")
def doubling():
    return probe._build(PROVIDER)


def assert_doubles(files):
    (result,) = child.run_once(files, PROVIDER, ["y"], {"x": probe.X})
    np.testing.assert_array_equal(result, 2 * probe.X)


def idle_children():
    return [idle.process for idle in processes._idle]


def layers(x):
    return ((x @ x).tanh() @ x).tanh() @ x


def test_a_crash_is_bisected_reported_and_remembered(sabotage, monkeypatch, tmp_path):
    sabotage("os.abort()")
    assert_near(on_npu(layers, cache_dir=tmp_path)(X), layers(X))
    assert fallen() == ["aten.tanh.default"] * 2
    assert all("crashed" in reason for reason in reasons())
    assert placed() == {"aicore": 3, "cpu": 2}

    torch.compiler.reset()
    forbid_compiling(monkeypatch)
    assert_near(on_npu(layers, cache_dir=tmp_path)(X), layers(X))
    assert placed() == {"aicore": 3, "cpu": 2}
    with pytest.raises(npu.UnsupportedError, match=r"tanh.*test_build\.py.*crashed"):
        torch.compiler.reset()
        on_npu(layers, cache_dir=tmp_path, fallback=False)(X)


def test_a_hang_is_cut_short(sabotage, monkeypatch, tmp_path):
    sabotage("time.sleep(600)")
    monkeypatch.setattr(child, "TIME_LIMIT_SECONDS", 3)
    assert_near(on_npu(torch.tanh, cache_dir=tmp_path)(X), X.tanh())
    assert reasons() == ["Qualcomm's compiler took over 3 s"]


def test_an_op_that_the_vendor_refuses_does_not_fall_back_silently(monkeypatch, tmp_path):
    # ONNX Runtime has a Sinh for the CPU, and the NPU has none.
    monkeypatch.setitem(operators.POINTWISE, "tanh", "Sinh")
    function = lambda x: (x @ x).tanh()  # noqa: E731
    assert_near(on_npu(function, cache_dir=tmp_path)(X), function(X))
    assert fallen() == ["aten.tanh.default"]
    assert reasons() == ["Qualcomm's compiler doesn't support it"]


def programs_and_verdicts(cache):
    """All its entries but the traces, which no device has a part in."""
    return [path for path in cache.rglob("*.npu") if b"graph.json" not in path.read_bytes()]


def test_a_broken_compiler_blames_no_op_and_is_not_remembered(run_in_children, tmp_path):
    run_in_children("raise OSError('no library')")
    with pytest.raises(npu.DeviceError, match=r"no library.*reinstall"):
        on_npu(layers, cache_dir=tmp_path)(X)
    assert not programs_and_verdicts(tmp_path)


def test_a_backend_that_cannot_start_is_no_unsupported_op(tmp_path):
    provider = Provider("CPU", {"soc_model": "57", "backend_path": str(tmp_path / "absent.so")})
    with pytest.raises(npu.DeviceError, match=r"SetupBackend failed.*absent\.so.*libcdsprpc"):
        probe._build(provider)


def test_a_child_serves_many_requests_and_threads_get_their_own(doubling):
    processes.end_all()
    assert_doubles(doubling)
    (first,) = idle_children()
    assert_doubles(probe._build(PROVIDER))
    assert idle_children() == [first]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: assert_doubles(probe._build(PROVIDER)), range(6)))


def test_a_child_ends_when_it_is_idle_or_has_grown(doubling, monkeypatch):
    processes.end_all()
    monkeypatch.setattr(processes, "IDLE_SECONDS", 0.3)
    assert_doubles(doubling)
    assert idle_children()[0].wait(60) == 0
    monkeypatch.setattr(processes, "KEPT_UP_TO_BYTES", 2**20)
    assert_doubles(doubling)
    assert idle_children() == []


def test_a_busy_child_ends_with_its_parent(tmp_path):
    hanging = SABOTAGED.format(
        action="print(os.getpid(), file=open('pid', 'w'), flush=True); "
        "os.kill(os.getppid(), signal.SIGKILL); time.sleep(120)",
        condition=True,
        script=worker.__file__,
    )
    program = f"""
import sys
from torch_npu_backend._devices.hexagon import processes, provider
processes.COMMAND = [sys.executable, "-c", {hanging!r}]
processes.ask(provider.Provider("CPU", {{}}), {{"action": "run", "folder": {str(tmp_path)!r}}}, 120)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    with contextlib.suppress(psutil.NoSuchProcess):
        orphan, deadline = psutil.Process(int((tmp_path / "pid").read_text())), time.time() + 60
        while orphan.status() != psutil.STATUS_ZOMBIE:
            assert time.time() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("action", "message", "lasting"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", r"runtime crashed \(SIGSEGV\)", True),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed", False),
        ("raise MemoryError", "out of memory", False),
        ("os.write(2, b'what(): std::bad_alloc'); os.abort()", "out of memory", False),
        ("os._exit(5)", "ended unexpectedly", False),
        ("time.sleep(120)", "took over", False),
    ],
)
def test_only_a_real_crash_is_a_verdict(doubling, sabotage, monkeypatch, action, message, lasting):
    sabotage(action, condition=True)
    if "sleep" in action:
        monkeypatch.setattr(child, "TIME_LIMIT_SECONDS", 0.1)
    with pytest.raises(Rejected, match=message) as caught:
        assert_doubles(doubling)
    assert caught.value.lasting is lasting and idle_children() == []


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interruption_blames_no_op_and_is_not_remembered(sabotage, tmp_path, name):
    # A test run in the background inherits an ignored SIGINT.
    sabotage(f"signal.signal(signal.{name}, signal.SIG_DFL); os.kill(os.getpid(), signal.{name})")
    with pytest.raises(npu.DeviceError, match=f"interrupted.*{name}"):
        on_npu(layers, cache_dir=tmp_path)(X)
    assert not programs_and_verdicts(tmp_path)


def test_a_crash_that_earlier_requests_caused_is_no_verdict(doubling, sabotage):
    sabotage("os.abort()", "(os.getenv('SERVED'), os.environ.update(SERVED='1'))[0]")
    assert_doubles(doubling)
    (first,) = idle_children()
    assert_doubles(doubling)
    assert first.returncode == -signal.SIGABRT


def test_a_child_that_was_killed_while_idle_is_replaced(doubling):
    assert_doubles(doubling)
    os.kill(idle_children()[-1].pid, signal.SIGINT)
    assert_doubles(doubling)


def test_a_full_disk_blames_no_op_and_is_not_remembered(sabotage, tmp_path):
    sabotage("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))")
    with pytest.raises(npu.DeviceError, match="make room"):
        on_npu(layers, cache_dir=tmp_path)(X)
    assert not programs_and_verdicts(tmp_path)


def test_a_full_disk_while_the_model_is_written_blames_no_op(monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(build, "write_model", full)
    with pytest.raises(npu.DeviceError, match=r"temporary files.*No space"):
        on_npu(layers, cache_dir=tmp_path)(X)
    assert not programs_and_verdicts(tmp_path)


def test_temporary_files_may_be_in_a_folder_of_any_name(monkeypatch, tmp_path):
    (folder := tmp_path / "José 文").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert_doubles(probe._build(PROVIDER))
    assert not list(folder.iterdir())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("view", [np.asarray, np.transpose, np.flip, lambda x: x[0, 1, ...]])
def test_read_only_weights_are_narrowed(view):
    weight = X.numpy().copy()
    weight.flags.writeable = False
    narrowed = build._narrow(view(weight))
    np.testing.assert_array_equal(narrowed, view(weight).astype(np.float16), strict=True)


def test_the_cache_is_keyed_by_chip_and_survives_damage(monkeypatch, tmp_path, capfd):
    model = nn.Linear(4, 4)

    def start(**options):
        torch.compiler.reset()
        assert_on_npu(model, X, cache_dir=tmp_path, **options)
        return npu.report().builds, npu.report().cache_hits

    assert start(soc=V75) == (1, 0)
    (entry,) = programs_and_verdicts(tmp_path)
    with monkeypatch.context() as patch:
        forbid_compiling(patch)
        assert start(soc="8 Gen 3", power="low") == (0, 1)

    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    entry.write_bytes(damaged)
    assert start(soc=V75) == (1, 0)
    assert start(soc=V81) == (1, 0)
    assert start(soc=V81, priority="high", tune=True) == (1, 0)
    assert capfd.readouterr().out == ""


def test_a_tied_weight_is_written_once(tmp_path):
    """Not one that an embedding reads too: Qualcomm's compiler lays that out twice in any case."""
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.ReLU(), nn.Linear(32, 32, bias=False))
    model[2].weight = model[0].weight
    assert_on_npu(model, torch.randn(2, 32), dump_dir=tmp_path)
    (text,) = tmp_path.rglob("*model.onnx.txt")
    assert text.read_text().count("constants/") == 1


def test_the_stages_are_dumped(tmp_path):
    assert_on_npu(nn.Linear(4, 4), X, dump_dir=tmp_path)
    (model,) = tmp_path.rglob("*model.onnx.txt")
    assert "Conv" in model.read_text()


def test_opening_the_device_does_not_need_the_slow_import_of_onnx():
    program = (
        "import sys, torch_npu_backend._devices.hexagon.device; sys.exit('onnx' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
