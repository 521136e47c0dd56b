from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_npu_backend as npu
from support import assert_like_eager, compiled, placed
from torch_npu_backend._base.options import read_options

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("device", " Host ", "host"),
        ("device", "host:0", "host:0"),
        ("fallback", "False", False),
        ("fallback", "off", False),
        ("fallback", 0, False),
        ("fallback", "YES", True),
        ("cpu_ops", "tanh", ("aten.tanh",)),
        ("cpu_ops", "aten.tanh, aten::exp", ("aten.exp", "aten.tanh")),
        ("cpu_ops", ["torch.ops.aten.add.Tensor"], ("aten.add.Tensor",)),
        ("cpu_ops", {aten.tanh, aten.exp.default}, ("aten.exp.default", "aten.tanh")),
        ("cpu_ops", aten.tanh.default, ("aten.tanh.default",)),
        ("cpu_ops", aten.tanh, ("aten.tanh",)),
        ("cpu_ops", None, ()),
        ("min_region_size", "3", 3),
        ("min_region_size", None, None),
        ("shapes", "Strict", "strict"),
        ("max_programs", " 4 ", 4),
        ("cache_dir", None, None),
        ("cache_dir", "None", None),
        *(("cache_dir", word, None) for word in ("off", " No ", "False", "0", False, 0)),
        ("dump_dir", "OFF", None),
        ("dump_dir", "./off", Path.cwd() / "off"),
        ("dump_dir", Path("1"), Path.cwd() / "1"),
        ("cache_dir", "~/npu cache", Path.home() / "npu cache"),
        ("cache_dir", Path("relative"), Path.cwd() / "relative"),
        ("cache_dir", " ~/npu cache ", Path.home() / "npu cache"),
        ("cache_version", 3, "3"),
        ("cache_max_bytes", 1e9, 10**9),
        ("cache_max_bytes", "500 MB", 500 * 10**6),
        ("cache_max_bytes", "1.5GiB", 3 * 2**29),
    ],
    ids=lambda value: "a set" if isinstance(value, set) else str(value),  # its order varies
)
def test_values_as_people_type_them(name, typed, meant):
    assert getattr(read_options({name: typed}, environment={}), name) == meant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"falback": False}, "unknown option 'falback'; did you mean 'fallback'"),
        ({"cachedir": "x"}, "did you mean 'cache_dir'"),
        ({3: 4}, "unknown option 3"),
        ({"device": "hots"}, "did you mean 'host'"),
        ({"device": "host:one"}, "whole number"),
        ({"fallback": "flase"}, "did you mean 'false'"),
        ({"shapes": "adaptiv"}, "did you mean 'adaptive'"),
        ({"cpu_ops": ["aten.tanhh"]}, "did you mean 'aten.tanh'"),
        ({"cpu_ops": "torch.tanh"}, "did you mean 'aten.tanh'"),
        ({"cpu_ops": [torch.nn.GELU]}, "did you mean 'aten.gelu'"),
        ({"device": "cpu"}, "did you mean 'host'"),
        ({"device": "QNN"}, "did you mean 'hexagon'"),
        ({"precision": "fp32"}, "did you mean 'exact'"),
        ({"shapes": "dynamic"}, "did you mean 'full'"),
        ({"cpu_ops": 3}, "no op '3'"),
        ({"min_region_size": -1}, "whole number"),
        ({"min_region_size": 2.5}, "whole number"),
        ({"max_programs": 0}, "1 or more"),
        ({"max_programs": True}, "whole number"),
        ({"cache_max_bytes": "lots"}, "500 MB"),
        ({"cache_max_bytes": -1}, "number of bytes"),
        ({"cache_dir": 3}, "a path"),
        ({"dump_dir": True}, "a path"),
        *(({"dump_dir": word}, "a path") for word in ("1", "True", "yes", "on")),
        (["fallback"], "must be a dict"),
    ],
    ids=str,
)
def test_a_bad_option_names_the_remedy(options, message):
    with pytest.raises(npu.OptionError, match=message):
        read_options(options, environment={})


def test_defaults():
    options = read_options(environment={})
    assert (options.device, options.fallback, options.shapes) == ("auto", True, "adaptive")
    assert (options.max_programs, options.cache_max_bytes) == (32, 10 * 2**30)
    assert (options.cache_dir.name, options.dump_dir) == ("torch-npu-backend", None)


def test_options_win_over_the_environment():
    environment = {
        "TORCH_NPU_BACKEND_FALLBACK": "0",
        "TORCH_NPU_BACKEND_SHAPES": "nonsense",
        "TORCH_NPU_BACKEND_MAX_PROGRAMS": "",
    }
    options = read_options({"shapes": "full"}, environment=environment)
    assert (options.fallback, options.shapes, options.max_programs) == (False, "full", 32)


def test_a_bad_variable_is_named():
    with pytest.raises(npu.OptionError, match=r"TORCH_NPU_BACKEND_DEVISE.*'device'"):
        read_options(environment={"TORCH_NPU_BACKEND_DEVISE": "host"})
    with pytest.raises(npu.OptionError, match=r"TORCH_NPU_BACKEND_SHAPES.*'full'"):
        read_options(environment={"TORCH_NPU_BACKEND_SHAPES": "ful"})


def test_the_environment_reaches_the_backend(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_BACKEND_CPU_OPS", "aten.tanh,aten.exp")
    assert_like_eager(lambda x: x.tanh().exp(), torch.randn(3), on=("cpu",))


def test_errors_reach_the_user_as_themselves():
    x = torch.randn(3)
    with pytest.raises(npu.OptionError, match="'fallback'"):
        compiled(lambda x: x + 1, falback=True)(x)
    with pytest.raises(npu.OptionError, match="'max-autotune'"):
        torch.compile(lambda x: x + 2, backend="npu", mode="max_autotune")(x)
    with pytest.raises(npu.DeviceError, match="host:1"):
        compiled(lambda x: x + 3, device="host:1")(x)


@pytest.mark.parametrize("backend", ["npu", "torch_npu_backend", npu.backend], ids=range(3))
def test_every_name_of_the_backend(backend):
    x = torch.randn(5)
    torch.testing.assert_close(torch.compile(lambda x: x * 2, backend=backend)(x), x * 2)
    assert placed() == {"aicore": 1}


def test_cpu_ops_takes_one_overload_or_all():
    one, every = (read_options({"cpu_ops": name}) for name in ("aten.add.Scalar", "aten.add"))
    assert [one.keeps_on_cpu(op) for op in ("aten.add.Scalar", "aten.add.Tensor")] == [True, False]
    assert every.keeps_on_cpu("aten.add.Tensor") and not every.keeps_on_cpu("aten.addmm.default")


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("softmax", lambda x: x.softmax(-1)),
        ("linear", lambda x: F.linear(x, x)),
        ("aten.matmul", lambda x: x @ x),
        ("layer_norm", lambda x: F.layer_norm(x, (4,))),
        ("conv2d", lambda x: F.conv2d(x[None], x[None, None])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cpu_ops_takes_ops_that_tracing_replaces(name, function):
    assert_like_eager(function, torch.randn(4, 4), on=("cpu",), options={"cpu_ops": name})
