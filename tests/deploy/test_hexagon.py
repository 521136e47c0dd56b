"""Two packages for `hexagon`, deployed and run on the emulator. All these tests share one build.

Python's side and the driver must agree exactly: on each answer, and on why a call is declined.
"""

import copy
import math
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import deploy_support as c
import torch_npu_backend as npu
from hexagon_support import assert_near
from npu_codegen.errors import Unsupported
from npu_codegen.targets.hexagon import checks
from torch_npu_backend._devices.contract import UNFINISHED
from torch_npu_backend._devices.hexagon import provider
from torch_npu_backend._devices.hexagon.libraries import libraries
from torch_npu_backend._run import files

FOUND = provider.discover()
pytestmark = pytest.mark.skipif(
    not (shutil.which("cmake") and FOUND.available and FOUND.mode == "emulator"),
    reason="needs CMake, and the hexagon extra's emulator",
)
APP = """
cmake_minimum_required(VERSION 3.18)
project(app CXX)
add_subdirectory("déplacé 1" stepper)
add_subdirectory(checked)
add_executable(app hexagon_app.cpp)
target_link_libraries(app PRIVATE npu::stepper npu::checked)
"""
VISIBLE = torch.ones(1, 1, 8, 8).tril().bool() & (torch.arange(8) >= 3)


class Stepper(nn.Module):
    """Its buckets share weights, so its package holds ONNX models. The sines are the CPU's."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 64)
        self.layer = npu.quantize(nn.Sequential(nn.Linear(64, 64)), scheme="w4")
        self.register_buffer("cache", torch.zeros(8, 64))

    def forward(self, ids, at):
        x = self.layer(self.table(ids) + (at[:, None] * torch.linspace(0, 1, 64)).sin())
        self.cache.index_copy_(0, at, x)
        return x @ self.cache.t() @ self.cache / 64

    def put(self, row, at):
        self.cache.index_copy_(0, at, row)
        return row + 1


class Checked(nn.Module):
    """Its package holds context binaries."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.ones(4, 8))

    def forward(self, x, y):
        return x / y

    def attend(self, x, mask):
        return (x @ x.mT / 4 + mask).softmax(-1)

    def kinds(self, x, half, brain, whole, flag, total):
        total.mul_(flag)
        return (x > 0).t(), half + 1, brain * 2, whole + 1

    def store(self, row, at):
        before = (self.rows * 100) @ torch.eye(8)
        self.rows.index_copy_(0, at, row)
        return before

    def untrue(self, x):
        return x + 1


def kinds():
    x, whole = torch.randn(300, 3).t(), torch.arange(-3, 3, dtype=torch.int32)
    halves = torch.arange(0, 0x7000, 61, dtype=torch.int16).view(torch.float16)
    return x, halves, torch.randn(5).bfloat16(), whole, whole > 0, whole.half()


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    root, options = tmp_path_factory.mktemp("app"), {"device": "hexagon"}
    torch.manual_seed(5)
    stepper, length = Stepper().eval(), Dim("length", min=2, max=4)
    example, shapes = (torch.tensor([1, 5, 9]), torch.arange(3)), [{0: length}] * 2
    bucketed = options | {"buckets": [2, 4]}
    methods = {"put": {"args": (torch.ones(1, 64), torch.tensor([1]))}}
    path = root / "stepper.npu"
    npu.export(stepper, example, path, dynamic_shapes=shapes, methods=methods, options=bucketed)
    methods = {
        "attend": {"args": (torch.randn(1, 2, 8, 16), torch.where(VISIBLE, 0, -1e9))},
        "kinds": {"args": kinds()},
        "store": {"args": (torch.randn(1, 8), torch.tensor([1]))},
        "untrue": {"args": (torch.ones(4),)},
    }
    example, options["soc"] = (torch.rand(2) + 1, torch.rand(2) + 1), "8 Elite"
    npu.export(Checked(), example, root / "checked.npu", methods=methods, options=options)
    assert c.deploy(path, root / "stepper") == 0
    with pytest.MonkeyPatch.context() as patch:  # one program will seem to be wrong
        contents = files.read(root / "checked.npu")
        answers = contents.manifest.programs[-1].manifest["replay"]["answers"]
        answers[0] = [1.2 * value for value in answers[0]]
        patch.setattr(files, "read", lambda _: contents)
        assert c.deploy(root / "checked.npu", root / "checked") == 0
    folders = {
        "stepper": (root / "stepper").rename(root / "déplacé 1"),
        "checked": root / "checked",
    }
    (root / "CMakeLists.txt").write_text(APP, encoding="utf-8")
    shutil.copy(Path(__file__).with_name("hexagon_app.cpp"), root)
    c.build(root, root / "build", "app", "npu_checked.run")
    weights = {name: folder / f"{name}.weights" for name, folder in folders.items()}

    # A process can have one copy of Qualcomm's backend. A deployed model takes one that is there.
    loaded = npu.load(root / "checked.npu")
    loaded(*example)

    def open_model(name, path=None, **more):
        library = root / f"build/{name}/libnpu_{name}.so"
        return c.Deployed(library, name, path or weights[name], **more)

    yield SimpleNamespace(
        root=root, stepper=stepper, loaded=loaded, weights=weights, open=open_model
    )
    for folder in folders.values():  # pytest keeps its folders, and these are large
        shutil.rmtree(folder / "hexagon/lib")


