import pytest
import torch
import torch.nn.functional as F

import torch_npu_backend as npu
from support import assert_like_eager, compiled, placed

MIXED = ("aicore", "cpu")
TANH_ON_CPU = {"cpu_ops": "tanh"}


@torch.library.custom_op("partition_test::transposed_memory", mutates_args=())
def transposed_memory(x: torch.Tensor) -> torch.Tensor:
    return (x + 1).t().contiguous().t()


@torch.library.custom_op("partition_test::too_short", mutates_args=())
def too_short(x: torch.Tensor) -> torch.Tensor:
    return x[:1].clone()


@torch.library.custom_op("partition_test::increment", mutates_args=("x",))
def increment(x: torch.Tensor) -> None:
    x += 1


transposed_memory.register_fake(torch.empty_like)
too_short.register_fake(torch.empty_like)


def test_parallel_branches_share_regions():
    def branches(x):
        return sum((x * scale).tanh() + scale for scale in range(2, 8))

    assert_like_eager(branches, torch.randn(5), on=MIXED, options=TANH_ON_CPU)
    assert (npu.report().regions, placed()["cpu"]) == (2, 6)


def test_a_path_around_a_fallback_makes_no_cycle():
    def diamond(x):
        first = x * 2
        return first.tanh() + first

    assert_like_eager(diamond, torch.randn(5), on=MIXED, options=TANH_ON_CPU)
    assert npu.report().regions == 2


def test_fallbacks_at_either_end_do_not_split_a_region():
    def ends(x, y):
        return ((x * 2) + y.tanh()).tanh()

    assert_like_eager(ends, torch.randn(5), torch.randn(5), on=MIXED, options=TANH_ON_CPU)
    assert npu.report().regions == 1


def test_equal_regions_share_one_program():
    def layers(x):
        for _ in range(4):
            x = (x * 2).tanh()
        return x

    assert_like_eager(layers, torch.randn(5), on=MIXED, options={**TANH_ON_CPU, "cache_dir": None})
    assert (npu.report().regions, npu.report().builds) == (4, 1)


def test_small_regions_stay_on_the_cpu():
    def model(x):
        values, indices = x.t().max(0)
        return (values.tanh() * 2 + indices).relu()

    options = {**TANH_ON_CPU, "min_region_size": 3}
    assert_like_eager(model, torch.randn(3, 4), on=MIXED, options=options)
    assert (npu.report().regions, placed()) == (1, {"aicore": 3, "cpu": 2})
    reasons = {fallback.op: fallback.reason for fallback in npu.report().fallbacks}
    assert "min_region_size=3" in reasons["aten.max.dim"]


def test_without_fallback_the_error_names_op_line_and_reason():
    def model(x):
        return transposed_memory(x) * 2

    with pytest.raises(npu.UnsupportedError) as caught:
        compiled(model, fallback=False)(torch.randn(2, 2))
    line = model.__code__.co_firstlineno + 1
    assert f"transposed_memory.default at test_partition.py:{line}: it is not an ATen op" in str(
        caught.value
    )


def test_the_source_of_a_torch_module_is_the_users_line():
    def model(x, layer):
        return layer(x)

    assert_like_eager(model, torch.randn(3), torch.nn.Tanh(), on=("cpu",), options=TANH_ON_CPU)
    (fallback,) = npu.report().fallbacks
    assert fallback.source == f"test_partition.py:{model.__code__.co_firstlineno + 1}"


def test_meta_tensors_fall_back():
    result = compiled(lambda x: (x * 2).sum(0))(torch.empty(3, 4, device="meta"))
    assert (result.device.type, result.shape) == ("meta", (4,))
    assert placed() == {"cpu": 2}
    assert all("meta device" in fallback.reason for fallback in npu.report().fallbacks)


def test_an_unknown_dtype_falls_back():
    assert_like_eager(lambda x: x.to(torch.float8_e4m3fn).float() * 2, torch.randn(8), on=MIXED)
    assert {f.reason for f in npu.report().fallbacks} == {"torch.float8_e4m3fn is not supported"}


def test_lazily_conjugated_and_negated_values_are_not_read_from_memory():
    def model(z):
        return z.real + z.imag

    z = torch.randn(8, dtype=torch.complex64).conj()
    torch.testing.assert_close(compiled(model)(z), model(z))
    torch.testing.assert_close(compiled(lambda x: x * 2)(z.imag), z.imag * 2)
    assert "aicore" in placed()


@pytest.mark.parametrize(
    "function",
    [lambda x: x, lambda x: x.t()[1:, None], lambda x: x.chunk(2), lambda x: x.view(-1).detach()],
    ids=["identity", "view", "views", "detach"],
)
def test_nothing_to_do_builds_nothing(function):
    assert_like_eager(function, torch.randn(2, 3), on=(), options={"fallback": False})
    report = npu.report()
    assert (report.regions, report.builds, report.cache_hits) == (0, 0, 0)


def test_empty_results_build_nothing():
    assert_like_eager(lambda x: x.exp() + 1, torch.randn(0, 3))
    assert (npu.report().builds, npu.report().cache_hits) == (0, 0)


def test_a_custom_op_whose_strides_differ_from_its_fake():
    x = torch.randn(3, 4)
    torch.testing.assert_close(compiled(lambda x: transposed_memory(x)[1:] * 2)(x), (x[1:] + 1) * 2)
    assert placed() == {"aicore": 1, "cpu": 1}


def test_a_custom_op_whose_shape_differs_from_its_fake_is_never_read():
    with pytest.raises(npu.NpuError, match=r"too_short.*fake implementation"):
        compiled(lambda x: too_short(x) * 2)(torch.randn(1000))


def test_a_custom_op_that_writes_runs_between_its_neighbours():
    def model(x):
        y = x * 2
        before = y + 1
        increment(y)
        return before, y * 3

    assert_like_eager(model, torch.randn(5), on=MIXED)


def draws_across_stages(x):
    late = torch.rand_like((x * 2).tanh())
    return late, torch.randn(3), torch.rand(3), torch.randn(3)


def draws_in_another_layout(x):
    square = (x[:, None] + x).t()
    return torch.rand_like(square), F.dropout(square, 0.5), torch.bernoulli(square.sigmoid())


@pytest.mark.parametrize("function", [draws_across_stages, draws_in_another_layout])
def test_random_ops_draw_in_eagers_order(function):
    x, fast = torch.randn(3), compiled(function, cpu_ops="tanh randn")
    results = []
    for run in (function, fast):
        torch.manual_seed(5)
        results.append((run(x), torch.rand(2)))
    torch.testing.assert_close(results[1], results[0])
    assert "aicpu" in placed()
