"""Discovery, options, and where the ops that the NPU leaves run."""

import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from hexagon_support import assert_falls_back, assert_near, assert_on_npu, fallen, on_npu
from support import compiled, placed
from torch_npu_backend._base.options import read_options
from torch_npu_backend._devices import choose_device
from torch_npu_backend._devices.contract import DeviceInfo
from torch_npu_backend._devices.hexagon import child, probe, provider, vendor

X = torch.linspace(-2, 2, 16).view(4, 4)

WITHOUT_A_COMPILER = """
import sys, torch
import torch_npu_backend as npu

x = torch.linspace(-2, 2, 16).view(4, 4)
npu.devices()
torch.compile(torch.relu, backend="npu")(x)
assert npu.report().device == "host"
assert not {"onnx", "onnxruntime"} & sys.modules.keys()

torch.compiler.reset()
function = lambda x: (x @ x).logcumsumexp(0)
fast = torch.compile(function, backend="npu", options={"device": "hexagon"})
torch.testing.assert_close(fast(x), function(x), atol=0.02, rtol=0)
print(npu.report().ops, [kernel["kind"] for kernel in npu.report().kernels])
"""


def hexagon():
    return next(device for device in npu.devices() if device.name == "hexagon")


def settings(mode=None, **options):
    return provider.choose_provider(read_options(options, mode), "emulator").settings


def test_the_emulator_is_listed_but_never_chosen():
    assert (hexagon().available, hexagon().mode) == (True, "emulator")
    assert choose_device(read_options()).info().name == "host"


def test_a_fresh_process_needs_no_compiler_and_prints_no_noise():
    child = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_COMPILER],
        env=os.environ | {"CXX": "no-such-compiler"},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    assert child.stdout == "{'aicore': 1, 'aicpu': 0, 'custom': 0, 'cpu': 1} ['aicore']\n"


def test_auto_takes_hardware_only_if_the_provider_finds_it(monkeypatch):
    monkeypatch.setattr(provider.platform, "machine", lambda: "ARM64")
    assert "no Hexagon NPU was found" in hexagon().reason
    assert choose_device(read_options()).info().name == "host"

    found = types.SimpleNamespace(device=types.SimpleNamespace(vendor_id=1, device_id=2))
    monkeypatch.setattr(vendor, "provider_devices", lambda kind: [found] * (kind == "NPU"))
    monkeypatch.setattr(probe, "why_broken", lambda *_: None)
    device = choose_device(read_options())
    assert (device.info().name, device.info().mode) == ("hexagon", "hardware")
    identity, found.device.device_id = device.identity(), 3
    assert device.identity() != identity


@pytest.fixture
def listed_npu(monkeypatch):
    """The emulator passes for hardware. Returns the provider's settings, for the test to change."""
    emulated = provider.Provider("CPU", {"soc_model": "57"})
    monkeypatch.setattr(provider, "discover", lambda: DeviceInfo("hexagon", True, "hardware"))
    monkeypatch.setattr(provider, "choose_provider", lambda *_: emulated)
    monkeypatch.setattr(probe, "_findings", {})
    npu.backend.reset()  # so that it warns again
    return emulated.settings


def test_two_chips_share_no_verdict_even_if_one_soc_is_named(listed_npu, monkeypatch):
    device, identities = choose_device(read_options({"device": "hexagon", "soc": "SM8650"})), set()
    for chip in ("one", "another"):
        monkeypatch.setattr(provider, "detected_chip", chip.__str__)
        identities.add(device.identity())
    assert len(identities) == 2


def assert_auto_takes_host(because, **options):
    with pytest.warns(UserWarning, match=f"passes over hexagon.*{because}") as warned:
        for function in (torch.relu, torch.neg):
            result = torch.compile(function, backend="npu", options=options or None)(X)
            assert torch.equal(result, function(X)) and npu.report().device == "host"
    assert len(warned) == 1


def test_auto_passes_over_an_npu_without_float16(listed_npu):
    listed_npu["soc_model"] = "93"  # QCS6490
    assert_auto_takes_host("no float16")


def test_auto_passes_over_an_npu_whose_backend_does_not_start(listed_npu, tmp_path):
    listed_npu["backend_path"] = str(tmp_path / "absent.so")
    assert_auto_takes_host(r"SetupBackend failed.*absent\.so")


def test_auto_passes_over_libraries_that_do_not_load(monkeypatch):
    monkeypatch.setattr(provider.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(vendor, "provider_devices", mock.Mock(side_effect=OSError("old glibc")))
    npu.backend.reset()
    with pytest.warns(UserWarning, match="passes over hexagon.*old glibc"):
        assert choose_device(read_options()).info().name == "host"


def test_auto_checks_a_working_npu_in_each_process_but_builds_once(
    listed_npu, monkeypatch, tmp_path
):
    options = read_options({"cache_dir": tmp_path})
    assert choose_device(options).info().name == "hexagon"
    monkeypatch.setattr(child, "_perform", lambda *_: pytest.fail("a child was asked"))
    probe._findings.clear()
    assert choose_device(options).info().name == "hexagon"

    probe._findings.clear()
    monkeypatch.setattr(vendor, "open_session", mock.Mock(side_effect=RuntimeError("no access")))
    assert_auto_takes_host("no access", cache_dir=tmp_path)


@pytest.mark.parametrize("soc", ["QCS8300", "QCS8550", "qcs9100"])
def test_linux_boards_can_be_built_for(soc):
    assert_on_npu(nn.Linear(4, 4), X, soc=soc)


@pytest.mark.parametrize(
    ("library", "given"),
    [(r"C:\Users\Jo\QnnHtp.dll",) * 2, (r"C:\Users\José\QnnHtp.dll", "QnnHtp.dll")],
)
def test_windows_gets_a_backend_path_that_it_can_read(monkeypatch, library, given):
    monkeypatch.setattr(vendor, "sys", types.SimpleNamespace(platform="win32"))
    assert vendor.backend_path(library) == given


# Notes the variable as ONNX Runtime is about to load, and stops it if telemetry would be on.
IMPORT_GUARD = """
import os, sys

class Guard:
    def find_spec(self, name, *_):
        if name.startswith("onnxruntime."):
            sys.meta_path.remove(self)
            setting = os.environ.get("ORT_DISABLE_TELEMETRY")
            with open(os.path.join(os.environ["HOME"], "seen"), "a") as seen:
                print(setting, file=seen)
            if setting != "1":
                os._exit(0)

sys.meta_path.insert(0, Guard())
"""


def home_after(program, tmp_path, **variables):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "sitecustomize.py").write_text(IMPORT_GUARD)
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("ORT_", "XDG_"))}
    path = os.pathsep.join([str(tmp_path), *filter(None, [kept.get("PYTHONPATH")])])
    env = kept | {"HOME": str(home), "PYTHONPATH": path, **variables}
    subprocess.run([sys.executable, "-c", program], env=env, check=True)
    return {file.name: file.read_text() for file in home.rglob("*") if file.is_file()}