@pytest.fixture(scope="module")
def checked(app):
    with app.open("checked") as deployed:
        yield deployed, app.loaded


def fails(status, message, function, *args, **kwargs):
    with pytest.raises(c.Failure, match=message) as caught:
        function(*args, **kwargs)
    assert caught.value.status == status


def same(pair, method, *inputs):
    deployed, loaded = pair
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    want = loaded(*theirs) if method == "forward" else getattr(loaded, method)(*theirs)
    want = [*want] if isinstance(want, tuple) else [want]
    got = deployed(*ours, method=method)
    torch.testing.assert_close([*got, *ours], [*want, *theirs], rtol=0, atol=0)
    return got


def both_decline(pair, method, reason, *inputs):
    with pytest.raises(npu.DeviceError, match=re.escape(reason)):
        same(pair, method, *inputs)
    fails(c.DECLINED, re.escape(reason), pair[0], *inputs, method=method)


@torch.no_grad()
def test_buckets_state_w4_and_the_cpus_part(app):
    contents = files.read(app.root / "stepper.npu")
    forms = [(p.device, UNFINISHED in p.manifest) for p in contents.manifest.programs]
    assert forms.count(("hexagon", True)) >= 2 and ("host", False) in forms
    assert any(b"MatMulNBits" in bytes(p.files.get("model.onnx", b"")) for p in contents.programs)
    with app.open("stepper") as deployed:
        pair = deployed, npu.load(app.root / "stepper.npu")
        for _ in range(2):
            eager = copy.deepcopy(app.stepper)
            for at in (torch.arange(3), torch.tensor([3, 4]), torch.tensor([7, 0, 5, 1])):
                ids, put = torch.randint(20, at.shape), (torch.randn(1, 64), torch.tensor([6]))
                assert_near(same(pair, "put", *put), [eager.put(*put)])
                assert_near(same(pair, "forward", ids, at), [eager(ids, at)], 1e-2)
                fails(c.BAD_INDEX, "out of range", deployed, ids, at + 6)
                fails(c.BAD_INDEX, "out of range", deployed, ids + 20, at.flip(0))
            for model in pair:
                model.reset_state()


def test_every_dtype_and_a_written_input(app, checked):
    programs = files.read(app.root / "checked.npu").manifest.programs
    assert all(p.device == "hexagon" and UNFINISHED not in p.manifest for p in programs)
    x, half, brain, whole, *rest = inputs = kinds()
    assert_near(same(checked, "kinds", *inputs)[1:], Checked().kinds(*kinds()[:1], *inputs[1:])[1:])
    both_decline(checked, "kinds", checks.LARGE_INTEGER, x, half, brain, whole + 2**31 - 3, *rest)
    x[2, 299] = 1e-9
    both_decline(checked, "kinds", checks.ROUNDS_TO_ZERO, *inputs)


@pytest.mark.parametrize(
    ("x", "y", "reason"),
    [
        (math.nan, 1, checks.LARGE_INPUT),
        (1, -math.inf, checks.LARGE_INPUT),
        (1e-3, 1e-9, checks.SMALL_INPUT),
        (6e4, 0.25, "a value is beyond"),
        (1e3, 6e4, "a value is beyond"),
    ],
)
def test_the_watch(checked, x, y, reason):
    both_decline(checked, "forward", reason, torch.full((2,), x * 1.0), torch.full((2,), y * 1.0))
    assert same(checked, "forward", torch.zeros(2), torch.ones(2))[0].tolist() == [0, 0]


def test_masks_are_clamped(checked):
    x, mask = torch.randn(1, 2, 8, 16), torch.where(VISIBLE, 0, -1.0)
    for size in (2, 1e4, 65504, 1e9, torch.finfo().max):
        assert_near(same(checked, "attend", x, mask * size), [Checked().attend(x, mask * size)])
    same(checked, "attend", x, torch.full((1, 1, 8, 8), -math.inf).triu(1))
    both_decline(checked, "attend", "mask", x, mask * 1e7)


def test_the_watch_follows_the_state_row_by_row(checked):
    def store(value, at):
        return torch.full((1, 8), value), torch.tensor([at])

    for model in checked:
        model.reset_state()
    for step in [(600.0, 0), (-600.0, 1), (2.0, 0), (3.0, 1), (700.0, 2)]:
        same(checked, "store", *store(*step))
    for _ in range(2):  # the first would have cured it, had it changed the state
        both_decline(checked, "store", "beyond", *store(1.0, 2))
    for model in checked:
        model.reset_state()
    assert same(checked, "store", *store(1.0, 2))[0].unique().tolist() == [100]


