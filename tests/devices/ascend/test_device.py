"""Finding the device, choosing it, and packages that are built without it."""

import json
import subprocess
import sys
import types

import pytest
import torch

import torch_npu_backend as npu
from ascend_double import toolkit
from ascend_support import fused, on_ascend
from support import compiled, placed
from torch_npu_backend._api import cli, selftest
from torch_npu_backend._devices.ascend import cann as discovery
from torch_npu_backend._devices.ascend import kernels
from torch_npu_backend._devices.ascend.finish import CODEGEN, NATIVE
from torch_npu_backend._devices.toolchain import find_compiler

FOR_910B1 = {"device": "ascend", "soc": "Ascend910B1"}


def ascend():
    return next(device for device in npu.devices() if device.name == "ascend")


def block():
    layers = [torch.nn.Linear(16, 24), torch.nn.GELU(), torch.nn.LayerNorm(24)]
    return torch.nn.Sequential(*layers).eval()


@pytest.fixture
def restarted(cann):
    """The test changes what ACL finds when it starts."""
    discovery._start.cache_clear()
    yield cann
    discovery._start.cache_clear()


def test_without_cann_it_names_the_library(no_cann):
    assert (ascend().available, ascend().mode) == (False, "hardware")
    with pytest.raises(npu.DeviceError, match=r"libascendcl\.so is not in .*nowhere.*set_env\.sh"):
        on_ascend(torch.neg)(torch.ones(3))


def test_a_library_that_does_not_load(no_cann, tmp_path):
    (tmp_path / "nowhere/lib64").mkdir(parents=True)
    (tmp_path / "nowhere/lib64/libascendcl.so").write_text("not a library")
    assert "don't load" in ascend().reason and "libascendcl.so" in ascend().reason


def test_no_card_or_another_chip(restarted):
    restarted.devices = 0
    assert "no Ascend device" in ascend().reason
    restarted.devices, restarted.chip = 1, b"Ascend310P3"
    assert "'Ascend310P3', and not one of Ascend910B1" in ascend().reason


def test_options(cann):
    with pytest.raises(npu.OptionError, match="did you mean 'Ascend910B2'"):
        on_ascend(torch.neg, soc="Ascend901B2")(torch.ones(3))
    with pytest.warns(UserWarning, match="ascend device ignores the option 'power'"):
        on_ascend(lambda x: x @ x, soc=" 910b3 ", power="low")(torch.ones(3, 3))


