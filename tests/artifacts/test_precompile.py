"""PyTorch's own ways to skip Dynamo, and to carry a cache to another machine."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.precompile_context import PrecompileContext
from torch._dynamo.utils import counters
from torch.compiler._cache import CacheArtifactManager

import torch_npu_backend as npu
from support import compiled, placed
from torch_npu_backend._base import keys

SCRIPT = """
import torch, torch_npu_backend as npu
from torch._dynamo.utils import counters

torch._dynamo.config.caching_precompile = True

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleList([torch.nn.Tanh()])

    def forward(self, x):
        for part in self.parts[:]:
            x = part(x)
        return x * 2

@torch.no_grad()
def run(**options):
    torch.compiler.reset()
    model = Model()
    fast = torch.compile(model, backend="npu", dynamic=True, options=options)
    for x in (torch.randn(3), torch.randn(5)):
        torch.testing.assert_close(fast(x), model(x))
    report = npu.report()
    return [counters["stats"]["unique_graphs"], report.builds, report.ops["aicore"]], report.modules
"""


@pytest.fixture(autouse=True)
def precompiling(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "pytorch"))
    counters.clear()
    config = torch._dynamo.config.patch(enable_aot_compile=True, caching_precompile=False)
    with config, CacheArtifactManager.with_fresh_cache(), torch.no_grad():
        yield
    torch._dynamo.config.caching_precompile = False
    PrecompileContext.clear()


def test_saved_artifacts_skip_dynamo_in_a_process_with_empty_caches(tmp_path, monkeypatch):
    (tmp_path / "carried_model.py").write_text(SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    import carried_model

    counts, modules = carried_model.run()
    assert counts[::2] == [1, 2] and modules[0]["module"] == "parts.0"
    (tmp_path / "saved").write_bytes(torch.compiler.save_cache_artifacts()[0])

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "pytorch2"))
    monkeypatch.setenv("TORCH_NPU_BACKEND_CACHE_DIR", str(tmp_path / "ours2"))
    main = "import carried_model as m, pathlib, torch\n"
    main += "torch.compiler.load_cache_artifacts(pathlib.Path('saved').read_bytes())\n"
    main += "print(m.run(), m.run(min_region_size=9)[0])"
    done = subprocess.run(
        [sys.executable, "-c", main], capture_output=True, text=True, cwd=tmp_path
    )
    # PyTorch ignores the options when it finds its entry, and the second run's still apply.
    assert done.stdout.strip() == f"{([0, 0, 2], modules)} [0, 0, 0]", done.stderr[-2000:]


def step(state, x):
    state.add_(x.sum())
    return x * state


def saved(function, path, *args, **options):
    made = compiled(function, True, **options).aot_compile((args, {}))
    made.save_compiled_function(str(path))
    return made


def loaded(path):
    torch.compiler.reset()
    counters.clear()
    with path.open("rb") as file:
        return torch.compiler.load_compiled_function(file)


def test_aot_compile_needs_no_cache(tmp_path):
    options = {"cache_dir": None, "cpu_ops": [torch.ops.aten.sum], "min_region_size": 2}
    options["dump_dir"] = tmp_path / "dump"
    made = saved(step, tmp_path / "step", torch.zeros(1), torch.ones(3), **options)
    for function in (made, loaded(tmp_path / "step")):
        state = torch.ones(1)
        assert function(state, torch.ones(4)).tolist() == [5] * 4 and state.item() == 5
    assert not counters["aot_autograd"] and set(placed()) == {"aicore", "cpu"}
    assert {fallback.source[:18] for fallback in npu.report().fallbacks} == {"test_precompile.py"}
    assert ["aten.sum" in path.read_text() for path in tmp_path.rglob("*aten.txt")] == [True] * 2

    x = torch.ones(4)
    with pytest.raises(npu.UnsupportedError, match="overlaps"), pytest.warns(match="overlaps"):
        function(x[:1].detach(), x)
    assert x.tolist() == [1] * 4


def test_a_function_from_another_version_is_refused(tmp_path, monkeypatch):
    saved(step, tmp_path / "step", torch.zeros(1), torch.ones(3))
    monkeypatch.setattr(keys, "_own_source", lambda: "another")
    with pytest.raises(npu.PackageError, match="another version"):
        loaded(tmp_path / "step")


def test_an_entry_from_another_version_is_a_miss(monkeypatch):
    torch._dynamo.config.caching_precompile = True
    for version, graphs in (("one", 1), ("two", 1), ("two", 0)):
        monkeypatch.setattr(keys, "_own_source", lambda version=version: version)
        torch.compiler.reset()
        counters.clear()
        assert compiled(triple, min_region_size=9)(torch.ones(2)).tolist() == [3, 3]
        assert counters["stats"]["unique_graphs"] == graphs
        torch.compiler.save_cache_artifacts()


def test_training_runs_but_is_not_saved(tmp_path):
    x = nn.Parameter(torch.ones(3))
    with torch.enable_grad(), pytest.raises(npu.UnsupportedError, match="no_grad"):
        saved(step, tmp_path / "step", torch.zeros(1), x)
    torch._dynamo.config.caching_precompile = True
    with torch.enable_grad(), pytest.warns(match="can't be precompiled, since it needs gradients"):
        compiled(square, min_region_size=9)(x).sum().backward()
    assert x.grad.tolist() == [2] * 3


def triple(x):
    return x * 3


def square(x):
    return x * x
