"""The direction of imports."""

import ast
from pathlib import Path

import pytest

import npu_codegen

ROOT = Path(npu_codegen.__file__).parent
LAYERS = ["ir", "passes", "analysis", "program", "render"]


def imports_under(folder):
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
    assert not [name for name in imports_under(ROOT) if name.startswith("torch")]


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_no_later_one(layer):
    later = tuple(f"npu_codegen.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    assert not [name for name in imports_under(ROOT / layer) if name.startswith(later)]
