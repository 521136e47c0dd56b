"""Exporting harms no other file and exposes nothing, and a loaded model notices a changed file."""

import os
import shutil
import stat
import sys

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from support import placed

X = torch.arange(8.0)
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


class Gain(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.register_buffer("gain", torch.full((8,), float(gain)))

    def forward(self, x):
        return x * self.gain


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("weights", ["combined", "individual"])
def test_copies_of_a_package_outlive_later_exports(tmp_path, weights):
    path = tmp_path / "latest.npu"
    for epoch in (1, 2):
        shutil.copy(npu.export(Gain(epoch), (X,), path, weights=weights), tmp_path / f"{epoch}.npu")
    npu.export(Gain(3), (X,), path)
    for name, gain in {"1.npu": 1, "2.npu": 2, "latest.npu": 3}.items():
        assert torch.equal(npu.load(tmp_path / name)(X), X * gain)
    assert set(placed()) == {"aicore"}


@posix
@pytest.mark.parametrize("weights", ["combined", "individual"])
def test_weight_files_are_as_private_as_the_package(tmp_path, weights):
    path = npu.export(Gain(1), (X,), tmp_path / "model.npu", weights=weights)
    path.chmod(0o640)
    for gain in (1, 2):  # a weight file that is there already, and a new one
        npu.export(Gain(gain), (X,), path, weights=weights)
        assert modes(tmp_path) == {0o640}
    path.rename(tmp_path / "kept.npu")
    npu.export(Gain(2), (X,), path, weights=weights).unlink()
    assert modes(tmp_path) == {0o640}


@posix
def test_only_a_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for path in (pipe, link):
        with pytest.raises(npu.PackageError, match="a pipe"):
            npu.export(Gain(1), (X,), path)
    assert pipe.is_fifo() and link.is_symlink()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse these names")
@pytest.mark.parametrize("name", ["c:model", "..\\model", os.fsdecode(b"\xff/\xfe")], ids=ascii)
@pytest.mark.parametrize("weights", ["combined", "individual"])
def test_any_name_can_be_loaded(tmp_path, name, weights):
    path = npu.export(Gain(2), (X,), tmp_path / name, weights=weights)
    assert torch.equal(npu.load(path)(X), X * 2)


@posix
@pytest.mark.parametrize("weights", ["internal", "combined"])
def test_a_write_into_a_file_in_use_is_an_error(tmp_path, weights):
    def holder(gain):
        path = npu.export(Gain(gain), (X,), tmp_path / f"{gain}/model.npu", weights=weights)
        return path, next(path.parent.glob("*.safetensors"), path)

    (path, used), (_, other) = holder(2), holder(3)
    loaded = npu.load(path)
    os.utime(used, (0, 0))
    assert torch.equal(loaded(X), X * 2)
    for data in (other.read_bytes(), b""):
        used.write_bytes(data)
        with pytest.raises(npu.PackageError, match="overwritten while its weights were in use"):
            loaded(X)


def test_weights_that_are_lazily_conjugated_or_negated(tmp_path):
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("plain", torch.randn(8, dtype=torch.complex64))
            self.register_buffer("mirrored", self.plain.conj())
            self.register_buffer("negated", self.mirrored.imag)

        def forward(self, x):
            return self.plain * x, self.mirrored * x, self.mirrored.imag + x, self.negated * x

    model = Lazy()
    loaded = npu.load(npu.export(model, (X,), tmp_path / "model.npu"))
    torch.testing.assert_close(loaded(X), model(X))
