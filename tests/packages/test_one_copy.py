"""An NPU's package, and the cache, hold each weight once for all sizes and methods."""

import shutil

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_npu_backend as npu
from hexagon_support import assert_near
from support import placed
from torch_npu_backend._base.options import read_options
from torch_npu_backend._devices.hexagon import child, finish, provider, vendor
from torch_npu_backend._run import files

pytestmark = pytest.mark.skipif(
    not provider.discover().available,
    reason="needs the hexagon extra, and a machine that it runs on",
)
TOKENS = torch.tensor([[5, 4000, 17]])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(4096, 256), nn.Linear(256, 256)
        self.head = nn.Linear(256, 4096, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.layer(self.embedding(tokens)).relu())

    def step(self, token):
        return self(token)


def half_bytes(model):
    return 2 * sum(weight.numel() for weight in model.parameters())


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    torch.manual_seed(0)
    model = Tied().requires_grad_(False)
    npu.export(
        model,
        (TOKENS,),
        folder / "package/model.npu",
        dynamic_shapes=[{1: Dim("length", min=2, max=3)}],
        methods={"step": {"args": (TOKENS[:, :1],)}},
        weights="combined",
        options={"device": "hexagon", "cache_dir": folder / "cache"},
    )
    return model, folder


@pytest.fixture
def requests(monkeypatch):
    """What child processes are asked to do."""
    made, perform = [], child._perform
    monkeypatch.setattr(child, "_perform", lambda *a: (made.append(a[0]), perform(*a))[1])
    return made


def load(folder, cache):
    return npu.load(folder / "package/model.npu", options={"cache_dir": cache})


def assert_right(loaded, model):
    assert_near(loaded.step(TOKENS[:, 1:2]), model(TOKENS[:, 1:2]))
    assert_near(loaded(TOKENS), model(TOKENS))
    assert set(placed()) == {"aicore"}


def test_the_package_and_the_cache_hold_the_weights_once(exported):
    model, folder = exported
    assert bytes_in(folder / "package") < 1.3 * half_bytes(model)
    (beside,) = folder.glob("package/*.safetensors")
    assert 0.99 < beside.stat().st_size / half_bytes(model) < 1.01
    # The vendor's binary has a layout for the embedding, and another for the head.
    assert bytes_in(folder / "cache") < 1.3 * (half_bytes(model) + half_bytes(model.head))


@pytest.mark.parametrize("scheme", ["w4", "w8a8"])
def test_a_tied_and_quantized_weight_is_stored_once_as_integers(scheme, tmp_path):
    calibration = [torch.arange(4096)[None]] if scheme == "w8a8" else None
    model = npu.quantize(Tied().requires_grad_(False), calibration, scheme=scheme)
    shapes, options = [{1: Dim("length", min=2, max=4)}], {"device": "hexagon", "buckets": [4]}
    path = tmp_path / "package/model.npu"
    npu.export(model, (TOKENS,), path, dynamic_shapes=shapes, options=options)
    contents = files.read(path)
    assert len(contents.programs) == 1
    assert sum(map(len, contents.weights.values())) < 1.1 * half_bytes(Tied()) / 2
    assert_near(npu.load(path)(TOKENS), model(TOKENS), 2e-2)
    assert set(placed()) == {"aicore"}


def test_the_exporting_machine_builds_and_tries_nothing_again(exported, requests):
    model, folder = exported
    assert_right(load(folder, folder / "cache"), model)
    assert requests == []


def test_another_machine_builds_and_tries_what_it_calls_once(exported, requests, tmp_path):
    model, folder = exported
    assert_right(load(folder, tmp_path), model)
    assert requests == ["compile", "run"] * 2
    assert_right(load(folder, tmp_path), model)
    assert len(requests) == 4


def test_a_program_that_is_built_wrongly_there_gives_no_answer(exported, monkeypatch):
    right = child.run_once
    monkeypatch.setattr(child, "run_once", lambda *given: [-array for array in right(*given)])
    with pytest.raises(npu.DeviceError, match="fails its trial"):
        load(exported[1], None)(TOKENS)


