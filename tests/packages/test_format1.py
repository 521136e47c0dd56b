"""What the first release stored still opens, and gives the answers that it gave then.

On most machines the `host` programs are also rebuilt, from the source that they carry.
"""

import tarfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_npu_backend as npu
from ascend_double import toolkit
from support import placed

FIXTURES = Path(__file__).parents[1] / "fixtures"  # see make_format1.py there

pytestmark = pytest.mark.filterwarnings("error:.*export it again")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format1")
    with tarfile.open(FIXTURES / "format1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_old_answers(loaded, answers, **tolerances):
    for call, answer in torch.load(answers):
        assert_close(loaded(*call), answer, **tolerances)


def test_the_earliest_package():
    loaded, x = npu.load(FIXTURES / "format1.npu"), torch.randn(5, 4)
    y = torch.relu(x * torch.arange(4.0) + 1)
    assert_close(loaded(x), {"sum": y.tanh().sum(1), "first": y[0]})
    assert placed() == {"aicore": 4, "cpu": 1}


@pytest.mark.parametrize("weights", ["internal", "combined", "individual"])
def test_host_with_state_and_dynamic_sizes(stored, weights):
    loaded = npu.load(stored / f"host_{weights}.npu")
    for _ in range(2):
        assert_old_answers(loaded, stored / f"host_{weights}.pt")
        loaded.reset_state()
    assert placed()["aicore"] > placed()["cpu"] == 1


@pytest.mark.parametrize("weights", ["internal", "combined", "individual"])
def test_hexagon_with_state_dynamic_sizes_and_a_mask(stored, weights):
    if not any(d.name == "hexagon" and d.mode == "emulator" and d.available for d in npu.devices()):
        pytest.skip("needs hexagon's emulator")
    with pytest.warns(UserWarning, match="no trial, and the range .* export it again"):
        loaded = npu.load(stored / f"hexagon_{weights}.npu")
    for _ in range(2):
        assert_old_answers(loaded, stored / f"hexagon_{weights}.pt")
        loaded.reset_state()
    assert npu.report().device == "hexagon" and placed()["aicore"] > placed()["cpu"]
    with pytest.raises(npu.DeviceError, match="beyond float16's range"):
        loaded(torch.full((2, 8), 1e6), torch.zeros(2, 8))
    npu.load(stored / f"hexagon_{weights}.npu")  # with no second warning


def test_ascend(stored):
    if not toolkit.compiler_folder():
        pytest.skip("needs Huawei's compiler")
    with toolkit.installed() as runtime, pytest.warns(UserWarning, match="no trial"):
        assert_old_answers(npu.load(stored / "ascend.npu"), stored / "ascend.pt")
        assert runtime.kernels and set(placed()) == {"aicore"}


@pytest.mark.parametrize(("name", "places"), [("custom", {"aicore", "custom"}), ("w4", {"aicore"})])
def test_a_custom_kernel_and_packed_weights(stored, name, places):
    assert_old_answers(npu.load(stored / f"{name}.npu"), stored / f"{name}.pt")
    assert set(placed()) == places


@pytest.mark.parametrize("scheme", ["w8a8", "w4"])
def test_a_quantized_state_dict(stored, scheme):
    state, x, answer = torch.load(stored / f"state_{scheme}.pt")
    model = npu.quantize(nn.Sequential(nn.Linear(64, 16)), [torch.ones(1, 64)], scheme=scheme)
    model.load_state_dict(state)
    assert_close(model(x), answer)


def test_its_one_trace_stays_inside_its_tensors_at_size_one(stored):
    def function(argument, product, whole):
        whole += 1
        return argument[-2:] > 0, (product @ torch.eye(8))[1] * 2, whole.sum(0)

    loaded, (x, y, z) = npu.load(stored / "size_one.npu"), torch.randn(3, 3, 8)
    assert_old_answers(loaded, stored / "size_one.pt")
    ours, theirs = z[:1].clone(), z[:1].clone()
    with pytest.warns(UserWarning, match="at a size of 1 .* export it again"):
        for _ in range(2):
            assert_close(loaded(x, y, ours), function(x, y, theirs))
    for beyond in ((x[1:2], y, ours), (x, y[1:2], ours)):
        with pytest.raises(ValueError, match="reaches beyond a tensor"):
            loaded(*beyond)
    assert torch.equal(ours, theirs) and set(placed()) == {"aicore"}
