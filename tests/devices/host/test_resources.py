"""Memory and loaded libraries are given back."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from support import compiled, placed
from torch_npu_backend._devices.host import arenas

MAPS = Path("/proc/self/maps")
on_linux = pytest.mark.skipif(not MAPS.exists(), reason="reads /proc")


def loaded_programs():
    gc.collect()
    lines = MAPS.read_text().splitlines()
    return {line.split("/")[-1] for line in lines if line.split("/")[-1].startswith("npu-")}


@on_linux
def test_reset_and_deletion_release_the_library_and_the_weights():
    before = loaded_programs()
    model = torch.nn.LayerNorm(8)
    weight, fast = weakref.ref(model.weight), compiled(model)
    with torch.no_grad():
        fast(torch.randn(2, 8))
    assert len(loaded_programs() - before) == 1
    del model, fast
    torch.compiler.reset()
    assert not loaded_programs() - before
    assert weight() is None


@on_linux
def test_programs_beyond_max_programs_are_unloaded():
    before = loaded_programs()
    fast = compiled(lambda x: x * 2, dynamic=True, shapes="strict", max_programs=1)
    for size in (5, 6, 7):
        fast(torch.randn(size))
    assert len(loaded_programs() - before) == 1


def test_calls_share_an_arena_and_reset_releases_it():
    fast, x = compiled(lambda x: x * 2), torch.randn(5)
    arenas.release()
    for _ in range(3):
        fast(x)
    (arena,) = map(weakref.ref, arenas._idle)
    torch.compiler.reset()
    gc.collect()
    assert arena() is None


def test_a_call_keeps_neither_its_input_nor_its_output():
    fast = compiled(lambda x: x * 2)
    fast(torch.randn(5))
    x = torch.randn(5)
    references = weakref.ref(x), weakref.ref(fast(x))
    del x
    assert [reference() for reference in references] == [None, None]
    assert placed() == {"aicore": 1}


def test_opening_the_device_imports_none_of_its_code_generation():
    code = "import sys, torch_npu_backend._devices.host.device; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    modules = run.stdout.split()
    assert "torch_npu_backend._devices.host.executable" in modules
    compiler = ("npu_codegen.passes.lower", "npu_codegen.program", "npu_codegen.targets.host")
    assert not [name for name in modules if name.startswith(compiler)]
