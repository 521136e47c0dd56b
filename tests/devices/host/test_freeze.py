"""What `freeze=True` prepares gives eager's results, and never goes stale."""

import copy
import ctypes
import gc
import io
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_npu_backend as npu
from support import assert_like_eager, compiled, placed
from torch_npu_backend._base import watcher
from torch_npu_backend._devices.host import frozen

FREEZE = {"freeze": True}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def launches():
    counts = {}
    for kernel in npu.report().kernels:
        name = kernel["name"].rpartition("_")[0]
        counts[name] = counts.get(name, 0) + kernel["launches"]
    return counts


def normalised(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 40, 3, 2), normalised(40), nn.ReLU()
        )
        self.wide = nn.Sequential(nn.Conv2d(40, 40, 3, padding=1), normalised(40))
        self.depthwise = nn.Conv2d(40, 40, 5, padding=2, groups=40)
        self.mix = nn.Conv2d(80, 18, 1)

    def forward(self, image):
        x = functional.max_pool2d(self.stem(image), 3, 1, 1)
        joined = torch.cat([self.wide(x) + x, self.depthwise(x).relu()], 1)
        return self.mix(functional.avg_pool2d(joined, 2))


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(24, 40), nn.Linear(24, 8, bias=False)
        self.value = nn.Linear(24, 17)
        self.table = nn.Parameter(torch.randn(17))

    def forward(self, x):
        return self.query(x).tanh(), self.key(x), self.value(x) * self.table.exp().cumsum(0)


def test_convolutions_are_folded_and_stay_channels_last(tmp_path):
    options = FREEZE | {"dump_dir": tmp_path}
    assert_like_eager(Vision().eval(), torch.randn(2, 3, 32, 28), options=options)
    # The loops join the two branches, and put the result's channels first.
    assert launches() == {"direct_product": 2, "packed_product": 1, "channelwise": 3, "loops": 2}
    assert any("packed_winograd(" in path.read_text() for path in tmp_path.rglob("*.cpp"))


def test_values_that_are_not_finite_spread_as_in_eager():
    model, image = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 16, 16)
    image[0, 3, 5, 5], image[0, 7, 12, 1] = math.inf, math.nan
    got = assert_like_eager(model, image, options=FREEZE)
    assert got.isinf().sum() == got.isnan().sum() == 9 * 32


def test_depthwise_models_go_channels_last_with_weights_in_place():
    model, image = Vision().eval(), torch.randn(1, 3, 20, 20)
    fast = compiled(model)
    torch.testing.assert_close(fast(image), model(image))
    assert "channelwise" in launches()
    for weight in model.parameters():
        weight.data.mul_(0.5)
    torch.testing.assert_close(fast(image), model(image))


def test_filters_whose_sizes_change_meet_images_with_their_channels_last():
    def convolve(x, filters):
        return functional.conv2d(x, filters, padding=1)

    fast = compiled(convolve, dynamic=True)
    for channels, count in [(16, 20), (24, 18), (7, 41)]:
        x = torch.randn(1, channels, 34, 35).to(memory_format=torch.channels_last)
        filters = torch.randn(count, channels, 3, 3) / channels
        torch.testing.assert_close(fast(x, filters), convolve(x, filters))
        assert set(placed()) == {"aicore"}


def test_grouped_convolutions_are_packed_and_keep_their_groups_apart():
    model = nn.Sequential(
        nn.Conv1d(8, 48, 3, 2, padding=4, dilation=2, groups=2), nn.Conv1d(48, 20, 3, groups=4)
    )
    x = torch.randn(2, 8, 70)
    x[0, 1, 30] = math.nan
    got = assert_like_eager(model, x, options=FREEZE)
    assert got[0, :10].isnan().any() and got[0, 10:].isfinite().all()
    assert launches() == {"direct_product": 2, "loops": 1}


def test_groups_use_winograds_method_on_rows_that_are_spread_out(tmp_path):
    first, depthwise = nn.Conv2d(4, 128, 1), nn.Conv2d(128, 128, 3, padding=1, groups=128)
    grouped, image = nn.Conv2d(128, 96, 3, padding=1, groups=4), torch.randn(1, 4, 16, 15)
    with torch.no_grad():
        depthwise.bias[40] = math.inf  # this group is computed again, the plain way

    def model(image):
        x = first(image)
        return (
            grouped(functional.gelu(depthwise(x)).clamp(min=0) + x)[:, :, 1:-1, 1:-1]
            + x[:, 32:, 2:, 2:]
        )

    got = assert_like_eager(model, image, options=FREEZE | {"dump_dir": tmp_path})
    assert got.isfinite().all((0, 2, 3)).tolist() == [True] * 24 + [False] * 24 + [True] * 48
    code = "".join(path.read_text() for path in tmp_path.rglob("*.cpp"))
    assert "packed_winograd(context, image, 4," in code
    assert code.count(f"{{{15 * 144}, 144}}") == 2  # the strides of both images


