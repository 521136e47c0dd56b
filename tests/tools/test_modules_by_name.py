"""Modules are known by their names in `named_modules()`, to the tools and to `cpu_modules`."""

import pytest
import torch
from torch import nn

import torch_npu_backend as npu
from hexagon_support import assert_near, on_npu
from support import compiled

X = torch.randn(4, 8)


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.up, self.down, self.breaks = nn.Linear(8, 8), nn.Linear(8, 8), breaks

    def forward(self, x):
        y = self.up(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return x + self.down(y)


class Model(nn.Module):
    def __init__(self, count=2, breaks=False):
        super().__init__()
        self.layers = nn.ModuleList(Block(breaks) for _ in range(count))

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = layer(x)
        return x


def on_cpu():
    assert {f.reason for f in npu.report().fallbacks} <= {"its module is listed in cpu_modules"}
    return sorted({fallback.module for fallback in npu.report().fallbacks})


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("breaks", [False, True])
def test_cpu_modules_moves_just_what_it_names_even_with_a_warm_cache(breaks):
    model = Model(breaks=breaks)
    for patterns, modules in [
        (None, []),
        (" Layers[1] ", ["layers.1", "layers.1.down", "layers.1.up"]),
        (["*.down"], ["layers.0.down", "layers.1.down"]),
    ]:
        torch.compiler.reset()
        fast = torch.compile(model, backend="npu", options={"cpu_modules": patterns})
        torch.testing.assert_close(fast(X), model(X))
        assert on_cpu() == modules
        assert npu.report().ops["aicore"] and npu.report().ops["cpu"] == len(modules)


@pytest.mark.parametrize("how", ["forward", "wrapped", "in place", "function", "sequential"])
def test_names_hold_however_the_model_is_compiled(how):
    model, options = Model(), {"cpu_modules": "layers.0.up"}
    fast, name = model, "layers.0.up"
    if how == "forward":
        fast = compiled(model.forward, **options)
    elif how == "wrapped":
        fast = compiled(torch.no_grad()(model.forward), **options)
    elif how == "in place":
        model.compile(backend="npu", options=options)
    elif how == "function":
        fast, name = compiled(lambda x: model(x), **options), "model.layers.0.up"
    else:
        fast = compiled(nn.Sequential(model), cpu_modules=(name := "0.layers.0.up"))
    fast(X)
    assert on_cpu() == [name]


def test_a_module_from_outside_the_model_counts_as_its_caller():
    outside = nn.Tanh()

    class Calling(nn.Module):
        def forward(self, x):
            return outside(x)

    compiled(nn.Sequential(Calling()), cpu_modules="0")(X)
    assert on_cpu() == ["0"]


def test_cpu_modules_in_an_export(tmp_path):
    model = Model()
    path = npu.export(model, (X,), tmp_path / "m.npu", options={"cpu_modules": ["layers.1.up"]})
    torch.compiler.reset()
    torch.testing.assert_close(npu.load(path)(X), model(X))
    assert on_cpu() == ["layers.1.up"]
    with pytest.raises(npu.OptionError, match="no layer 'head' for cpu_modules"):
        npu.export(model, (X,), path, options={"cpu_modules": ["head"]})


def test_cpu_modules_in_training():
    model = Block()
    with torch.enable_grad():
        compiled(model, cpu_modules="down")(X).sum().backward()
    assert on_cpu() == ["down"]
    assert "aten.mm.default" in {fallback.op for fallback in npu.report().fallbacks}


def test_a_pattern_that_matches_nothing_is_noticed():
    model = Model()
    with pytest.raises(npu.OptionError, match=r"no layer 'up' for cpu_modules.*'\*\.up'"):
        compiled(model, cpu_modules="up")(X)
    with pytest.raises(npu.OptionError, match="names from named_modules"):
        compiled(model, cpu_modules=[model.layers])(X)
    with pytest.warns(UserWarning, match="'head', which matches no module"):
        compiled(lambda x: model(x), cpu_modules="head")(X)


def test_equal_regions_share_a_program_and_keep_their_names():
    fast = compiled(Model(3), cpu_modules="*.down")
    fast(X)
    with npu.profile() as profile:
        fast(X)
    tasks = [task for task in profile.to_dict()["tasks"] if task["name"].startswith("matmul")]
    ups = [f"layers.{n}.up" for n in range(3)]
    assert [task["module"] for task in tasks] == ups
    assert "layers.*.up" in profile.table()
    assert set(ups) <= {module for kernel in npu.report().kernels for module in kernel["modules"]}


def test_the_advice_of_compare_mends_the_model():
    class Spiky(nn.Module):
        def forward(self, x):
            return (x * 50_000).sub(1) / 50_000

    model = nn.Sequential(nn.Linear(8, 8), Spiky(), nn.Linear(8, 8))
    comparison = npu.compare(model, 8 * X, options={"device": "hexagon"})
    before, first = comparison.ops[0], comparison.first_mismatch
    exact = model[0](8 * X)
    assert before.eager_range == (exact.min().item(), exact.max().item())
    assert before.device_range == pytest.approx(before.eager_range, rel=5e-3)
    assert 55 < before.snr_db < 80 and first.snr_db < 20  # float16 has 11 bits
    assert first.eager_range[1] > 65504 and first.device_range != first.eager_range
    assert "cpu_modules=['1']" in str(comparison)
    assert_near(on_npu(model, cpu_modules=["1"])(8 * X), model(8 * X))
    assert (on_cpu(), npu.report().regions, npu.report().taken_over) == (["1"], 2, 0)


def test_the_report_of_a_large_model_fits_a_screen():
    compiled(Model(20), cpu_modules="layers.*7.up")(X)
    report = npu.report()
    lines = str(report).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 100
    assert any(line.split() == ["layers.*.up", "18", "2"] for line in lines)
    assert any(line.split() == ["addmm", "38", "2"] for line in lines)
    assert sum(row["count"] for row in report.to_dict()["modules"]) == sum(report.ops.values())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.act = nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU()

    def forward(self, x):
        x = self.first(x)
        return torch.cond(x.sum() > 0, lambda x: self.act(self.inner(x)), torch.neg, (x,))


def test_a_package_refuses_a_listed_module_inside_control_flow(tmp_path):
    def exported(name):
        return npu.export(model, (X,), tmp_path / "m.npu", options={"cpu_modules": [name]})

    model = Branching()
    for name in ("inner", "act"):
        with pytest.raises(npu.UnsupportedError, match=f"'{name}', which is called inside"):
            exported(name)
    torch.testing.assert_close(npu.load(exported("first"))(X), model(X))
    assert {fallback.module for fallback in npu.report().fallbacks} == {"first"}
