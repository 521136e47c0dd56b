"""Devices that other packages add."""

import pytest
import torch

import torch_npu_backend as npu
from support import assert_like_eager, compiled
from torch_npu_backend._base import registry


def test_a_device_is_chosen_by_its_name_in_any_case(install):
    install(f"MyToy = {registry.BUILT_IN['host']}")
    assert_like_eager(lambda x: x + 1, torch.randn(3), options={"device": "MyToy"})


def test_a_device_that_cannot_be_imported_is_only_unavailable(install):
    install("toy = absent_sdk:Toy")
    toy = npu.devices()[-1]
    assert (toy.name, toy.available) == ("toy", False) and "absent_sdk" in toy.reason
    with pytest.warns(UserWarning, match="passes over toy.*absent_sdk"):
        assert_like_eager(lambda x: x + 1, torch.randn(3))
    with pytest.raises(npu.DeviceError, match=r"toy device is unavailable.*absent_sdk"):
        compiled(lambda x: x + 2, device="toy")(torch.randn(3))


@pytest.mark.parametrize("method", ["__init__", "info"])
def test_auto_passes_over_a_device_whose_discovery_raises(install, tmp_path, method):
    (tmp_path / f"toy_{method}.py").write_text(
        "from torch_npu_backend._devices.host.device import HostDevice\n"
        f"class Toy(HostDevice):\n    def {method}(self, *_): raise OSError('no driver')\n"
    )
    install(f"toy = toy_{method}:Toy")
    npu.backend.reset()  # so that it warns again
    with pytest.warns(UserWarning, match="passes over toy.*no driver"):
        assert_like_eager(lambda x: x + 1, torch.randn(3))
    assert npu.report().device == "host"
