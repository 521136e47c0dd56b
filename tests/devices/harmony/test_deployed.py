"""One package, deployed and built once against the double, and called in this process."""

import ctypes
import functools
import shutil
import subprocess
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import deploy_support
import npu_codegen
import torch_npu_backend as npu
from deploy_support import BAD_INDEX, BAD_WEIGHTS, DECLINED, Deployed, Failure
from torch_npu_backend._devices.harmony.runtime import NATIVE

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
DOUBLE = Path(__file__).with_name("double")
SETTINGS = {"power": "high", "priority": "low", "bandwidth": "normal"}
exact = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
rounded = functools.partial(torch.testing.assert_close, rtol=0, atol=2e-2)

ROWS = torch.randn(2, 512, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([0, 1])


def scaled(first, second):
    return ROWS * torch.tensor([[first], [second]])


# Each is an ordinary call of `Model.fragile` with one argument that float16 would spoil.
ORDINARY = dict.fromkeys(("normed", "amplified", "unit", "squared", "part"), ROWS)
ORDINARY |= {"ids": IDS, "count": IDS + 2040, "pair": ROWS}
SPOILED = [
    ("normed", scaled(1, 1e-7)),
    ("normed", scaled(1, 2e-8)),
    ("normed", scaled(1, 1e-6) + 0.01),
    ("amplified", scaled(1, 1e-7)),
    ("unit", torch.stack([ROWS[0], ROWS[1].sign() * 3.85e-4])),
    ("squared", scaled(3e-5, 3e-5)),
    ("part", scaled(1, 1e-9)),
    ("ids", IDS * 0 + 2),
    ("count", IDS + 2048),
    ("pair", ROWS / 999 + 1),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.words = nn.Conv2d(3, 4, 3), nn.Embedding(3000, 8)
        self.up, self.down, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.register_buffer("cache", torch.zeros(4, 8))
        self.table = nn.Parameter(torch.randn(3, 4) * torch.tensor([[1], [1], [1e-9]]))

    def forward(self, image):
        return self.conv(image).tanh()

    def other(self, image):
        return -self.conv(image).tanh()

    def text(self, ids, shown):
        x = self.words(ids)[:, None]
        x = functional.scaled_dot_product_attention(x, x, x, shown[:, None, None].bool())
        return self.norm(x), ids + 1

    def hidden(self, x):
        """Its input and its result are small, whatever happens in between."""
        return (self.down(self.up(x * 100) * 100) / 10_000).sin()

    def fragile(self, normed, amplified, unit, squared, part, ids, count, pair):
        return [
            functional.layer_norm(normed, [512], eps=1e-12),
            functional.rms_norm(amplified * 2000, [512], eps=1e-7),
            functional.normalize(unit),
            squared * squared,
            part[1] + part[1],
            functional.embedding(ids, self.table),
            count.float() - 1020,
            pair[0] - pair[1],
            (normed[:1, :1].expand(1, 100_000) * 2).log_softmax(1)[:, :4],
        ]

    def step(self, x, at):
        self.cache.index_copy_(0, at, self.up(x))
        return x @ self.cache.T


@pytest.fixture(scope="module")
def project(runtime, tmp_path_factory):
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("härmony app"), Model().eval().requires_grad_(False)
    image, length = torch.randn(2, 3, 6, 6), Dim("length", min=2, max=8)
    words = torch.randint(3000, (2, 5)), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])
    methods = {
        "other": {"args": (image,)},
        "text": {"args": words, "dynamic_shapes": ({1: length}, {1: length})},
        "hidden": {"args": (torch.randn(2, 8) / 10,)},
        "step": {"args": (torch.randn(1, 8), torch.tensor([0]))},
        "fragile": {"args": tuple(x.clone() for x in ORDINARY.values())},
    }
    options = {"device": "harmony", "fallback": False, "buckets": [8], **SETTINGS}
    package = npu.export(model, (image,), folder / "model.npu", methods=methods, options=options)
    assert deploy_support.deploy(package, folder / "app") == 0
    double, native = (
        folder / "libmindspore_lite_ndk.so",
        Path(npu_codegen.__file__).parent / "native",
    )
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-D_GLIBCXX_USE_CXX11_ABI=0", "-o", double]
    command += [
        DOUBLE / "double.cpp",
        NATIVE / "desktop.cpp",
        f"-I{DOUBLE}",
        f"-I{runtime}",
        f"-I{native}",
    ]
    command += [f"-L{runtime}/lib", "-lmindspore_converter", "-lmindspore_core"]
    subprocess.run([*command, f"-Wl,--disable-new-dtags,-rpath,{runtime}/lib"], check=True)
    found = [f"-DCMAKE_LIBRARY_PATH={folder}", f'-DCMAKE_CXX_FLAGS=-I"{DOUBLE}"']
    deploy_support.build(folder / "app", folder / "build", "npu_model", options=found)
    return types.SimpleNamespace(folder=folder, model=model, image=image, double=double)


