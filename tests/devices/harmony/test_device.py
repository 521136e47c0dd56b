"""`harmony` from Python, on Huawei's CPU runtime."""

import math
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import npu_codegen
import torch_npu_backend as npu
from check import fuzz_npu
from npu_codegen.formats.mindspore_lite import needed_for
from support import assert_like_eager, compiled, placed
from torch_npu_backend._devices.harmony import build, device
from torch_npu_backend._devices.host.device import HostDevice

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.filterwarnings("ignore:.*a phone's")]
HARMONY = {"device": "harmony"}
attend = functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def pytorch_takes_the_rest(monkeypatch):
    monkeypatch.setattr(HostDevice, "_compiler", None)


@pytest.fixture
def written(monkeypatch):
    """The tensors of the files that are built."""
    tensors, serialize = [], build.serialize

    def noting(inputs, outputs):
        tensors.extend(needed_for(outputs))
        return serialize(inputs, outputs)

    monkeypatch.setattr(build, "serialize", noting)
    return tensors


def check(function, *args, on=("aicore",), **options):
    assert_like_eager(function, *args, on=on, options=HARMONY | options, atol=2e-4, rtol=2e-4)
    assert not npu.report().taken_over


def test_floats():
    def function(x, w):
        y, size = x @ w, x.abs() + 0.1
        smooth = [y.sin(), y.cos(), x.erf(), x.expm1(), size.log(), size**1.7, size.rsqrt()]
        rows = [x.softmax(0), x.log_softmax(1), functional.rms_norm(x, [9]), (y * 0 + x).ceil()]
        return *smooth, *rows, functional.layer_norm(x + 100, [9]), functional.gelu(x), x.sigmoid()

    check(function, torch.randn(4, 9), torch.randn(9, 9))
    assert npu.report().mode == "cpu"


def test_integers_booleans_and_indices():
    def function(i, j, x):
        moved = x[:, j - 3], x.index_copy(1, j[:2], x[:, 4:6]), x.flip(1)
        return i * j - i.abs(), i.sum(0), i.amax(1), ((i < j) ^ (i == 2)).any(0), *moved

    check(function, torch.randint(-9, 9, (4, 5)), torch.tensor([3, 1, 0, 2, 8]), torch.randn(4, 9))


def test_values_that_the_runtime_gets_wrong_and_that_no_trial_met():
    def function(x):
        return x.amax(0), x.tanh(), functional.gelu(x, approximate="tanh")

    fast = compiled(function, fallback=False, **HARMONY)
    for x in (torch.rand(3, 20), -1 - torch.rand(3, 20), torch.randn(3, 20) * 1e12):
        torch.testing.assert_close(fast(x), function(x), atol=2e-4, rtol=2e-4)


def test_the_cosine_of_a_large_angle():
    def function(x, w):
        return (x @ w).cos()

    fast, x, w = compiled(function, fallback=False, **HARMONY), torch.randn(4, 9), torch.eye(9)
    for angles in (x, x * 1e5):
        torch.testing.assert_close(fast(angles, w), function(angles, w), atol=2e-4, rtol=0)


def test_zeros_that_may_have_underflowed_would_leave_the_npu():
    with pytest.warns(UserWarning, match="would take this call: a tensor's values are too small"):
        check(lambda x: (x @ x.T).relu(), torch.zeros(3, 4))


# Each has met a fault of the runtime.
@pytest.mark.parametrize("seed", [70, 103, 112, 124, 154, 248, 710])
def test_random_program(seed):
    assert fuzz_npu.judge(seed, HARMONY, 1e-3, dynamo=False) == ("stayed", "")


def test_rows_that_are_masked_whole_are_eagers_and_would_leave_the_npu():
    def function(q, shown):
        lowest = (q @ q.mT).masked_fill(~shown, torch.finfo().min).softmax(-1)
        return attend(q, q, q, shown), attend(q[0], q[0], q[0], shown), lowest

    shown = torch.ones(5, 5).tril().bool()
    shown[2] = False
    with pytest.warns(UserWarning, match="a phone's CPU would take this call"):
        check(function, torch.randn(1, 2, 5, 8), shown)


def test_ordinary_masks_and_a_spelled_out_gelu_would_stay_on_the_npu():
    def function(q, shown, added):
        x = q + 30
        gelu = 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0))))
        return attend(q, q, q, shown), attend(q, q, q, added), attend(q, q, q, is_causal=True), gelu

    shown = torch.ones(5, 5).tril().bool()
    with warnings.catch_warnings(action="error", category=UserWarning):
        check(function, torch.randn(1, 2, 5, 8), shown, torch.where(shown, 0, torch.finfo().min))


def test_bad_indices_raise_and_the_cpu_takes_what_the_file_cannot_hold():
    table = nn.Embedding(5, 4).requires_grad_(False)

    def function(ids, places, counts, x):
        return table(ids) + x[places], counts * counts, x.relu()

    fast, one, x = compiled(function, **HARMONY), torch.tensor([1, 2]), torch.randn(3, 4)
    fast(one, one + 0, one + 0, x)
    for ids, places in ((one + 3, one), (one - 2, one), (one + 2**32, one), (one, one - 5)):
        with pytest.raises(IndexError):
            fast(ids, places, one + 0, x)
    before = npu.report().taken_over
    with pytest.warns(UserWarning):
        for counts, y in ((one << 20, x), (one << 40, x), (one + 0, x * math.nan)):
            given = one, one + 0, counts, y
            torch.testing.assert_close(fast(*given), function(*given), equal_nan=True)
    assert npu.report().taken_over == before + 3 and set(placed()) == {"aicore"}