def test_auto_waits_for_a_selftest_of_this_cann(cann, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TORCH_NPU_BACKEND_CACHE_DIR", str(tmp_path))

    def chosen():
        torch.compiler.reset()
        with torch.no_grad():
            compiled(lambda x: x.t().contiguous(), cpu_ops=["aten.clone"])(torch.ones(3, 3))
        return npu.report().device

    assert chosen() == "host" and not cann.calls

    assert cli.main(["selftest", "--device", "ascend", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [check["op"] for check in result["checks"]] == [*selftest.CASES, *selftest.MORE_CASES]
    assert all(check["error"] <= selftest.CPU_TOLERANCE for check in result["checks"])
    details = result["details"]
    assert details["ascend chip"] == "Ascend910B3" and toolkit.VERSION in details["CANN"]
    assert "bishengir-compile 1." in details["kernel compiler"]
    assert chosen() == "ascend"

    with monkeypatch.context() as upgraded:
        upgraded.setattr(discovery.Cann, "version", lambda _: "newer")
        assert chosen() == "host"

    monkeypatch.setattr(selftest, "CASES", {"matmul": selftest.CASES["matmul"]})
    monkeypatch.setattr(selftest, "MORE_CASES", {})
    cann.failing = "aclnnMatmul", 1
    assert cli.main(["selftest", "--device", "ascend"]) == 1
    printed = capsys.readouterr().out
    assert "aclnnMatmul returned 507899" in printed and toolkit.VERSION in printed
    assert chosen() == "host"


@pytest.mark.parametrize("how", ["imported", "installed"])
def test_devices_says_when_torch_npu_owns_the_name(no_cann, monkeypatch, tmp_path, capsys, how):
    npu.backend.reset()  # so that it warns again
    assert cli.main(["devices"]) == 0 and not capsys.readouterr().err
    if how == "imported":
        monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    else:
        (metadata := tmp_path / "torch_npu-2.14.0.dist-info").mkdir()
        (metadata / "entry_points.txt").write_text("[torch_dynamo_backends]\nnpu = torch_npu.a:b\n")
        monkeypatch.syspath_prepend(tmp_path)
    advice = 'torch_npu owns the backend name "npu" here: use backend="torch_npu_backend"'
    assert cli.main(["devices"]) == 0 and advice in capsys.readouterr().err
    with pytest.warns(UserWarning, match=advice):
        npu.devices()


def test_a_package_is_built_without_cann_and_finished_with_it(huawei_compiler, no_cann, tmp_path):
    model, x, path = block(), torch.randn(3, 16), tmp_path / "model.npu"
    with pytest.raises(npu.OptionError, match="name the chip with the option 'soc'"):
        npu.export(model, (x,), path, options={"device": "ascend"})
    npu.export(model, (x,), path, options=FOR_910B1 | {"dump_dir": tmp_path / "dump"})
    names = fused()
    assert names and set(placed()) == {"aicore"}
    assert {file.stem[3:] for file in tmp_path.rglob("*.mlir")} == names
    with pytest.raises(npu.DeviceError, match=r"package is for ascend.*libascendcl\.so"):
        npu.load(path)

    with toolkit.installed() as runtime:
        torch.testing.assert_close(npu.load(path)(x), model(x))
        assert {kernel.name for kernel in runtime.kernels} == names
        assert {kernel.blocks for kernel in runtime.kernels} == {40}  # the chip that is there
        torch.testing.assert_close(npu.load(path, options={"soc": "910b1"})(x), model(x))
        with pytest.raises(npu.OptionError, match="built for the soc Ascend910B1, not 910B2"):
            npu.load(path, options={"soc": "910B2"})

    (task_code,) = tmp_path.rglob("*_tasks.cpp")
    strict = ["-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-I", NATIVE]
    strict += ["-I", CODEGEN / "native"]
    strict += ["-isystem", toolkit.root() / "include"]
    find_compiler().run([*strict, task_code, NATIVE / "ascend_driver.cpp"], tmp_path)


def test_a_package_whose_kernel_this_cann_rejects(refusing_compiler, monkeypatch, tmp_path):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("ASCEND_HOME_PATH", str(tmp_path))
        npu.export(block(), (torch.randn(3, 16),), tmp_path / "model.npu", options=FOR_910B1)
    with pytest.raises(npu.DeviceError, match=r"rejects the kernel fused_\w+: not today. Export"):
        npu.load(tmp_path / "model.npu")


def test_a_killed_compiler_slows_a_program_only_this_once(refusing_compiler, tmp_path):
    path, mark = toolkit.root() / "bin/bishengir-compile", tmp_path / "killed"
    path.write_text(
        f"#!/bin/sh\n[ -e '{mark}' ] || kill -KILL $$\necho 'error: not today' >&2\nexit 1\n"
    )
    x = torch.randn(3, 16)
    for reason in ("interrupted by signal 9", "not today"):
        torch.compiler.reset()
        with pytest.warns(UserWarning, match=reason):
            torch.testing.assert_close(on_ascend(lambda x: x.exp() + x)(x), x.exp() + x)
        assert (npu.report().builds, npu.report().ops["aicore"]) == (1, 2)
        mark.touch()


def test_a_warm_start_runs_no_compiler(cann, monkeypatch):
    model, x = block(), torch.randn(3, 16)
    on_ascend(model)(x)
    torch.compiler.reset()
    kernels._compile.cache_clear()
    monkeypatch.setattr(subprocess, "run", None)
    torch.testing.assert_close(on_ascend(model)(x), model(x))
    assert (npu.report().builds, npu.report().cache_hits) == (0, 1)