def test_groups_too_narrow_for_a_vector_keep_their_layout():
    model = nn.Sequential(nn.Conv1d(8, 32, 3), nn.Conv1d(32, 32, 3, groups=16))
    assert_like_eager(model, torch.randn(2, 8, 30), options=FREEZE)
    assert launches() == {"convolution": 2}


def test_common_epilogues_need_no_generated_loop_and_round_as_one(tmp_path):
    layer, x, skip = nn.Linear(1, 37), torch.randn(13, 1), torch.randn(13, 40)[:, 2:39]
    x[3], x[4], skip[5, 1] = math.nan, -math.inf, math.inf

    def finished(x, skip):
        return functional.relu6(skip + (x @ layer.weight.T + layer.bias))

    got = compiled(finished, freeze=True, dump_dir=tmp_path)(x, skip)
    torch.testing.assert_close(got, finished(x, skip), rtol=0, atol=0, equal_nan=True)
    assert launches() == {"packed_product": 1}
    assert any("finishing(" in path.read_text() for path in tmp_path.rglob("*.cpp"))


@pytest.mark.parametrize("rows", [5, 70])
def test_what_depends_only_on_weights_runs_ahead_of_the_calls(rows):
    on = ("aicore", "aicpu")
    assert_like_eager(Projections(), torch.randn(rows, 24), on=on, options=FREEZE)
    assert launches()["packed_product"] == 3
    assert "library" not in launches()  # the cumsum ran once, ahead of the calls


def test_symbolic_sizes_share_the_packed_weights():
    model = nn.Sequential(nn.Conv1d(20, 24, 3, 2), nn.GELU(), nn.Conv1d(24, 8, 1))
    fast, counts = compiled(model, dynamic=True, freeze=True), set()
    for length in (9, 40, 23):
        x = torch.randn(2, 20, length)
        torch.testing.assert_close(fast(x), model(x))
        counts.add(len(frozen._shared))
    assert counts == {2}
    assert npu.report().builds == 2
    assert set(launches()) == {"direct_product", "packed_product", "loops"}


def fused_step(model):
    model.weight.grad = torch.zeros_like(model.weight)
    model.weight.grad[-1] = 1
    torch.optim.SGD([model.weight], lr=0.1, fused=True).step()


CHANGES = {
    "in place": lambda model: model.weight[-1].mul_(2),
    "state": lambda model: model.load_state_dict(nn.Linear(6, 9).state_dict()),
    "data": lambda model: setattr(model.weight, "data", torch.randn(9, 6)),
    "parameter": lambda model: setattr(model, "weight", nn.Parameter(torch.randn(9, 6))),
    "fused optimizer": fused_step,
    "through data": lambda model: model.weight.data[-1].mul_(2),
    "through numpy": lambda model: model.weight.detach().numpy()[-1].fill(torch.rand(()).item()),
    "by another graph": lambda model: compiled(lambda w: w[-1].mul_(2))(model.weight.data),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_packed_again_without_a_build(change):
    model, x = nn.Linear(6, 9), torch.randn(3, 6)
    fast = compiled(model, freeze=True)
    for _ in range(5):
        torch.testing.assert_close(fast(x), model(x))
        CHANGES[change](model)
    assert launches()["packed_product"] == 1
    assert npu.report().builds <= 1 + (change == "by another graph")


def test_refresh_weights_reads_a_write_through_an_address_that_was_kept():
    model, x = nn.Linear(6, 9), torch.randn(3, 6)
    fast, address = compiled(model, freeze=True), model.weight.data_ptr()
    fast(x)
    ctypes.memset(address, 0, model.weight.nbytes)
    npu.refresh_weights()
    torch.testing.assert_close(fast(x), model.bias.expand(3, 9))
    assert launches() == {"packed_product": 1}


def test_a_tensor_that_was_changed_while_it_was_away():
    model, x = nn.Linear(6, 9), torch.randn(3, 6)
    fast, tensors = compiled(model, freeze=True), [torch.randn(9, 6), torch.randn(9, 6)]
    for turn in range(4):
        model.weight.data = tensors[turn % 2]
        torch.testing.assert_close(fast(x), model(x))
        tensors[1 - turn % 2][-1] += 1
    assert launches() == {"packed_product": 1}


def test_programs_that_share_a_weight_all_see_its_change():
    model, inputs = nn.Linear(6, 9), [torch.randn(3, 6), torch.randn(40, 6)]
    fast = compiled(model, dynamic=False, freeze=True)
    for _ in range(3):
        for x in inputs:
            torch.testing.assert_close(fast(x), model(x))
        model.weight.data[-1] += 1
    assert npu.report().graphs == 2
    assert set(launches()) == {"packed_product"}


def test_a_package_that_writes_to_a_frozen_weight(tmp_path):
    class Doubling(nn.Module):
        def forward(self, weight):
            return weight[-1].mul_(2).sum()

    model, x = nn.Linear(6, 9), torch.randn(3, 6)
    double = npu.load(npu.export(Doubling(), (torch.ones(9, 6),), tmp_path / "double.npu"))
    fast = compiled(model, freeze=True)
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x))
        double(model.weight.data)
    assert launches()["packed_product"] == 1