def test_overwritten_weights_never_reach_the_cache(exported, tmp_path):
    source = files.read(exported[1] / "package/model.npu").programs[0]
    source.files[max(source.files, key=lambda name: len(source.files[name]))][0] ^= 1
    options = read_options({"cache_dir": tmp_path})
    finisher = finish.Finisher(
        provider.choose_provider(options, "emulator"), "", options.cache, False
    )
    with pytest.raises(npu.PackageError, match="overwritten"):
        finisher.finish({0: source}, 0)
    assert not options.cache.entries()


def test_one_program_with_no_tied_weight_stays_a_binary(requests, tmp_path):
    model, x = nn.Linear(64, 64).requires_grad_(False), torch.randn(2, 64)
    npu.export(model, (x,), tmp_path / "package/model.npu", options={"device": "hexagon"})
    requests.clear()
    assert_near(load(tmp_path, None)(x), model(x))
    assert requests == []


@pytest.fixture
def as_on_hardware(monkeypatch):
    make = finish.Finisher
    target = "torch_npu_backend._devices.hexagon.device.Finisher"
    monkeypatch.setattr(target, lambda *given: make(*given[:-1], shares=True))


@pytest.mark.skipif(provider.discover().mode != "emulator", reason="hardware can load it")
def test_a_shared_binary_that_does_not_load_is_given_up(
    exported, as_on_hardware, monkeypatch, tmp_path
):
    model, folder = exported
    binaries, perform = [], child._perform

    def measuring(action, arguments, where, chosen):
        if action == "load_together":
            binaries.extend(path.stat().st_size for path in where.glob("*.bin"))
        perform(action, arguments, where, chosen)

    monkeypatch.setattr(child, "_perform", measuring)
    cache = shutil.copytree(folder / "cache", tmp_path / "cache")
    with pytest.warns(UserWarning, match="will hold its own weights.*crashed"):
        assert_right(load(folder, cache), model)
    assert_right(load(folder, cache), model)
    (size,) = binaries
    assert size < 1.1 * (half_bytes(model) + half_bytes(model.head))


def test_programs_that_are_built_together_are_loaded_together(
    exported, as_on_hardware, requests, monkeypatch, tmp_path
):
    """The emulator loads no shared binary, so each of them gets its own."""

    def compiled_together(models, chosen):
        for place, model in enumerate(models):
            child.compile_model(model, model.with_name(vendor.shared_context(place)), chosen)
        return child._contexts_in(models[0].parent)

    monkeypatch.setattr(child, "compiled_together", compiled_together)
    opened, open_session = [], vendor.open_session
    monkeypatch.setattr(vendor, "open_session", lambda *a: (opened.append(a), open_session(*a))[1])
    model, folder = exported
    for _ in range(2):
        assert_right(load(folder, tmp_path), model)
    count = len(files.read(folder / "package/model.npu").programs)
    assert requests == ["compile"] * count + ["run"] * 2
    last = [given[3]["ep.stop_share_ep_contexts"] == "1" for given in opened]
    assert last == ([False] * (count - 1) + [True]) * 2


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(2**16, 8))
        self.register_buffer("signs", torch.full((8,), -0.0))

    def forward(self, x):
        self.rows[:2] += x
        return self.rows[:2] * 2, self.signs.neg_().clone()


def test_state_that_starts_as_zeros_takes_no_room(tmp_path):
    model, x = Remembering(), torch.randn(2, 8)
    path = npu.export(model, (x,), tmp_path / "model.npu")
    assert path.stat().st_size < model.rows.nbytes / 4
    loaded = npu.load(path)
    for _ in range(2):
        rows, signs = loaded(x)
        assert torch.equal(rows, 2 * x) and not signs.signbit().any()
        assert torch.equal(loaded(x)[0], 4 * x)
        loaded.reset_state()
