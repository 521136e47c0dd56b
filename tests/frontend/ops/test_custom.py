import re
import subprocess
from pathlib import Path

import pytest
import torch

import torch_npu_backend as npu
from support import compiled, placed
from torch_npu_backend._devices.toolchain import find_compiler
from torch_npu_backend._frontend.ops import custom

SOURCE = """
#include <ATen/dlpack.h>
extern "C" int both(const DLTensor* in, DLTensor* out) {
  const float *a = (float*)in[0].data, *b = (float*)in[1].data;
  for (int64_t i = 0; i < in[0].shape[0] * in[0].shape[1]; i++) {
    if (a[i] > 100) return -7;
    ((float*)out[0].data)[i] = a[i] + b[i] * *(double*)in[2].data;
    ((bool*)out[1].data)[i] = a[i] < b[i];
  }
  return 0;
}
"""


@torch.library.custom_op("test_custom::both", mutates_args=())
def both(a: torch.Tensor, b: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    return (a + b * scale).contiguous(), (a < b).contiguous()


both.register_fake(lambda a, b, _: (a.new_empty(a.shape), a.new_empty(a.shape, dtype=torch.bool)))


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    monkeypatch.setattr(custom, "KERNELS", {})


def model(a, b):
    total, less = both(a.t(), b * 2, 0.5)
    return total * less, both(b, b, 3.0)[0]


def test_the_documented_example():
    text = (Path(__file__).parents[3] / "docs" / "custom-kernels.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {"__name__": __name__})
    assert (npu.report().regions, placed()["custom"]) == (1, 1)


@pytest.mark.parametrize("form", ["text", "file", "library"])
def test_kernel_runs_inside_the_region(form, tmp_path):
    file = tmp_path / "mon noyau é.cpp"
    file.write_text(SOURCE)
    if form == "library":
        include, built = Path(torch.__file__).parent / "include", file.with_suffix(".so")
        command = [*find_compiler().command, "-shared", "-fPIC", "-I", include, file, "-o", built]
        subprocess.run(command, check=True)
        npu.custom_kernel("test_custom::both", symbol="both", library=built)
    else:
        source = SOURCE if form == "text" else str(file)
        npu.custom_kernel(torch.ops.test_custom.both, symbol="both", source=source)
    fast = compiled(model, dynamic=form == "text")
    for rows in (3, 5) if form == "text" else (3,):
        a, b = torch.randn(7, rows), torch.randn(rows, 7)
        torch.testing.assert_close(fast(a, b), model(a, b))
    assert (npu.report().regions, placed()) == (1, {"aicore": 2, "custom": 2})
    assert "custom" in {kernel["kind"] for kernel in npu.report().kernels}


def test_a_changed_kernel_is_not_read_from_the_cache():
    a, results = torch.ones(2, 2), []
    for source in (SOURCE, SOURCE.replace("a[i] +", "a[i] -")):
        torch.compiler.reset()
        npu.custom_kernel(both, symbol="both", source=source)
        results.append(compiled(lambda a: both(a, a, 3.0)[0])(a)[0, 0].item())
    assert results == [4, -2]


def test_a_status_other_than_zero_raises_and_the_next_call_works():
    npu.custom_kernel(both, symbol="both", source=SOURCE)
    fast, a = compiled(model), torch.randn(4, 4)
    with pytest.raises(npu.DeviceError, match=r"test_custom\.both.*test_custom\.py.*returned -7"):
        fast(a + 1000, a)
    torch.testing.assert_close(fast(a, a), model(a, a))


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (SOURCE.replace("return 0", "return nought"), npu.CompileError, "nought"),
        (SOURCE.replace('extern "C"', ""), npu.DeviceError, 'no function both; is it extern "C"'),
    ],
    ids=["syntax", "linkage"],
)
def test_a_kernel_that_cannot_be_used_says_why(source, error, message):
    npu.custom_kernel(both, symbol="both", source=source)
    with pytest.raises(error, match=message):
        compiled(model)(torch.randn(4, 4), torch.randn(4, 4))


@pytest.mark.parametrize(
    ("op", "given", "message"),
    [
        (both, {"symbol": "f(); //", "source": SOURCE}, "name of a C function"),
        (both, {"symbol": "both"}, "either source= or library="),
        (both, {"symbol": "both", "library": "missing.so"}, "missing.so"),
        ("no::such_op", {"symbol": "both", "source": SOURCE}, "no::such_op"),
        (torch.ops.aten.relu_.default, {"symbol": "f", "source": SOURCE}, "write to no argument"),
        (torch.ops.aten.cat.default, {"symbol": "f", "source": SOURCE}, r"List\[Tensor\]"),
    ],
)
def test_bad_registrations(op, given, message):
    with pytest.raises(npu.NpuError, match=message):
        npu.custom_kernel(op, **given)
