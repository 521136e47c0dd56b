"""What `deploy` refuses, and what it does to its folder. Nothing here is built with CMake."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from deploy_support import deploy


class Shifted(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.table = nn.Parameter(torch.full((4,), value))

    def forward(self, x):
        return x, self.table[1:]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    names = {"Modèle 1.npu": 1.0, "second.npu": 2.0}
    return [npu.export(Shifted(n), (torch.ones(2),), folder / name) for name, n in names.items()]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_replaces_only_its_own_unedited_files(packages, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert deploy(packages[0], tmp_path) == 0
    (header := tmp_path / "include/npu_Modele_1.h").write_text("edited")
    assert deploy(packages[1], tmp_path) == 0
    assert [path.name for path in tmp_path.glob("*.weights")] == ["second.weights"]
    assert (header.read_text(), (tmp_path / "notes.txt").read_text()) == ("edited", "mine")

    (tmp_path / "README.md").write_text("edited")
    (tmp_path / "Modele_1.weights").symlink_to("notes.txt")
    before = contents(tmp_path)
    assert deploy(packages[0], tmp_path) == 1
    assert "README.md, include/npu_Modele_1.h, Modele_1.weights" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_leaves_the_folder_as_it_was(packages, tmp_path, monkeypatch, exists):
    folder, replace = tmp_path / "a/b", os.replace
    assert not exists or deploy(packages[0], folder) == 0
    before = contents(tmp_path)

    def fail_at_the_end(source, target):
        if Path(source).name.startswith("new") and Path(target).name == ".deployed.json":
            raise OSError("no space left")
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_at_the_end)
    assert deploy(packages[1], folder) == 1
    assert contents(tmp_path) == before


class Inner(nn.Module):
    def forward(self, x):
        return torch.linalg.matrix_exp(x)


class NeedsAten(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        return self.inner(x).tanh()


def test_all_ops_that_need_aten_are_listed(tmp_path, capsys):
    path = tmp_path / "model.npu"
    npu.export(NeedsAten(), (torch.ones(2, 2),), path, options={"cpu_ops": ["aten.tanh"]})
    assert deploy(path, tmp_path / "app") == 1
    listed = [line.split() for line in capsys.readouterr().err.splitlines() if line[0] == " "]
    line = Inner.forward.__code__.co_firstlineno + 1
    assert [words[0] for words in listed] == ["aten.tanh.default", "aten.linalg_matrix_exp.default"]
    assert listed[1][1:4] == ["in", "inner", "at"]
    assert listed[1][4].endswith(f"test_command.py:{line}")
    assert not (tmp_path / "app").exists()


def test_other_refusals(packages, tmp_path, capsys):
    for message, *arguments in [
        ("Export the model again", Path(__file__).parents[1] / "fixtures/format1.npu", tmp_path),
        ("No such file", tmp_path / "missing.npu", tmp_path),
        ("not a folder", packages[0], packages[1]),
        ("bad name", packages[0], tmp_path, "--name", "a) b"),
    ]:
        assert deploy(*arguments) == 1
        assert message in capsys.readouterr().err
    assert not contents(tmp_path)
