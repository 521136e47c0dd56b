"""Two models, deployed into one app. All these tests share its build."""

import copy
import dataclasses
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import deploy_support as c
import torch_npu_backend as npu
from torch_npu_backend._devices.host.device import HostDevice
from torch_npu_backend._run import files
from torch_npu_backend._run.plan import Copy, View

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")

ODD = 'a"b`|\n*/ ${x} \\'  # as a key, it is in the names of outputs
KERNEL = """
#include <ATen/dlpack.h>
extern "C" int flip(const DLTensor* in, DLTensor* out) {
  const float* x = static_cast<const float*>(in[0].data);
  const int64_t count = in[0].shape[0];
  for (int64_t i = 0; i < count; i++) static_cast<float*>(out[0].data)[i] = x[count - 1 - i];
  return x[0] == 13 ? 13 : 0;
}
"""
APP = """
cmake_minimum_required(VERSION 3.18)
project(app CXX)
add_subdirectory("décodeur 1" decoder)
add_subdirectory(padded)
add_executable(app app.cpp)
target_compile_features(app PRIVATE cxx_std_17)
target_include_directories(app PRIVATE "${DLPACK}")
target_link_libraries(app PRIVATE npu::decoder npu::padded)
"""


@torch.library.custom_op("deployed::flip", mutates_args=())
def flip(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


flip.register_fake(torch.empty_like)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = npu.quantize(
            nn.Sequential(*(nn.Linear(64, 64) for _ in range(12))), scheme="w4"
        )[5:7]
        self.register_buffer("cache", torch.zeros(8, 64))
        self.register_buffer("filled", torch.tensor(1))

    def forward(self, x):
        at = torch.arange(x.shape[0]) + self.filled
        self.cache.index_copy_(0, at, self.layers(x))
        self.filled.add_(x.shape[0])
        return x + self.cache.sum(0)

    def project(self, x):
        return self.layers(x)

    def rewind(self):
        self.filled.sub_(1)
        return self.filled, self.cache[1:].t()

    def flipped(self, x):
        return flip(x)

    def views(self, total, given, count):
        x = given["x"]
        total.add_(1)
        parts = (
            x[1::2].t(),
            x.unsqueeze(0).expand(2, -1, -1),
            x[-1],
            x.view(-1, 2)[:, :1].squeeze(1),
        )
        parts += *x.split([1, 3], 1), x.unbind(1)[2], x.diagonal(-1), x.unfold(1, 2, 1)
        return {ODD: parts, "none": None, "size": x.shape[0] // 2 + count, "half": count / 2}

    def squeezed(self, x):
        return x.squeeze()


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x, index):
        y = (x * self.gain[index]).softmax(1)
        return y.flatten(0, 1) + 1, y.mean(1) + x.mean(1)


def export_decoder(path):
    model, x = Decoder().eval(), torch.randn(3, 64)
    npu.custom_kernel(flip, symbol="flip", source=KERNEL)
    views = torch.zeros(2, 3), {"x": torch.randn(6, 4)}, 5
    methods = {
        "project": {"args": (x,), "dynamic_shapes": [{0: Dim("rows", min=2)}]},
        "rewind": {},
        "flipped": {"args": (torch.ones(5),)},
        "views": {"args": views, "dynamic_shapes": [None, {"x": {0: Dim.AUTO(min=5)}}, Dim.AUTO]},
        "squeezed": {"args": (x,), "dynamic_shapes": [{0: Dim("rows")}]},
    }
    shapes = [{0: Dim("rows", max=8)}]
    npu.export(model, (x,), path, dynamic_shapes=shapes, methods=methods)
    return model


def export_padded(path):
    """`host` stands in for an NPU: it is told that it needs fixed sizes, and a trial."""
    model = Padded()
    target = dataclasses.replace(HostDevice.target, fixed_sizes=True, needs_trial=True)
    given = {"index": torch.tensor([3, 0, 1, 2]), "x": torch.randn(2, 3, 4)}
    shapes = {"x": {1: Dim("length", min=2, max=16)}, "index": None}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HostDevice, "target", target)
        options = {"device": "host", "buckets": [4, 8, 16]}
        npu.export(model, (), path, kwargs=given, dynamic_shapes=shapes, options=options)
    return model


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    root, written = tmp_path_factory.mktemp("app"), tmp_path_factory.mktemp("written")
    torch.manual_seed(5)
    models = export_decoder(root / "decoder.npu"), export_padded(root / "model.npu")
    assert c.deploy(root / "decoder.npu", written / "decoder") == 0
    with pytest.MonkeyPatch.context() as patch:  # the last bucket's program will seem to be wrong
        contents = files.read(root / "model.npu")
        answers = contents.manifest.programs[-1].manifest["replay"]["answers"]
        answers[0] = [1.2 * value for value in answers[0]]
        patch.setattr(files, "read", lambda _: contents)
        assert c.deploy(root / "model.npu", root / "padded", "--name", "padded") == 0
    source = (written / "decoder").rename(root / "décodeur 1")
    (root / "CMakeLists.txt").write_text(APP, encoding="utf-8")
    shutil.copy(Path(__file__).with_name("app.cpp"), root)
    dlpack = f"-DDLPACK={Path(torch.__file__).parent / 'include'}"
    c.build(root, root / "build", "app", "npu_decoder.run", "npu_decoder.example", options=[dlpack])
    weights = {"decoder": source / "decoder.weights", "padded": root / "padded/padded.weights"}

    def open_model(name, path=None):
        (library,) = (root / "build" / name).glob(f"libnpu_{name}.*")
        return c.Deployed(library, name, path or weights[name])

    return SimpleNamespace(
        root=root, source=source, models=models, weights=weights, open=open_model
    )


