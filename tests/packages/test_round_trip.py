"""What is exported gives eager's results when it is loaded, from the places that it should."""

import collections
import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torch_npu_backend as npu
from support import placed
from torch_npu_backend._run.structure import Record

FIXTURES = Path(__file__).parents[1] / "fixtures"
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    pair: Pair
    unset: torch.Tensor | None = None


torch.export.register_dataclass(Result, serialized_type_name="test_round_trip.Result")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def shipped(model, args, folder, **keywords):
    """Exported, moved and loaded. The report then describes the loaded package alone."""
    npu.export(model, args, folder / "built" / "model.npu", **keywords)
    moved = shutil.move(folder / "built", folder / "déplacé ici")
    torch.compiler.reset()
    return npu.load(Path(moved, "model.npu"))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50, bias=False)
        self.head.weight = self.embed.weight
        self.norm, self.unused = nn.LayerNorm(16), nn.Linear(16, 16)
        self.register_buffer("turned", torch.randn(16, 16).t(), persistent=False)

    def forward(self, ids):
        x = self.norm(self.embed(ids) @ self.turned)[:, None]
        return self.head(nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))


@pytest.mark.parametrize(
    ("weights", "files"), [("internal", 0), ("combined", 1), ("individual", 4)]
)
def test_weights_are_stored_once_as_safetensors(tmp_path, weights, files):
    model, ids = Tied(), torch.randint(50, (2, 7))
    loaded = shipped(model, (ids,), tmp_path, weights=weights)
    assert_close(loaded(ids), model(ids), check_stride=True)
    assert set(placed()) == {"aicore"} and npu.report().builds == 0

    beside = list(tmp_path.rglob("*.safetensors"))
    assert len(beside) == files
    if not beside:
        shutil.unpack_archive(next(tmp_path.rglob("model.npu")), tmp_path / "open", "zip")
    paths = list(tmp_path.rglob("*.safetensors"))
    stored = {name: t for path in paths for name, t in safetensors.torch.load_file(path).items()}
    (tied,) = stored.keys() - {"norm.weight", "norm.bias", "turned"}
    assert torch.equal(stored[tied], model.embed.weight)
    with pytest.raises(IndexError, match="out of range"):
        loaded(ids + 50)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("weights", ["internal", "combined"])
def test_weights_are_mapped_and_aligned(tmp_path, weights):
    model = nn.Linear(16, 16)
    model.forward = lambda: model.weight.t()
    address = (view := shipped(model, (), tmp_path, weights=weights)()).data_ptr()
    assert torch.equal(view, model.weight.t()) and address % 64 == 0
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "model.npu" in line
    ]
    ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    assert any(start <= address < end for start, end in ranges)


def test_one_program_serves_dynamic_sizes(tmp_path):
    model = Tied()
    shapes = {"ids": {0: Dim("batch"), 1: Dim("length", max=40)}}
    loaded = shipped(model, (torch.randint(50, (2, 7)),), tmp_path, dynamic_shapes=shapes)
    for shape in [(2, 7), (1, 1), (1, 9), (5, 1), (3, 40)]:
        ids = torch.randint(50, shape)
        assert_close(loaded(ids), model(ids))
    assert set(placed()) == {"aicore"} and npu.report().builds == 0
    for shape, axis in [((2, 41), 1), ((0, 7), 0)]:
        with pytest.raises(ValueError, match=f"axis {axis} of argument 'ids' is {shape[axis]}"):
            loaded(torch.zeros(shape, dtype=torch.long))


def test_derived_sizes_and_conditions(tmp_path):
    def function(x, y):
        return x.view(-1, 2).sum(1) * y if y.shape[0] % 3 else y

    shapes = [[Dim.DYNAMIC], [Dim.DYNAMIC]]
    loaded = shipped(function, (torch.ones(8), torch.ones(4)), tmp_path, dynamic_shapes=shapes)
    x, y = torch.randn(10), torch.randn(5)
    assert_close(loaded(x, y), function(x, y))
    # Only a condition says that the operands of the product have one size.
    (left,) = npu.report().fallbacks
    assert placed() == {"aicore": 1, "cpu": 1} and "needs fixed sizes" in left.reason
    assert left.source.startswith("test_round_trip.py:")
    with pytest.raises(ValueError, match=r"the package needs .* argument"):
        loaded(torch.ones(12), torch.ones(6))
    with pytest.raises(ValueError, match=r"argument '[xy]'"):
        loaded(torch.ones(10), torch.ones(7))

    half = 2 * Dim("half", min=2, max=99)
    loaded = shipped(lambda x: x.view(-1, 2).sum(1), (x,), tmp_path / "b", dynamic_shapes=[[half]])
    assert_close(loaded(torch.arange(6.0)), torch.tensor([1.0, 5.0, 9.0]))
    with pytest.raises(ValueError, match="from 4 to 198 in steps of 2"):
        loaded(torch.ones(7))


