"""For someone with an Ascend card and CANN: `pytest -m ascend_hardware`."""

import re

import pytest
import torch

import accuracy
import torch_npu_backend as npu
import zoo
from ascend_support import FAMILIES, LIBRARY_OPS, assert_on_ascend, fused, launched, on_ascend
from npu_codegen.targets.ascend import dispatch
from npu_codegen.targets.ascend.signatures import SIGNATURES
from support import placed
from torch_npu_backend._api import cli
from torch_npu_backend._devices.ascend.cann import find_cann

pytestmark = pytest.mark.ascend_hardware


@pytest.fixture(autouse=True)
def card():
    device = next(device for device in npu.devices() if device.name == "ascend")
    if not device.available:
        pytest.skip(device.reason)


def test_the_table_of_signatures_matches_the_installed_headers():
    def plain(type):
        return re.sub(r"\bconst\b|\s", "", type)

    headers = (find_cann().root / "include/aclnnop").rglob("*.h")
    text = "".join(path.read_text(errors="replace") for path in headers)
    for name, signature in SIGNATURES.items():
        declared = re.search(rf"aclnnStatus\s+{name}GetWorkspaceSize\s*\(([^)]*)\)", text)
        assert declared, f"no header declares {name}"
        types = [plain(re.sub(r"\w+\s*$", "", parameter)) for parameter in declared[1].split(",")]
        ours = [*map(plain, signature.parameters.values()), "uint64_t*", "aclOpExecutor**"]
        assert types == ours, name


def test_selftest(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_NPU_BACKEND_CACHE_DIR", str(tmp_path))  # `auto` stays as it was
    assert cli.main(["selftest", "--device", "ascend"]) == 0


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_family_as_library_ops(family, monkeypatch):
    monkeypatch.setattr(dispatch, "_fused", lambda nest: None)
    assert_on_ascend(family, *FAMILIES[family](), cache_dir=None)
    assert not fused()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_family_with_kernels(family):
    assert_on_ascend(family, *FAMILIES[family](), streams=3)
    assert fused()


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_whole_model(name, streams):
    result = accuracy.measure(zoo.load(name), {"device": "ascend", "streams": streams})
    assert (result.fallbacks, result.regions) == ([], 1)
    assert result.error <= 1e-4 and launched() - fused() <= LIBRARY_OPS


def test_float_status():
    fast = on_ascend(lambda x: x + x, check_overflow=True)
    npu.clear_float_status()
    fast(torch.ones(64, dtype=torch.float16))
    assert not npu.float_status().overflow
    fast(torch.full((64,), 60000, dtype=torch.float16))
    assert npu.float_status().op == "aten.add.Tensor" and set(placed()) == {"aicore"}
    npu.clear_float_status()
