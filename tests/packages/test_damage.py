"""A bad file raises PackageError with the cause, and a failed export harms nothing."""

import io
import json
import shutil
import struct
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from support import placed
from torch_npu_backend._base.artifact import DIGEST_LENGTH, Artifact, digest, pack

X = torch.arange(8.0)


class Scale(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.gain = nn.Parameter(torch.full((8,), float(seed)), requires_grad=False)
        self.bias = nn.Parameter(X + seed, requires_grad=False)

    def forward(self, x):
        return (x * self.gain + self.bias).view(2, 4)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for weights in ("internal", "combined"):
        npu.export(Scale(2), (X,), folder / f"{weights}.npu", weights=weights)
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    torch.compiler.reset()
    return Path(shutil.copytree(originals, tmp_path / "copy"))


def repack(path, edit=lambda header, members: None):
    """Changes a package as a tool would, which leaves its checksum right."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members.pop("manifest.json"))
    edit(header, members)
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = bytes(DIGEST_LENGTH)
        for name, data in {"manifest.json": json.dumps(header), **members}.items():
            archive.writestr(name, data)
    path.write_bytes(stream.getvalue()[:-DIGEST_LENGTH] + digest(stream.getbuffer()))


def refused(path, cause):
    with pytest.raises(npu.PackageError, match=cause) as raised:
        npu.load(path)
    assert path.name in str(raised.value)


def test_repacking_alone_does_no_harm(folder):
    repack(folder / "internal.npu")
    assert torch.equal(npu.load(folder / "internal.npu")(X), Scale(2)(X))
    assert set(placed()) == {"aicore"}


def test_truncated(folder):
    path = folder / "internal.npu"
    data = path.read_bytes()
    for length in (0, 2, 40, len(data) // 2, len(data) - 100, len(data) - 1):
        path.write_bytes(data[:length])
        refused(path, "truncated")


def test_altered_anywhere(folder):
    path = folder / "internal.npu"
    data = path.read_bytes()
    for position in (*range(0, len(data), 499), *range(len(data) - 700, len(data), 3)):
        path.write_bytes(data[:position] + bytes([data[position] ^ 0x21]) + data[position + 1 :])
        refused(path, "altered|damaged|not a package|declares a size|leaves the package")


def test_foreign(tmp_path):
    path = tmp_path / "model.npu"
    refused(path, "No such file")
    refused(tmp_path, "not a file")
    path.write_text("hello")
    refused(path, "not a package")
    torch.save({"x": X}, path)
    refused(path, "not a package")
    path.write_bytes(pack(Artifact({}, {}), "a cache entry"))
    refused(path, "not a package")


def plan(header):
    return header["manifest"]["methods"]["forward"]["general"]["buckets"][0]["plan"]


def weight_file(header):
    return header["manifest"]["weight_files"][0]


def first_weight(header):
    return next(iter(plan(header)["weights"].values()))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda h, _: h.update(format=3), "version 3, which is newer"),
        (lambda h, _: weight_file(h).update(path="../combined.safetensors"), "leaves the package"),
        (lambda h, _: weight_file(h).update(path="/combined.safetensors"), "leaves the package"),
        (lambda h, _: weight_file(h).update(path="..\\w.safetensors"), "leaves the package"),
        (lambda _, members: members.update({"programs/0/../../../x": b""}), "leaves the package"),
        (lambda h, _: weight_file(h).update(bytes=2**50), "past the limit"),
        (lambda h, _: first_weight(h).update(shape=[2**40]), "declares the size"),
        (lambda h, _: first_weight(h).update(tensor="other"), "'other' is missing"),
        (lambda _, members: members.pop("programs/0/program.so"), "program.so is missing"),
        (lambda h, _: h["manifest"].pop("methods"), "malformed.*methods"),
        (lambda h, _: first_weight(h).update(shape="8"), "malformed.*'8' is no list"),
        (lambda h, _: plan(h)["steps"][0].update(kind="jump"), "malformed.*jump"),
        (lambda h, _: h["manifest"].update(device="abacus"), "'abacus', which is not installed"),
        (lambda h, _: plan(h)["steps"][-1]["value"].update(call="print"), "no ATen op"),
        (lambda h, _: plan(h)["steps"].pop(0), "which nothing defines"),
    ],
)
def test_bad_manifest(folder, edit, cause):
    repack(folder / "combined.npu", edit)
    refused(folder / "combined.npu", cause)


def test_declared_size_of_the_manifest(folder):
    path = folder / "internal.npu"
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"manifest.json") - 22, 2**31)  # in the directory
    path.write_bytes(data)
    refused(path, "manifest.json declares a size of 2,147,483,648 bytes, past the limit")


def test_bad_weight_file(folder):
    path, (weights,) = folder / "combined.npu", folder.glob("*.safetensors")
    data = weights.read_bytes()
    weights.write_bytes(data[:-1] + b"\1")
    refused(path, f"checksum of the weight file {weights.name}")
    weights.write_bytes(data[:-1])
    refused(path, f"{weights.name} is truncated")
    weights.unlink()
    refused(path, f"{weights.name} is missing")


def test_another_cpu_rebuilds_and_never_runs_the_stored_code(folder, monkeypatch):
    def from_elsewhere(header, members):
        header["manifest"]["programs"][0]["manifest"]["machine"] = "another CPU"
        members["programs/0/program.so"] = b"not for this one"

    repack(path := folder / "internal.npu", from_elsewhere)
    assert torch.equal(npu.load(path)(X), Scale(2)(X))
    monkeypatch.setenv("CXX", str(folder / "absent"))
    with pytest.raises(npu.DeviceError, match=r"no C\+\+ compiler"):
        npu.load(path)


@pytest.mark.parametrize("compiler", [True, False])
def test_the_cpu_part_of_an_npu_package_runs_on_another_machine(tmp_path, monkeypatch, compiler):
    def function(x, total):
        scores = x @ torch.eye(8).flip(0)
        total.add_(scores.double().t()[:2].sum())
        return scores.argmax(1), scores.max(1).indices * x.shape[0]

    if not any(device.name == "hexagon" and device.available for device in npu.devices()):
        pytest.skip("needs hexagon")
    x, path = torch.stack([X, -X]), tmp_path / "model.npu"
    total, wanted_total = torch.zeros(2, dtype=torch.float64)
    shapes = [{0: torch.export.Dim("rows", max=3)}, None]
    npu.export(function, (x, total), path, dynamic_shapes=shapes, options={"device": "hexagon"})
    assert b"\x7fELF" not in path.read_bytes(), "it holds code for this machine"
    torch.compiler.reset()
    if not compiler:
        monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    loaded = npu.load(path, options={"cache_dir": tmp_path / "another cache"})
    for rows in (x, x[:1]):
        torch.testing.assert_close(loaded(rows, total), function(rows, wanted_total))
    torch.testing.assert_close(total, wanted_total, rtol=1e-2, atol=0)
    report = npu.report()
    assert placed()["aicore"] and "aten.argmax.default" in {left.op for left in report.fallbacks}
    assert any(kernel["kind"] == "cpu" for kernel in report.kernels) == compiler


def test_names_in_a_package_are_only_data(folder):
    """A plan runs as a generated function, whose source must hold none of the plan's text."""

    def rename(header, _):
        odd = json.dumps("not Python: ')\n")
        for name in (*plan(header)["weights"], *plan(header)["steps"][0]["outputs"]):
            header.update(
                json.loads(json.dumps(header).replace(f'"{name}"', odd[:-1] + name + '"'))
            )

    repack(path := folder / "internal.npu", rename)
    assert b"not Python" in path.read_bytes() and torch.equal(npu.load(path)(X), Scale(2)(X))


def test_each_step_says_its_kind(tmp_path):
    def function(x):
        return (x * 2).view(x.shape[0] * 2, 2).t(), x.tanh().clone(), x.shape[0] + 1

    options, shapes = {"cpu_ops": ["aten.tanh", "aten.clone"]}, [{0: torch.export.Dim("n", min=2)}]
    x, path = X.view(2, 4), tmp_path / "model.npu"
    npu.export(function, (x,), path, dynamic_shapes=shapes, options=options)
    header = json.loads(zipfile.ZipFile(path).read("manifest.json"))
    kinds = sorted(step["kind"] for step in plan(header)["steps"])
    assert kinds == ["aten", "copy", "launch", "size", "size", "view", "view"]
    assert header["format"] == 2
    torch.testing.assert_close(npu.load(path)(x.repeat(2, 1)), function(x.repeat(2, 1)))


@pytest.mark.parametrize("weights", ["internal", "individual"])
def test_an_interrupted_export_leaves_the_old_package(folder, monkeypatch, weights):
    def interrupt(*_):
        raise KeyboardInterrupt

    path, before = folder / "combined.npu", set(folder.rglob("*"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hashlib.file_digest", interrupt)  # all else is written
        npu.export(Scale(3), (X,), path, weights=weights)
    assert set(folder.rglob("*")) == before
    old = npu.load(path)

    npu.export(Scale(3), (X,), path, weights=weights)
    assert torch.equal(npu.load(path)(X), Scale(3)(X)) and torch.equal(old(X), Scale(2)(X))