@pytest.fixture
def decoder(app):
    with app.open("decoder") as deployed:
        yield deployed


@pytest.fixture
def eager(app):
    with torch.no_grad():
        yield copy.deepcopy(app.models[0])


def fails(status, message, function, *args, **kwargs):
    with pytest.raises(c.Failure, match=message) as caught:
        function(*args, **kwargs)
    assert caught.value.status == status


def test_methods_share_state_at_every_size_and_instances_dont(app, decoder, eager):
    loaded = npu.load(app.root / "decoder.npu")
    assert npu.report().ops["aicpu"] == npu.report().ops["cpu"] == 0
    assert "kInt4" in (app.source / "host/programs/0.cpp").read_text()
    start = copy.deepcopy(eager)
    with app.open("decoder") as other:
        for rows in (3, 1, 2):
            x = torch.randn(rows, 64)
            (y,) = decoder(x)
            assert_close(y, eager(x))
            assert_close(y, loaded(x))
        assert_close(decoder(method="rewind"), list(eager.rewind()))
        assert_close(other(x), [copy.deepcopy(start)(x)])
    decoder.reset_state()
    assert_close(decoder(x), [start(x)])


def test_any_strides_and_many_rows(decoder, eager):
    x, y = torch.randn(64, 700).t(), torch.empty(700, 128)[:, ::2]
    decoder(x, method="project", outputs=[y])
    assert_close(y, eager.project(x))


@pytest.mark.parametrize("rows", [5, 8])
def test_views_numbers_and_a_written_input(app, decoder, eager, rows):
    plan = files.read(app.root / "decoder.npu").manifest.methods["views"].buckets()[0].plan
    assert sum(isinstance(step, View | Copy) for step in plan.steps) >= 6
    x, total = torch.randn(rows, 4), torch.randn(3, 2).t()
    wanted = eager.views(after := total.clone(), {"x": x}, 7)
    *parts, size, half = decoder(total, x, torch.tensor(7), method="views")
    assert_close([*parts, total], [*wanted[ODD], after])
    assert (size.item(), half.item()) == (wanted["size"], wanted["half"])
    info = decoder.methods["views"]
    assert info.inputs[0].is_written and info.outputs[0].name.decode() == f"result[{ODD!r}][0]"
    assert [o.shape[: o.ndim] for o in info.outputs[:4]] == [[4, -1], [2, -1, 4], [4], [-1]]


def test_a_rank_that_depends_on_the_call(decoder):
    assert decoder.methods["squeezed"].outputs[0].ndim == -1
    for x in (torch.randn(1, 64), torch.randn(2, 64)):
        assert_close(decoder(x, method="squeezed"), [x.squeeze()])


def test_a_custom_kernel(decoder):
    x = torch.arange(5.0)
    assert_close(decoder(x, method="flipped"), [x.flip(0)])
    fails(
        c.DEVICE_ERROR, "flip.* at .*test_projects.* returned 13", decoder, x + 13, method="flipped"
    )


def test_bad_calls_name_their_cause_and_change_nothing(decoder, eager):
    x, api = torch.randn(4, 64), decoder.api
    assert_close(decoder(x), [eager(x)])
    for message, inputs, outputs in [
        ("input 'x' must have the dtype float32, not float64", [x.double()], [x]),
        ("input 'x' must have 2 axes, not 1", [x[0]], [x]),
        (r"input 'x' must have the shape \[4, 64\], not \[4, 63\]", [x[:, 1:]], None),
        ("axis 0 of input 'x' is 9, but .* from 1 to 8", [torch.ones(9, 64)], None),
        ("axis 0 of input 'x' is 0", [x[:0]], None),
        (r"has 1 input \(x\), but got 2", [x, x], None),
        (r"output 'result' must have the shape \[2, 64\]", [x[:2]], [x.clone()]),
        ("output 'result' is written to, and shares memory with input 'x'", [x], [x]),
        ("elements can't share memory", [x], [torch.empty(64).expand(4, 64)]),
    ]:
        fails(c.BAD_ARGUMENT, message, decoder, *inputs, outputs=outputs)
    fails(c.BAD_ARGUMENT, "no method 'x', only forward, project", decoder, method="x", outputs=[])
    fails(c.BAD_INDEX, r"out of range in aten.* at .*test_projects.*cache \[8, 64\]", decoder, x)

    y = x.clone()
    good = [decoder.handle, b"forward", c.tensors([x]), 1, c.tensors([y]), 1]
    for at in (0, 1, 2, 4):
        fails(c.BAD_ARGUMENT, "null", decoder.check, api.run(*good[:at], None, *good[at + 1 :]))
    for field in ("data", "shape"):
        setattr((given := c.tensors([x]))[0], field, None)
        fails(c.BAD_ARGUMENT, f"null {field}", decoder.check, api.run(*good[:2], given, *good[3:]))
    fails(c.BAD_ARGUMENT, "null", decoder.check, api.open(None, None))
    assert_close(decoder(x[:3]), [eager(x[:3])])