@pytest.fixture
def phone(project, monkeypatch, tmp_path):
    """A copy of the app's files. A misuse of the double, or a leak, fails the test."""
    files, log = shutil.copytree(project.folder / "app", tmp_path / "files"), tmp_path / "log"
    monkeypatch.setenv("DOUBLE_LOG", str(log))
    monkeypatch.setenv("DOUBLE_DEVICES", "GPU_other HIAI_F NPU_kirin CPU_other")
    library, cache = project.folder / "build/libnpu_model.so", tmp_path / "cäche"

    def events(key):
        lines = log.read_text().splitlines() if log.exists() else []
        every = [dict(pair.split("=", 1) for pair in line.split("\t")) for line in lines]
        return [event for event in every if key in event]

    def start(**more):
        return Deployed(library, "model", files / "model.weights", **more)

    yield types.SimpleNamespace(start=start, events=events, programs=files / "harmony", cache=cache)
    assert not events("misuse")
    assert ctypes.CDLL(str(project.double)).double_live_handles() == 0


def classify(project, phone, method="forward"):
    """The count of fallbacks and their reason, after a fresh start and a right answer."""
    with phone.start(cache_folder=bytes(phone.cache)) as app:
        for x in (project.image + 1, project.image.contiguous(memory_format=torch.channels_last)):
            (got,), (count, why) = app(x, method=method), app.fallbacks()
            (exact if count else rounded)(got, getattr(project.model, method)(x))
            assert phone.events("ran")[-1]["ran"].startswith("CPU" if count else ("NPU_", "HIAI"))
        return count, why


