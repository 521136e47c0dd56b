"""The hand-written C++, built by itself and compared with naive references and with PyTorch."""

import ctypes
import math
import os
import platform
import re
import subprocess
from pathlib import Path

import pytest
import torch

from check.portability import CHECKS, MODEL, NAMES, UNITS
from npu_codegen.targets.host.task_code import NATIVE
from torch_npu_backend._devices.host.flags import GENERATED_FLAGS, NATIVE_FLAGS

COMPILE = [os.environ.get("CXX", "g++"), f"-I{NATIVE}"]

# Name: the reference, and the error allowed in units in the last place.
FUNCTIONS = {
    "exp": (torch.exp, 2),
    "tanh": (torch.tanh, 4),
    "erf": (torch.erf, 4),
    "log": (torch.log, 2),
    "sigmoid": (torch.sigmoid, 4),
    "gelu": (lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2, 8),
    "gelu_tanh": (lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)), 4),
}


# Both 8 and 16 lanes are checked, whichever this CPU has. The other width has x86's matrix units,
# as a software model. That build has less optimising, which halves its time.
OTHER_WIDTH = "-mno-avx512f" if torch.cpu.get_capabilities().get("avx512_f") else "-DNPU_LANES=16"


@pytest.fixture(
    scope="module", params=[[], [OTHER_WIDTH, "-O1", *MODEL]], ids=["native", "other-width"]
)
def checks(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("native") / "checks"
    flags = [*NATIVE_FLAGS, *request.param, "-pthread"]
    subprocess.run([*COMPILE, *flags, CHECKS, *UNITS, "-o", program], check=True)
    return program


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "math_loops.so"
    source = Path(__file__).with_name("math_loops.cpp")
    subprocess.run([*COMPILE, *GENERATED_FLAGS, "-shared", source, "-o", path], check=True)
    library = ctypes.CDLL(str(path))

    def run(name, values, dtype=torch.float32):
        result = torch.empty_like(values, dtype=dtype)
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (values, result)]
        getattr(library, f"{name}_loop")(*pointers, ctypes.c_int64(len(values)))
        return result

    return run


def floats_of_every_magnitude():
    spread = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    edges = torch.tensor([0.0, math.inf, math.nan, 1.0, 1e-45, 3.4028235e38, 88.72, 88.73, 103.9])
    return torch.cat([spread, edges, -edges])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    numbers = ~expected.isnan()
    assert torch.equal(actual.signbit()[numbers], expected.signbit()[numbers])


@pytest.mark.parametrize("kernel", NAMES)
def test_kernel_matches_naive_reference(checks, kernel):
    result = subprocess.run([checks, kernel], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_products_go_on_where_the_system_denies_the_tiles(checks):
    denied = os.environ | {"DENY_TILES": "1"}
    result = subprocess.run([checks, "units"], capture_output=True, text=True, env=denied)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a compiler for x86-64")
@pytest.mark.parametrize(("cpu", "count"), [("sapphirerapids", 12), ("alderlake", 2)])
def test_instructions_are_encoded_as_the_compilers_intrinsics_are(cpu, count, tmp_path):
    command = [*COMPILE, "-std=c++17", "-O2", f"-march={cpu}"]
    if subprocess.run([*command, "-E", "-x", "c++", os.devnull], capture_output=True).returncode:
        pytest.skip(f"the compiler doesn't know {cpu}")
    source, built = Path(__file__).with_name("x86_encodings.cpp"), tmp_path / "encodings.o"
    subprocess.run([*command, "-c", source, "-o", built], check=True)
    listing = subprocess.check_output(["objdump", "-d", "--no-addresses", built], text=True)
    code = dict(re.findall(r"<(\w+)>:\n(.*?)\tret", listing, re.DOTALL))
    names = [name.removeprefix("ours_") for name in code if name.startswith("ours_")]
    assert len(names) == count
    for name in names:
        assert name in code[f"ours_{name}"]
        assert code[f"ours_{name}"] == code[f"theirs_{name}"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_accurate(loop, name):
    reference, allowed = FUNCTIONS[name]
    x = floats_of_every_magnitude()
    actual, exact = loop(name, x), reference(x.double())
    special = ~exact.float().isfinite() | (x == 0) | x.isinf()
    assert_identical(actual[special], exact.float()[special])

    # As in PyTorch, the far negative tails of these are accurate only in absolute terms.
    scale = exact.abs().clamp(min=2.0 ** (-104 if name == "sigmoid" else -126))
    if name.startswith("gelu"):
        scale = scale.maximum(x.abs() / 4)
    ulps = (actual - exact).abs() / (scale.log2().floor() - 23).exp2()
    assert ulps[~special].max() <= allowed


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_conversions_match_pytorch(loop, name):
    dtype = getattr(torch, name)
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_identical(loop(f"from_{name}", halves), halves.float())

    ties = (halves[1:].float() + halves[:-1].float()) / 2
    x = torch.cat([floats_of_every_magnitude(), ties, torch.tensor([65519.99, 65520.0])])
    assert_identical(loop(f"to_{name}", x, dtype), x.to(dtype))
