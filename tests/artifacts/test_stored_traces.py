"""A warm start skips AOTAutograd, and each way in which that could give a stale answer."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_npu_backend as npu
from support import compiled, placed
from torch_npu_backend._compile import parts
from torch_npu_backend._frontend.stored import traces

# What a trace holds doesn't depend on where its ops run, and this builds nothing.
NO_PROGRAMS = {"min_region_size": 1000}


@pytest.fixture(autouse=True)
def own_entries(monkeypatch, request):
    monkeypatch.setenv("TORCH_NPU_BACKEND_CACHE_VERSION", request.node.name)
    with torch.no_grad():
        yield


def restart():
    torch.compiler.reset()
    counters.clear()


def traced():
    return counters["aot_autograd"]["total"]


def start(function, *calls, dynamic=None, **options):
    """Compiles afresh, checks results and inputs against eager, and counts the traces."""
    restart()
    fast = compiled(function, dynamic, **options)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        torch.manual_seed(0)
        got = fast(*ours), ours, torch.rand(1)
        torch.manual_seed(0)
        torch.testing.assert_close(got, (function(*theirs), theirs, torch.rand(1)))
    return traced()


def quick(function, *calls, **more):
    return start(function, *calls, **NO_PROGRAMS, **more)


def lasting_report():
    report = npu.report().to_dict()
    return {k: v for k, v in report.items() if k not in ("builds", "cache_hits", "compile_seconds")}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Embedding(9, 4), nn.Tanh()])
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls.add_(0)
        for layer in self.layers[:]:  # no path leads to these, so only their ids name them
            ids = layer(ids)
        return ids * torch.tensor([1.0, 2.0, 3.0, -0.0]) / ids.shape[0]


def test_a_warm_start_neither_traces_nor_lowers_and_reports_the_same(monkeypatch):
    calls, options = [(torch.arange(n),) for n in (3, 4)], {"cpu_modules": "layers.1"}
    assert start(Model(), *calls, dynamic=True, **options)
    cold = lasting_report()
    assert [(f["module"], f["source"][:21]) for f in cold["fallbacks"]] == [
        ("layers.1", "test_stored_traces.py")
    ]
    with monkeypatch.context() as patch:
        patch.delattr(traces, "read_graph")
        patch.delattr(parts, "lower_region")
        assert start(Model(), *calls, dynamic=True, **options) == 0
    assert lasting_report() == cold and npu.report().builds == 0

    # Other options take the stored graph, which must lower to the very same programs.
    assert start(Model(), *calls, dynamic=True, max_programs=5, **options) == 0
    assert lasting_report() == cold and npu.report().builds == 0

    # A bad index needs the graph after all, for eager's own error.
    restart()
    with pytest.raises(IndexError, match="out of range"):
        compiled(Model(), True, **options)(torch.tensor([0, 1, 9]))
    assert traced() == 0


def test_new_sizes_and_lost_programs_are_built_from_the_stored_graph(tmp_path):
    def function(x):
        return x.t() * 3

    assert start(function, (torch.randn(2, 3),), dynamic=True, cache_dir=tmp_path) == 1
    for path in tmp_path.rglob("*.npu"):
        if b"program.so" in path.read_bytes():
            path.unlink()
    calls = [(torch.randn(n, 3),) for n in (2, 5)]
    assert start(function, *calls, dynamic=True, cache_dir=tmp_path) == 0
    assert npu.report().builds == 2 and placed() == {"aicore": 1}


def test_a_line_or_a_module_that_has_moved_is_reported_where_it_is():
    x, model = torch.randn(3), nn.Sequential(nn.Identity(), nn.Tanh())
    functions = [
        lambda x: x.tanh(),
        lambda x: x.tanh(),
    ]
    for function in functions:
        quick(function, (x,))
        assert npu.report().fallbacks[0].source.endswith(f":{function.__code__.co_firstlineno}")
    for name in ("1", "0"):
        quick(model, (x,))
        assert npu.report().fallbacks[0].module == name
        model = nn.Sequential(*reversed(model))


def test_each_input_and_constant_is_in_the_key():
    def flat(x, scale):
        return 1 / (x.reshape(-1) * scale)

    x = torch.arange(1, 10).view(3, 3)
    variants = [(x, 0), (x, 0.0), (x, -0.0), (x, False), (x.t(), 0), (x.short(), 0), (x[1:], 0)]
    assert [quick(flat, args) for args in variants] == [1] * len(variants)
    assert [quick(flat, args) for args in variants[::3]] == [0] * 3


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_global_settings_are_in_the_key():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x) @ x + torch.ones(2, dtype=torch.int32) / 3

    args = (torch.randn(1, 1, 2, 2),)
    settings = [
        contextlib.nullcontext,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: default_dtype(torch.float64),
        torch.inference_mode,
        torch.enable_grad,
    ]
    for setting in settings:
        with setting():
            assert quick(attend, args) == 1
    with settings[1]():
        assert quick(attend, args) == 0


def test_sizes_that_tracing_equates_are_guarded_as_on_a_cold_start():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    def shape_guards(length, traces):
        restart()
        args = [torch.randn(1, 2, n, 4) for n in (3, length, length)]
        for x in args[1:]:
            torch._dynamo.maybe_mark_dynamic(x, 2)
        torch.testing.assert_close(compiled(attend, **NO_PROGRAMS)(*args), attend(*args))
        assert traced() == traces
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(attend.__code__)
        lines = str(entry.guard_manager).splitlines()
        return sorted(line.partition("#")[0].strip() for line in lines if "size()" in line)

    cold = shape_guards(5, traces=1)
    assert any("==" in guard for guard in cold)
    assert shape_guards(6, traces=0) == cold


def test_a_branch_that_only_tracing_takes_is_kept_for_each_side(monkeypatch):
    """A decomposition stands for any that looks at a size."""
    from torch_npu_backend._frontend.ops import foreach

    def tanh(x):
        return x * 0 + (1 if x.shape[0] > 4 else -1)

    monkeypatch.setattr(foreach, "decompositions", lambda: {torch.ops.aten.tanh.default: tanh})

    def function(x):
        return x.tanh()

    small, smaller, large = (torch.full((n,), -99.0 if n <= 4 else 99.0) for n in (4, 3, 7))
    assert quick(function, (small,), dynamic=True) == 1
    assert quick(function, (smaller,), (large,), dynamic=True) == 1  # a hit guards the second
    assert quick(function, (large,), (small,), dynamic=True) == 0


def test_floats_that_tracing_fixes_are_fixed_again():
    def function(x, scale, slope):
        return F.leaky_relu(x * scale, slope)

    x = torch.randn(4)
    assert quick(function, (x, 2.0, 0.5), dynamic=True) == 2  # Dynamo starts again once
    assert quick(function, (x, 3.0, 0.5), dynamic=True) == 0
    assert quick(function, (x, 3.0, 0.5), (x, 3.0, 0.25), dynamic=True) >= 1


def test_inputs_that_share_memory():
    def function(a, b):
        a.add_(1)
        return a + b

    assert [quick(function, (torch.ones(4), torch.ones(4))) for _ in range(2)] == [1, 0]
    for first_apart in (False, True):
        restart()
        fast, base = compiled(function, **NO_PROGRAMS), torch.ones(4)
        if first_apart:
            fast(torch.ones(4), torch.ones(4))
        with pytest.warns(match="overlaps") if first_apart else contextlib.nullcontext():
            assert fast(base, base.detach()).tolist() == [4] * 4
        assert traced() == (not first_apart)


def test_what_the_wrappers_did_is_still_done():
    def function(state, x):
        state.mul_(2)
        torch.rand(3)  # a draw that nothing uses
        return state, x[1:], x + 1

    for expected in (1, 0):
        assert quick(function, (torch.ones(3), torch.ones(5)), dynamic=True) == expected
        fast = compiled(function, True, **NO_PROGRAMS)
        state, x = torch.ones(3), torch.ones(5)
        with torch.enable_grad():
            saved = (state * torch.ones(3, requires_grad=True)).sum()
        same, view, new = fast(state, x)
        assert same is state and view._base is x and traced() == expected
        assert new._dynamo_propagated_dynamic_indices == {0}
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            saved.backward()


def test_an_input_whose_layout_changes():
    def function(x):
        return x.contiguous().squeeze_() * 2

    assert [quick(function, (torch.ones(shape),)) for shape in ((3,), (1, 3))] == [1, 1]


def test_python_that_dynamo_does_not_read_is_traced_each_time(monkeypatch):
    factor = [2]
    with torch.library._scoped_library("stale", "FRAGMENT") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * factor[0], "CompositeImplicitAutograd")

        @torch.compiler.allow_in_graph
        def opaque(x):
            return x * factor[0]

        for function in (lambda x: torch.ops.stale.scale(x), lambda x: opaque(x)):
            for factor[0] in (2, 3):
                assert quick(function, (torch.ones(2),)) == 1

    def function(x):
        return F.relu(x)

    assert [quick(function, (torch.ones(2),)) for _ in range(2)] == [1, 0]
    with monkeypatch.context() as patch:
        patch.setattr(torch, "relu", lambda x: x * 5)  # which F.relu calls
        assert quick(function, (torch.ones(2),)) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_replaced_composite_kernel_is_traced():
    def function(x):
        return torch.ops.aten.ravel(x) + 1

    assert quick(function, (torch.ones(2),)) == 1
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("ravel", lambda x: x * 7, "CompositeImplicitAutograd")
        assert quick(function, (torch.ones(2),)) == 1


def test_subclasses_and_gradients_are_traced_each_time():
    from torch.testing._internal.two_tensor import TwoTensor

    def double(x):
        return x * 2

    x = torch.ones(2)
    assert quick(double, (x,)) == 1
    for _ in range(2):
        restart()
        assert compiled(double, **NO_PROGRAMS)(TwoTensor(x, x * 3)).b.tolist() == [6, 6]
        with torch.enable_grad():
            assert compiled(double, **NO_PROGRAMS)(x.clone().requires_grad_()).grad_fn
        assert traced() == 2


def test_options_and_custom_kernels_change_the_plan(monkeypatch):
    from torch_npu_backend._frontend.ops import custom

    def function(x):
        return x.trace()

    args = (torch.eye(2),)
    assert start(function, args, cpu_ops="trace") == 1 and placed() == {"cpu": 1}
    with pytest.raises(npu.UnsupportedError, match="fallback=False"):
        start(function, args, cpu_ops="trace", fallback=False)
    assert start(function, args) == 0 and "cpu" not in placed()
    monkeypatch.setitem(custom.KERNELS, torch.ops.aten.trace.default, None)  # to undo the next
    source = """#include <ATen/dlpack.h>
        extern "C" int two(const DLTensor*, DLTensor* out) { *(float*)out->data = 2; return 0; }"""
    npu.custom_kernel("aten::trace", symbol="two", source=source)
    assert start(function, args) == 0 and placed() == {"custom": 1}


def test_what_turns_stored_traces_off(tmp_path):
    def function(x):
        return x + 1

    args = (torch.ones(2),)
    assert [quick(function, args), quick(function, args)] == [1, 0]
    assert quick(function, args, cache_version="another") == 1
    assert quick(function, args, cache_dir=None) == 1
    assert quick(function, args, dump_dir=tmp_path) == 1
    with torch.compiler.config.patch(force_disable_caches=True):
        assert quick(function, args) == 1
