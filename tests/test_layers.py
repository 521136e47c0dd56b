"""Imports go only down these lists, so that neither package has a cycle between its parts."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import npu_codegen
import torch_npu_backend
from torch_npu_backend._base import registry, torch_private

LAYERS = {
    torch_npu_backend: ["_api", "_deploy", "_compile", "_frontend", "_run", "_devices", "_base"],
    npu_codegen: ["targets", "formats", "program", "passes", "analysis", "ir"],
}


def folder_of(package):
    return Path(package.__file__).parent


def imports_under(folder):
    """Those inside functions, and for type checking, too."""
    found = set()
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import, which this test can't follow"
                found |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert found
    return found


def test_the_compiler_never_imports_torch():
    assert not [name for name in imports_under(folder_of(npu_codegen)) if name.startswith("torch")]


@pytest.mark.parametrize("package", LAYERS, ids=lambda package: package.__name__)
def test_a_layer_imports_none_above_it(package):
    root, layers = folder_of(package), LAYERS[package]
    assert {path.parent.name for path in root.glob("*/__init__.py")} == set(layers)
    for position, layer in enumerate(layers):
        above = tuple(f"{package.__name__}.{name}" for name in layers[:position])
        assert not [name for name in imports_under(root / layer) if name.startswith(above)], layer


@pytest.mark.parametrize(
    ("package", "layer"), [(torch_npu_backend, "_devices"), (npu_codegen, "targets")]
)
def test_no_device_imports_another(package, layer):
    folders = [path.parent for path in (folder_of(package) / layer).glob("*/__init__.py")]
    assert len(folders) >= 3
    for folder in folders:
        others = [other.name for other in folders if other != folder]
        for name in imports_under(folder):
            parent, _, rest = name.partition(".")[2].partition(".")
            assert parent not in ("_devices", "targets") or rest.partition(".")[0] not in others


def test_shared_code_names_no_npu():
    """Except for the registry, the advice on a misspelled device, and the first format."""
    npus = "|".join(registry.BUILT_IN.keys() - {registry.DEFAULT})
    naming = re.compile(f"^(from|import) .*\\b({npus})\\b|[\"']({npus})[\"']", re.MULTILINE)
    paths = (path for package in LAYERS for path in folder_of(package).rglob("*.py"))
    found = {
        path.name
        for path in paths
        if not {path.parent.name, path.parents[1].name} & registry.BUILT_IN.keys()
        and naming.search(path.read_text(encoding="utf-8"))
    }
    assert found == {"registry.py", "options.py", "migration.py"}


def test_an_npu_imports_no_compiler_until_it_builds():
    """These are all that opening one, and loading a program, takes from `npu_codegen`."""
    code = """
import sys
import torch_npu_backend._devices.ascend.device, torch_npu_backend._devices.hexagon.device
import torch_npu_backend._devices.harmony.device
print(*(name for name in sys.modules if name.startswith("npu_codegen.")))
"""
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    outside_ir = {name.rpartition(".")[2] for name in names if name.split(".")[1] != "ir"}
    assert "checks" in outside_ir
    assert outside_ir <= {
        "errors",
        "targets",
        "hexagon",
        "ascend",
        "harmony",
        "target",
        "checks",
        "half",
        "form",
    }


def test_pytorchs_private_names_are_in_one_file_and_all_exist():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|^ *from torch[.\w]* import _", re.MULTILINE)
    for path in folder_of(torch_npu_backend).rglob("*.py"):
        text = re.sub(r"torch\.ops\.\S+", "", path.read_text(encoding="utf-8"))
        found = private.search(text.replace("torch_npu_backend", ""))
        assert not found or path.name == "torch_private.py", f"{path}: {found[0]}"
    assert all(hasattr(torch_private, name) for name in torch_private.PLACES)