def test_telemetry_is_off_here_and_in_the_child(tmp_path):
    program = """
from torch_npu_backend._devices.hexagon import probe, session, provider
emulator = provider.Provider("CPU", {"soc_model": "57"})
session.Session(probe._build(emulator), emulator).run(["y"], {"x": probe.X})
"""
    assert home_after(program, tmp_path) == {"seen": "1\n1\n"}


def test_the_users_own_telemetry_setting_is_kept(tmp_path):
    program = f"import runpy; runpy.run_path({vendor.__file__!r})['provider_devices']('CPU')"
    assert home_after(program, tmp_path, ORT_DISABLE_TELEMETRY="0") == {"seen": "0\n"}


def test_a_missing_extra_names_the_remedy(monkeypatch):
    monkeypatch.setattr(provider, "MODULES", ("a_module_that_is_not_installed",))
    assert not hexagon().available
    with pytest.raises(npu.DeviceError, match=r"pip install .*\[hexagon\]"):
        on_npu(torch.relu)(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"soc": "SM8651"}, "did you mean 'SM8650'"),
        ({"soc": "0"}, "Choose from SM8450"),
        ({"soc": "QCS6490"}, "no float16"),
        ({"power": "hihg"}, "did you mean 'high'"),
        ({"precision": "fp32"}, "Choose from auto, exact, fp16"),
        ({"op_packages": "MyOp:missing.so:Provider"}, "existing library"),
        ({"op_packages": 3}, "a list of them"),
    ],
)
def test_bad_values_are_ours_to_refuse(options, message):
    with pytest.raises(npu.OptionError, match=message):
        on_npu(torch.relu, **options)(X)


def test_options_reach_the_vendor(tmp_path):
    library = tmp_path / "C:ops.so"
    library.touch()
    package = f"MyOp:{library}:Provider:HTP"
    assert settings() == {"soc_model": "57"}
    assert settings(
        "max-autotune",
        soc="Snapdragon X2 Elite",
        power="high",
        priority="low",
        op_packages=[package],
    ) == {
        "soc_model": "88",
        "htp_performance_mode": "burst",
        "qnn_context_priority": "low",
        "htp_graph_finalization_optimization_mode": "3",
        "op_packages": package,
    }


def test_an_op_package_is_found_from_the_compilers_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.so").touch()
    assert settings(op_packages="Op:ops.so:Make")["op_packages"] == f"Op:{tmp_path}/ops.so:Make"


@pytest.mark.parametrize(
    ("device", "option"), [("hexagon", {"bandwidth": "high"}), ("host", {"power": "low"})]
)
def test_an_ignored_option_warns_once(device, option):
    with pytest.warns(UserWarning, match=f"{device} device ignores") as warned:
        for function in (torch.t, torch.ravel):
            compiled(function, device=device, **option)(X)
    assert len(warned) == 1


def test_exact_precision_keeps_float32_off_the_npu():
    model = nn.Linear(4, 4)
    with torch.no_grad():
        torch.testing.assert_close(on_npu(model, precision="exact")(X), model(X))
    assert placed() == {"cpu": 1}
    torch.compiler.reset()
    assert_on_npu(model.half(), X.half(), precision="exact")


def test_mask_preparation_does_not_split_the_model():
    table, layer = nn.Embedding(16, 4), nn.Linear(4, 4)

    def model(x, mask):
        hidden = layer(x)
        positions = (mask + 1).cumsum(0) - 1
        return layer(hidden + table(positions))

    assert_falls_back(model, X, torch.tensor([0, 1, 1, 0]), because="prepares", regions=1)
    assert fallen() == ["aten.cumsum.default", "aten.add.Tensor"]
    assert {kernel["kind"] for kernel in npu.report().kernels} == {"aicore", "cpu"}


def test_a_light_tail_gets_no_region_of_its_own():
    assert_falls_back(lambda x: (x @ x).logcumsumexp(0).T + 1, X, because="no matmul", regions=1)


def test_cpu_ops_and_random_draws_between_regions():
    def function(x):
        hidden = (x @ x).tanh() + torch.rand_like(x)
        return hidden.T, hidden @ x

    torch.manual_seed(0)
    want = function(X)
    torch.manual_seed(0)
    assert_near(on_npu(function, cpu_ops=["aten.tanh"])(X), want)
    assert fallen() == ["aten.tanh.default", "aten.rand_like.default"]
    assert npu.report().regions == 2