def test_a_failed_trial_is_never_cached(app, tmp_path):
    with app.open("checked", cache_folder=bytes(tmp_path)) as deployed:
        for _ in range(2):
            message = r"fails its trial on this hexagon: .* wrong answer, \d\d% off"
            fails(c.DEVICE_ERROR, message, deployed, torch.ones(4), method="untrue")
    assert not any(tmp_path.iterdir())


def test_another_chip(app):
    for soc, message in [
        (b"SM8650", "built for the soc SM8750, and this is the SM8650"),
        (b"Other 9", "and this is the Other 9"),
        (b"qcs6490", "QCS6490, whose NPU has no float16"),
    ]:
        fails(c.DEVICE_ERROR, message, app.open, "checked", soc=soc)
    with app.open("checked", soc=b"Snapdragon 8 elite") as deployed:
        assert deployed(torch.ones(2), torch.ones(2))[0].tolist() == [1, 1]


def test_the_cache_spares_the_compiler_and_the_trial_and_mends_itself(app, tmp_path):
    cache, inputs = tmp_path / "é cache", (torch.tensor([3, 4]), torch.arange(2))

    def answer(folder=cache):
        with app.open("stepper", cache_folder=bytes(folder)) as deployed:
            return deployed(*inputs)[0]

    def stamps():
        return [(path.name[:5], path.stat().st_mtime_ns) for path in sorted(cache.iterdir())]

    want, first = answer(), stamps()
    assert [kind for kind, _ in first] == ["progr", "trial"]
    assert torch.equal(answer(), want) and stamps() == first
    program = min(cache.iterdir())
    program.write_bytes(damaged := program.read_bytes().replace(b"\0" * 64, b"\1" * 64))
    assert torch.equal(answer(), want) and program.read_bytes() != damaged
    assert stamps()[1:] == first[1:]
    fails(c.BAD_ARGUMENT, "can't make the folder .*Not a directory", answer, folder=program)


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, env={})


def test_two_models_without_python_and_a_warm_call_allocates_nothing(app, tmp_path):
    done = run(app.root / "build/app", *app.weights.values(), tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_npu_run_a_missing_library_and_a_damaged_binary(app, tmp_path):
    np.save(x := tmp_path / "x.npy", np.float32([2, 8]))
    command = app.root / "build/checked/npu_run", x, x, "-o", tmp_path
    assert run(*command).returncode == 0 and np.load(tmp_path / "0.npy").tolist() == [1, 1]

    def error():
        done = run(*command, "--weights", weights)
        assert done.returncode == 1
        return done.stderr

    weights = Path(shutil.copy(app.weights["checked"], tmp_path))
    assert f"libraries are missing: there is no {tmp_path}/hexagon/lib/libonnx" in error()
    (folder := tmp_path / "hexagon/lib").mkdir(parents=True)
    for library in (app.root / "checked/hexagon/lib").iterdir():
        (folder / library.name).symlink_to(library)
    (folder / "libQnnSystem.so").unlink()
    assert "libQnnSystem.so is missing" in error()
    weights.write_bytes(weights.read_bytes().replace(b"EPContext", b"EPContest"))
    assert "is damaged" in error()


def test_the_licence_comes_along(app):
    project = app.root / "checked"
    assert "Qualcomm's AI Stack License" in (project / "README.md").read_text()
    assert (project / "hexagon/licences/onnxruntime_qnn/Qualcomm_LICENSE.pdf").is_file()


def test_libraries_from_a_folder(tmp_path):
    def add(name, machine=183):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(18) + bytes([machine, 0]))

    def refused(message, folder=tmp_path):
        with pytest.raises(Unsupported, match=message):
            libraries(folder)

    refused("is not a folder", tmp_path / "none")
    refused("lacks ONNX Runtime's library")
    add("onnxruntime/capi/libonnxruntime.so.1.32.0")
    for name in ("onnxruntime_providers_qnn", "QnnHtp", "QnnHtpV73Stub", "QnnGpu"):
        add(f"qnn/lib{name}.so")
    add("qnn/libQnnHtpV73Skel.so", 164)
    refused("lacks the library QnnSystem")
    add("qnn/libQnnSystem.so", 62)
    refused("not all for one CPU")
    add("qnn/libQnnSystem.so")
    taken = "QnnHtp QnnHtpV73Skel QnnHtpV73Stub QnnSystem onnxruntime onnxruntime_providers_qnn"
    assert sorted(libraries(tmp_path)) == [f"lib/lib{name}.so" for name in taken.split()]
    add("old/libonnxruntime.so")
    refused("more than once")