def test_what_nnrt_lacks_goes_to_the_cpu_with_a_reason():
    def function(x, w):
        return functional.conv3d(x, w), (x @ x).long(), x @ x * 1e6

    check(function, torch.rand(1, 1, 3, 3, 3), torch.rand(1, 1, 2, 2, 2), on=("aicore", "cpu"))
    reasons = " ".join(fallback.reason for fallback in npu.report().fallbacks)
    assert all(words in reasons for words in ("axes over 2", "int32", "beyond float16's range"))


def test_a_convolution_may_follow_a_return_to_the_models_layout():
    def function(x, w):
        return functional.conv2d(functional.conv2d(x, w).flatten(1).view(1, 3, 8, 2), w, padding=1)

    check(function, torch.randn(1, 3, 6, 6), torch.randn(3, 3, 3, 3))


def images():
    first = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    second = [nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*first, *second, nn.Linear(8, 4)).eval(), torch.randn(2, 3, 12, 12)


@pytest.mark.parametrize(("precision", "stored"), [("auto", "float32"), ("fp16", "float16")])
def test_an_image_is_transposed_once(precision, stored, written, tmp_path):
    model, x = images()
    options = HARMONY | {"precision": precision, "dump_dir": tmp_path, "fallback": False}
    loaded = npu.load(npu.export(model, (x,), tmp_path / "model.npu", options=options))
    torch.testing.assert_close(loaded(x + 1), model(x + 1), atol=2e-3, rtol=0)
    assert [x.op for x in written].count("Transpose") == 1
    layers = [x for x in written if x.op in ("Conv2DFusion", "MatMulFusion")]
    assert [layer.inputs[1].dtype for layer in layers] == [stored] * 3
    assert next(tmp_path.rglob("*model.ms")).read_bytes()[4:8] == b"MSL2"


def test_float16_weights_outlive_other_models(monkeypatch):
    """The runtime would give a new model the freed weights of an old one."""
    built, load = [], device.HarmonyDevice.load
    monkeypatch.setattr(device.HarmonyDevice, "load", lambda *a: built.append(a) or load(*a))
    layer, x = nn.Conv2d(3, 8, 3).half().float(), torch.randn(1, 3, 8, 8)
    check(layer, x)
    for _ in range(100):
        load(*built[0])([x], [got := torch.empty(1, 8, 6, 6)], [])
        torch.testing.assert_close(got, layer(x))


def test_w8a8_layers_compute_in_int8(written):
    model, x = images()
    small = npu.quantize(model, [x], scheme="w8a8")
    assert_like_eager(small, x, options=HARMONY, atol=0.02, rtol=0)
    layers = [x for x in written if x.op in ("Conv2DFusion", "MatMulFusion")]
    assert [layer.dtype for layer in layers] == ["int8"] * 3
    with pytest.raises(npu.UnsupportedError, match="no quantization scheme 'w8'"):
        compiled(npu.quantize(nn.Linear(4, 4), scheme="w8"), **HARMONY)(torch.rand(2, 4))


def test_export_needs_no_runtime_and_the_first_load_tries_the_file(monkeypatch, tmp_path):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    with monkeypatch.context() as patch:
        patch.delenv("MINDSPORE_LITE_HOME")
        patch.setattr(device, "LARGEST_UNSIGNED", 100)
        with pytest.warns(UserWarning) as caught:
            path = npu.export(model, (x,), tmp_path / "model.npu", options=HARMONY)
        assert all(any(s in str(w.message) for w in caught) for s in ("not tried", "Over 200"))
        with pytest.raises(npu.DeviceError, match="MINDSPORE_LITE_HOME"):
            npu.load(path)
    torch.testing.assert_close(npu.load(path)(x), model(x))


def test_too_many_inputs(monkeypatch):
    monkeypatch.setattr(build, "MOST_PORTS", 2)
    with pytest.raises(npu.UnsupportedError, match="at most 2 inputs and outputs each"):
        compiled(lambda a, b, c: a @ b @ c, **HARMONY)(*torch.rand(3, 2, 2).unbind())


@pytest.mark.filterwarnings("ignore:.*PyTorch will run")
def test_auto_never_takes_it():
    assert [d.available for d in npu.devices() if d.name == "harmony"] == [True]
    compiled(lambda x: x + 1)(torch.rand(2))
    assert npu.report().device == "host"


def test_only_the_registry_names_it():
    roots = [Path(package.__file__).parent for package in (npu, npu_codegen)]
    naming = [
        path.name
        for root in roots
        for path in root.rglob("*.*")
        if not {"harmony", "__pycache__"} & set(path.relative_to(root).parts)
        and b"harmony" in path.read_bytes().lower()
    ]
    assert naming == ["registry.py"]