def test_bad_weight_files(app, tmp_path):
    whole, path = app.weights["decoder"].read_bytes(), tmp_path / "weights"
    fails(c.BAD_WEIGHTS, "can't read .*weights: No such file", app.open, "decoder", path)
    fails(c.BAD_WEIGHTS, "not a file", app.open, "decoder", tmp_path)
    fails(c.BAD_WEIGHTS, "another model", app.open, "decoder", app.weights["padded"])
    for data, message in [(b"", "too short"), (whole[:-1], "too short"), (b"PK" * 99, "not one")]:
        path.write_bytes(data)
        fails(c.BAD_WEIGHTS, message, app.open, "decoder", path)


def test_damage_anywhere_in_the_weights_is_found(app, tmp_path):
    whole, path = app.weights["decoder"].read_bytes(), tmp_path / "weights"
    swapped = whole[:64] + whole[72:80] + whole[64:72] + whole[80:]
    places = *range(64, len(whole), 97), len(whole) - 1
    flipped = (whole[:n] + bytes([whole[n] ^ 1 << n % 8]) + whole[n + 1 :] for n in places)
    for data in (swapped, whole[:64].ljust(len(whole), b"\0"), *flipped):
        path.write_bytes(data)
        fails(c.BAD_WEIGHTS, "weights is damaged", app.open, "decoder", path)


def test_a_write_into_open_weights_is_found(app, eager, tmp_path):
    path, x = Path(shutil.copy(app.weights["decoder"], tmp_path)), torch.randn(2, 64)
    with app.open("decoder", path) as kept:
        os.replace(shutil.copy2(app.weights["decoder"], tmp_path / "new"), path)
        with app.open("decoder", path) as overwritten:
            with path.open("r+b") as file:
                file.write(bytes(4096))
            fails(c.BAD_WEIGHTS, "written to while it was open", overwritten, x)
            os.truncate(path, 0)  # reading the mapping would now end the process
            fails(c.BAD_WEIGHTS, "written to while it was open", overwritten.reset_state)
        assert_close(kept(x), [eager(x)])


def test_buckets_are_padded_after_a_trial(app):
    programs = files.read(app.root / "model.npu").programs
    assert len(programs) == 3 and all({"padding", "replay"} <= p.manifest.keys() for p in programs)
    index = torch.tensor([1, 1, 0, 3])
    with app.open("padded") as padded, torch.no_grad():
        for length in (3, 8, 2, 5, 4):
            x = torch.randn(2, length, 4)
            assert_close(padded(x, index), list(app.models[1](x, index)))


def test_a_wrong_answer_fails_the_trial_at_every_call(app):
    x, index = torch.randn(2, 9, 4), torch.arange(4)
    with app.open("padded") as padded:
        for _ in range(2):
            fails(c.DEVICE_ERROR, r"fails its trial .* wrong answer, \d\d% off", padded, x, index)


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, env={})


def test_an_app_brings_its_pool_and_memory_and_a_warm_call_allocates_nothing(app):
    done = run(app.root / "build/app", *app.weights.values())
    assert (done.returncode, done.stdout) == (0, "")


def test_the_example_in_the_readme(app):
    readme = (app.source / "README.md").read_text(encoding="utf-8")
    assert (app.source / "example.cpp").read_text() in readme
    assert all(line.count("|") == 5 for line in readme.splitlines() if line.startswith("|"))
    done = run(app.root / "build/decoder/example", app.weights["decoder"])
    assert (done.returncode, done.stdout) == (0, "result: 512 bytes\n")


def test_npu_run(app, eager, tmp_path):
    program, x = app.root / "build/decoder/npu_run", torch.randn(5, 64)
    path, out = tmp_path / "é x.npy", tmp_path / "new/out"
    np.save(path, np.asfortranarray(x.numpy()))
    assert run(program, "--method", "project", path, "-o", out).returncode == 0
    assert_close(torch.from_numpy(np.load(out / "0.npy")), eager.project(x))
    assert run(program, "--method=rewind", "-o", out).returncode == 0
    assert (np.load(out / "0.npy").tolist(), np.load(out / "1.npy").shape) == (0, (64, 7))

    assert run(program, path).returncode == 2
    os.truncate(path, 200)
    done = run(program, path, "-o", out)
    assert (done.returncode, done.stderr) == (1, f"error: can't read {path}: it is truncated\n")