def test_every_setting_arrives_and_the_cache_follows_the_content(project, phone):
    for method in ("forward", "forward", "other"):
        assert classify(project, phone, method) == (0, "")
    first, again, other = phone.events("built")
    wanted = {"device": "NPU_kirin", "fp16": "yes", "power": "3", "priority": "1", "cached": "no"}
    assert first.items() >= (wanted | {"BandMode": "HIAI_BANDMODE_NORMAL"}).items()
    assert again == first | {"cached": "yes"} and Path(first["CachePath"]).parent == phone.cache
    assert (
        other["CachePath"] != first["CachePath"] and other["CacheVersion"] != first["CacheVersion"]
    )


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("DOUBLE_DEVICES", "", "there is no NPU"),
        ("DOUBLE_DEVICES", "GPU_other HIAI_F", "there is no NPU"),
        ("DOUBLE_NPU", "refuses", "the NPU's driver rejects the model"),
        ("DOUBLE_NPU", "errs", "fails its trial on this harmony: it gave a wrong answer"),
        ("DOUBLE_NPU", "fails", "the NPU's driver failed"),
    ],
)
def test_the_cpu_takes_over_and_says_why(project, phone, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    count, why = classify(project, phone)
    assert count == 1 and reason in why
    assert phone.events("built")[-1] == {
        "built": "yes",
        "device": "CPU",
        "fp16": "no",
        "threads": "2",
    }


@pytest.mark.parametrize("stale", ["model", "version", "garbage"])
def test_a_stale_cache_is_made_again(project, phone, stale):
    classify(project, phone)
    (folder,) = phone.cache.iterdir()
    contents = {"model": (phone.programs / "program1.ms").read_bytes(), "version": b"9" * 10}
    (folder / stale.replace("garbage", "model")).write_bytes(contents.get(stale, b"?" * 99))
    count, why = classify(project, phone)
    assert count == 0 and why and phone.events("built")[-1]["cached"] == "no"
    assert classify(project, phone) == (0, "") and phone.events("built")[-1]["cached"] == "yes"


@pytest.mark.parametrize(("number", "device"), [(0, "HIAI_F"), (1, "NPU_kirin"), (2, "NPU_kirin")])
def test_a_precompiled_model_is_used_if_it_passes_the_trial(project, phone, number, device):
    model = (phone.programs / f"program{number}.ms").read_bytes()
    (phone.programs / "program0.offline.ms").write_bytes(b"PRECOMPILED" + model)
    count, why = classify(project, phone)
    assert (count, bool(why)) == (0, bool(number)) and phone.events("ran")[-1]["ran"] == device


def test_an_npu_that_fails_for_a_while(project, phone, monkeypatch):
    with phone.start() as app:
        for behaviour, count in (("saturates", 0), ("fails", 1), ("saturates", 0)):
            monkeypatch.setenv("DOUBLE_NPU", behaviour)
            rounded(app(project.image)[0], project.model(project.image))
            assert app.fallbacks()[0] == count


@pytest.mark.parametrize("behaviour", ["saturates", "overflows"])
def test_the_cpu_takes_the_calls_that_float16_cannot(project, phone, monkeypatch, behaviour):
    monkeypatch.setenv("DOUBLE_NPU", behaviour)
    x, ids = torch.randn(2, 8), torch.tensor([[2999, 2049, 7], [0, 1, 2501]])
    calls = [
        ("hidden", (x / 10,), ""),
        ("hidden", (x * 20,), "too large or too small for float16 (aten."),
        ("hidden", (x * 1e-7,), "too large or too small"),
        ("text", (ids, torch.tensor([[1, 1, 1], [0, 1, 0]])), ""),
        ("text", (ids, torch.tensor([[1, 1, 1], [0, 0, 0]])), "float16"),
    ]
    with phone.start() as app:
        for method, inputs, reason in calls:
            got, (count, why) = app(*inputs, method=method), app.fallbacks()
            assert count == bool(reason) and reason in why
            want = getattr(project.model, method)(*inputs)
            (exact if reason else rounded)(got, list(want) if method == "text" else [want])


def test_the_cpu_takes_the_calls_in_which_float16_would_lose_digits(project, phone):
    with phone.start() as app:
        for change in ({}, *({name: x} for name, x in SPOILED), {}):
            inputs = (ORDINARY | change).values()
            results = app(*inputs, method="fragile")
            for got, want in zip(results, project.model.fragile(*inputs), strict=True):
                assert (got - want).abs().max() <= 5e-3 * want.abs().max(), change
            assert app.fallbacks()[0] == len(change), (change, app.fallbacks())


def test_bad_values_are_errors_and_leave_the_state(project, phone):
    model, x, shown = Model(), torch.randn(1, 8), torch.ones(2, 3, dtype=torch.int64)
    model.requires_grad_(False).load_state_dict(project.model.state_dict())
    bad = [("text", (shown * n, shown), BAD_INDEX) for n in (3000, -1)]
    bad += [("text", (shown + 2**32, shown), DECLINED)]
    bad += [("step", (x, torch.tensor([4])), BAD_INDEX), ("step", (x / 0, shown[0, :1]), DECLINED)]
    with phone.start() as app:
        for at, (method, inputs, status) in enumerate(bad):
            with pytest.raises(Failure) as failure:
                app(*inputs, method=method)
            assert failure.value.status == status
            given = torch.randn(1, 8), torch.tensor([at % 4])
            rounded(app(*given, method="step")[0], model.step(*given))
            assert app.fallbacks() == (0, "")


def test_a_damaged_file_is_refused(phone):
    path = phone.programs / "program0.ms"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(Failure, match=r"program0\.ms is damaged") as failure:
        phone.start()
    assert failure.value.status == BAD_WEIGHTS


def test_a_file_that_is_replaced_after_open_is_refused(project, phone):
    with phone.start() as app:
        (phone.programs / "program1.ms").replace(phone.programs / "program0.ms")
        with pytest.raises(Failure, match=r"program0\.ms is damaged") as failure:
            app(project.image)
    assert failure.value.status == BAD_WEIGHTS and not phone.events("built")


def test_the_app_may_change_its_directory_after_open(project, phone, monkeypatch):
    monkeypatch.chdir(phone.programs.parent)
    with Deployed(project.folder / "build/libnpu_model.so", "model", Path("model.weights")) as app:
        monkeypatch.chdir(phone.programs)
        rounded(app(project.image)[0], project.model(project.image))
        assert app.fallbacks() == (0, "")