def structured(batch, extra, *, scale, flag=None):
    x = batch["x"] * scale + extra[1]
    return {"result": Result(x, Pair(x.amin(), x.amax())), 1: [batch["x"][0], None, 3]}, x.max(0)


def test_structure_is_kept(tmp_path, monkeypatch):
    x, y = torch.randn(3, 4), torch.randn(4)
    args = ({"x": x, "y": y}, [y, y])
    loaded = shipped(structured, args, tmp_path, kwargs={"scale": 2.0, "flag": None})
    other = torch.randn(4, 3).t()  # in another layout than the example
    given = {"extra": [y, y + 1], "flag": None, "scale": 2.0, "batch": {"y": y, "x": other}}
    (got, most), (want, wanted_most) = loaded(**given), structured(**given)
    assert type(got["result"]) is Result and type(got["result"].pair) is Pair
    assert_close(dataclasses.astuple(got["result"]), dataclasses.astuple(want["result"]))
    assert_close(got[1], want[1])
    assert type(most) is type(wanted_most) and torch.equal(most.indices, wanted_most.indices)
    assert "cpu" not in placed()
    assert loaded(*args, scale=2.0, flag=None)[0][1][0].data_ptr() == x.data_ptr()

    monkeypatch.delitem(sys.modules, __name__)  # as where the model's source is absent
    result = loaded(**given)[0]["result"]
    assert type(result) is Record and result.unset is None and list(result) == ["scores", "pair"]
    assert result.scores is result["scores"] is result[0]
    assert_close(result.pair.high, want["result"].pair.high)

    for change, error, message in [
        ({"batch": {"x": x.double(), "y": y}}, TypeError, r"batch\['x'\].*float32.*float64"),
        ({"batch": {"x": x[:2], "y": y}}, ValueError, r"batch\['x'\].*\[3, 4\].*\[2, 4\]"),
        ({"batch": {"x": y, "y": y}}, ValueError, r"batch\['x'\].*\[3, 4\].*\[4\]"),
        ({"batch": {"x": x.to("meta"), "y": y}}, TypeError, r"batch\['x'\].*CPU"),
        ({"batch": {"x": x}}, TypeError, "'batch' must be a dict with the keys"),
        ({"extra": [y, 1.0]}, TypeError, r"extra\[1\]' must be a tensor"),
        ({"extra": [y]}, TypeError, "'extra' must be a list of 2"),
        ({"scale": 3.0}, ValueError, "'scale' must be 2.0"),
        ({"bias": y}, TypeError, "unexpected argument 'bias'"),
    ]:
        with pytest.raises(error, match=message):
            loaded(**given | change)
    with pytest.raises(TypeError, match="'scale' is missing"):
        loaded(*args)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, y):
        self.calls += 1
        x.mul_(2)
        return x + y * self.calls


def test_writes_reach_arguments_and_buffers_but_not_the_file(tmp_path):
    model, y = Counter(), torch.randn(3, 4)
    loaded = shipped(model, (torch.ones(3, 4), y), tmp_path)
    path = next(tmp_path.rglob("model.npu"))
    before = path.read_bytes()
    for x in (torch.randn(3, 4), torch.randn(4, 3).t()):
        theirs = x.clone()
        assert_close(loaded(x, y), model(theirs, y))
        assert_close(x, theirs)
    assert set(placed()) == {"aicore"} and path.read_bytes() == before
    with pytest.raises(ValueError, match="'x', which shares memory with 'y'"):
        loaded(y, y)


def test_ops_off_the_device_run_between_programs(tmp_path):
    def function(x):
        y = torch.tanh(x * 2).masked_fill(x > 1, -torch.inf).exp()
        return y[y > 1].sum() + y, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    x = torch.randn(5, 6)
    options = {"cpu_ops": ["aten.tanh", "aten.masked_fill"]}
    loaded = shipped(function, (x,), tmp_path, options=options)
    for given in (x, -x):
        y = torch.tanh(given * 2).masked_fill(given > 1, -torch.inf).exp()
        assert_close(
            loaded(given), (y[y > 1].sum() + y, given.sin() if given.sum() > 0 else given.cos())
        )
    left = {fallback.op for fallback in npu.report().fallbacks}
    assert {"aten.tanh.default", "aten.index.Tensor"} <= left and placed()["aicore"] >= 4
    with pytest.raises(npu.UnsupportedError, match=r"aten\.tanh"):
        npu.export(function, (x,), tmp_path / "no.npu", options=options | {"fallback": False})