def test_reading_weights_packs_them_again_at_most_once():
    model, x = nn.Linear(6, 9), torch.randn(3, 6)
    fast, packed = compiled(model, freeze=True), []
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x))
        packed.append(list(frozen._shared.values())[-1])
        torch.save(model.state_dict(), io.BytesIO())
    assert packed[1] is packed[2]


def test_statistics_that_eager_training_updates_are_folded_again():
    model, image = nn.Sequential(nn.Conv2d(3, 8, 1), normalised(8)), torch.randn(2, 3, 4, 4)
    fast = compiled(model, freeze=True)
    for _ in range(2):
        model.train()(image + 3)
        torch.testing.assert_close(model.eval()(image), fast(image))
    assert launches()["packed_product"] == 1


def test_state_without_a_version_that_another_graph_writes():
    with torch.inference_mode():
        model, x = nn.Linear(6, 9), torch.randn(3, 6)
        model.register_buffer("state", torch.zeros(3, 9))
        write = compiled(lambda model: model.state[-1].add_(1).sum(), freeze=True)
        read = compiled(lambda model: model(x) * model.state.exp(), freeze=True)
        for _ in range(3):
            torch.testing.assert_close(read(model), model(x) * model.state.exp())
            write(model)
    assert launches()["packed_product"] == 1


def test_a_weight_that_moves_leaves_its_address_to_another():
    memory, x, models = torch.randn(9, 6).numpy(), torch.randn(3, 6), []
    run = compiled(lambda model, x: model(x), freeze=True)
    for _ in range(2):
        memory[-1] += 1
        models.append(model := nn.Linear(6, 9))
        model.weight = nn.Parameter(torch.from_numpy(memory))
        torch.testing.assert_close(run(model, x), model(x))
        model.share_memory()
    assert launches() == {"packed_product": 1}


def test_instances_have_their_own_weights_and_free_them():
    x, models = torch.randn(3, 6), [nn.Linear(6, 9) for _ in range(2)]
    run = compiled(lambda model, x: model(x), freeze=True)
    for index in (0, 1, 0):
        torch.testing.assert_close(run(models[index], x), models[index](x))
    assert placed() == {"aicore": 1}
    values = [weakref.ref(value) for value in frozen._shared.values()]
    del models[1]
    gc.collect()
    assert [bool(value()) for value in values] == [True, False]


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        assert_like_eager(nn.Linear(6, 9), torch.randn(3, 6), options=FREEZE)
    assert launches() == {"packed_product": 1}


def test_training_reads_weights_in_place():
    model, x = nn.Linear(6, 9), torch.randn(3, 6)
    twin = copy.deepcopy(model)
    with torch.enable_grad():
        compiled(model, freeze=True)(x).square().sum().backward()
        twin(x).square().sum().backward()
    torch.testing.assert_close(model.weight.grad, twin.weight.grad)
    assert "packed_product" not in launches()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_models_in_halves(dtype):
    model, x = nn.Linear(32, 20).to(dtype), torch.randn(4, 32).to(dtype)
    assert_like_eager(model, x, options=FREEZE)
    assert launches()["packed_product"] == 1


@pytest.mark.parametrize("rows", [1, 9])
def test_fp16_halves_weights_of_any_magnitude(rows):
    model, x = nn.Linear(64, 32, bias=False), torch.randn(rows, 64)
    magnitudes = 2.0 ** torch.arange(-64, 64, 4)
    rounded = model.weight.mul(1024).half().float() / 1024
    model.weight.mul_(magnitudes[:, None])
    got = compiled(model, precision="fp16")(x)
    torch.testing.assert_close(got / magnitudes, x @ rounded.T)
    assert not torch.allclose(got, model(x), rtol=1e-5, atol=0)
    assert launches() == {"packed_product": 1}


def test_compare_allows_for_the_halving_that_was_asked_for():
    model, x = nn.Linear(2, 1, bias=False), torch.tensor([[1.0, -1.0]])
    model.weight.copy_(torch.tensor([1.0306, 1.0]))
    compared = npu.compare(model, x, options={"precision": "fp16"})
    assert compared.ops[0].error > 1e-3
    assert compared.first_mismatch is None


def test_a_package_packs_its_weights_when_it_first_runs(tmp_path):
    model, image = Vision().eval(), torch.randn(1, 3, 20, 20)
    npu.export(model, (image,), tmp_path / "model.npu", options=FREEZE)
    torch.compiler.reset()
    torch.testing.assert_close(npu.load(tmp_path / "model.npu")(image), model(image))
    assert launches()["direct_product"] == 1


def test_a_package_compares_none_of_its_mapped_weights(tmp_path, monkeypatch):
    model, x = nn.Linear(6, 9), torch.randn(3, 6)
    loaded = npu.load(npu.export(model, (x,), tmp_path / "model.npu", options=FREEZE))
    monkeypatch.delattr(watcher, "hashlib")
    for _ in range(2):
        torch.testing.assert_close(loaded(x), model(x))
    assert launches()["packed_product"]