@torch.library.custom_op("test_packages::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


def test_an_op_that_cannot_be_exported_is_named(tmp_path):
    with pytest.raises(npu.UnsupportedError, match=r"test_packages.triple.* at test_round_trip.py"):
        npu.export(Wrapper(triple), (torch.ones(3),), tmp_path / "model.npu")
    assert not list(tmp_path.iterdir())


class Wrapper(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x + 1)


@torch.library.custom_op("test_packages::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)

HALVE = """
#include <ATen/dlpack.h>
extern "C" int halve(const DLTensor* in, DLTensor* out) {
  for (long i = 0; i < in[0].shape[0]; ++i) ((float*)out[0].data)[i] = ((float*)in[0].data)[i] / 2;
  return 0;
}
"""

CHILD = """
import json, re, sys, torch, torch_npu_backend as npu
result = npu.load(sys.argv[1])(torch.tensor([1.0, 3.0, 5.0]))
compiler = r"torch._(dynamo|inductor)$|torch_npu_backend._(compile|frontend)"
compiler += r"|npu_codegen.(passes|program|formats|targets.\\w+.(task_code|kernels|legalize|model))"
heavy = [name for name in sys.modules if re.match(compiler, name)]
print(json.dumps([result.tolist(), heavy, npu.report().ops]))
"""


def test_a_new_process_needs_no_source_compiler_or_dynamo(tmp_path):
    npu.custom_kernel(torch.ops.test_packages.halve.default, symbol="halve", source=HALVE)
    path = npu.export(Wrapper(halve), (torch.ones(3),), tmp_path / "model.npu")
    bare = {"CXX": str(tmp_path / "absent"), "TORCH_NPU_BACKEND_CACHE_DIR": str(tmp_path / "empty")}
    printed = subprocess.check_output([sys.executable, "-c", CHILD, path], env=os.environ | bare)
    result, heavy, ops = json.loads(printed)
    assert (result, heavy) == ([1.0, 2.0, 3.0], [])
    assert ops == {"aicore": 1, "aicpu": 0, "custom": 1, "cpu": 0}


def test_an_exported_program_is_taken_as_its_module(tmp_path):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    program = torch.export.export(model, (x,))
    with pytest.raises(TypeError, match=r"give its \.module\(\)"):
        npu.export(program, (x,), tmp_path / "model.npu")
    assert_close(shipped(program.module(), (x,), tmp_path)(x), model(x))
    assert set(placed()) == {"aicore"}


def test_bad_options_to_load():
    with pytest.raises(npu.OptionError, match="must be a dict"):
        npu.load(FIXTURES / "format1.npu", options="fast")
    with pytest.raises(npu.OptionError, match="built for the device host, not hexagon"):
        npu.load(FIXTURES / "format1.npu", options={"device": "hexagon"})


@pytest.mark.parametrize(
    ("name", "value", "who"),
    [("freeze", True, "npu.load"), ("streams", 2, "npu.load"), ("power", "low", "host device")],
)
def test_load_warns_of_an_option_that_it_ignores(tmp_path, name, value, who):
    path = npu.export(nn.Tanh(), (torch.ones(2),), tmp_path / "p")
    with pytest.warns(UserWarning, match=f"{who} ignores the option '{name}'") as warned:
        npu.load(path, options={name: value, "cache_dir": tmp_path, "device": "host"})
    assert len(warned) == 1


def test_the_environment_sets_what_export_left_open(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="ignores the option 'priority'"):
        path = npu.export(nn.Tanh(), (torch.ones(2),), tmp_path / "p", options={"priority": "low"})
    for name, value in {"POWER": "high", "PRIORITY": "high", "DEVICE": "hexagon"}.items():
        monkeypatch.setenv(f"TORCH_NPU_BACKEND_{name}", value)
    monkeypatch.setattr("torch_npu_backend._api.load.Package", lambda contents, options: options)
    assert (npu.load(path).power, npu.load(path).priority) == ("high", "low")
    assert npu.load(path, options={"priority": "normal"}).priority == "normal"


def test_bad_arguments_to_export(tmp_path):
    x, path = torch.ones(2), tmp_path / "model.npu"
    with pytest.raises(TypeError, match="args must be a tuple"):
        npu.export(nn.ReLU(), x, path)
    with pytest.raises(npu.OptionError, match="did you mean 'combined'"):
        npu.export(nn.ReLU(), (x,), path, weights="combine")
    with pytest.raises(npu.PackageError, match="it is a folder"):
        npu.export(nn.ReLU(), (x,), tmp_path)
    with pytest.raises(npu.UnsupportedError, match=r"torch\.export can't trace"):
        npu.export(lambda x: x if x.sum() > 0 else -x, (x,), path)
    with pytest.warns(UserWarning, match="ignores the option 'check_overflow'"):
        npu.export(nn.ReLU(), (x,), path, options={"check_overflow": True})


def test_a_builtin_function_is_exported(tmp_path):
    x = torch.randn(5)
    loaded = npu.load(npu.export(torch.tanh, (x,), tmp_path / "tanh.npu"))
    torch.testing.assert_close(loaded(x), x.tanh())
    assert (npu.report().ops["aicore"], npu.report().ops["cpu"]) == (2, 0)  # exported, and loaded
