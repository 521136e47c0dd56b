"""Packages for a named chip, and the context models of Qualcomm's own tools, on the emulator."""

import shutil

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_npu_backend as npu
from support import placed
from torch_npu_backend._base.options import read_options
from torch_npu_backend._devices.hexagon import provider, vendor

pytestmark = pytest.mark.skipif(
    not provider.discover().available,
    reason="needs the hexagon extra, and a machine that it runs on",
)
FP16 = 5e-3  # the largest error over the largest value


def error(got, want):
    return ((got - want).abs().max() / want.abs().max()).item()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(16, 24), nn.Parameter(torch.randn(24))

    def forward(self, x):
        return {"y": torch.tanh(self.layer(x).relu()) * self.gain}


@torch.no_grad()
def test_a_package_for_a_named_chip(tmp_path):
    model, x = Model(), torch.randn(2, 16)
    options = {"device": "hexagon", "soc": "SM8750", "cpu_ops": ["aten.mul"]}
    with pytest.raises(npu.UnsupportedError, match="sets no limit for 'x'"):
        npu.export(model, (x,), tmp_path / "p", dynamic_shapes=[{0: Dim("n")}], options=options)
    shapes = [{0: Dim("n", max=3)}]
    npu.export(model, (x,), tmp_path / "a/model.npu", dynamic_shapes=shapes, options=options)
    path = shutil.move(tmp_path / "a/model.npu", tmp_path / "moved.npu")
    torch.compiler.reset()

    loaded = npu.load(path)
    for rows in (1, 2, 3):
        x = torch.randn(rows, 16)
        assert 0 < error(loaded(x)["y"], model(x)["y"]) < FP16
    assert (npu.report().device, npu.report().builds) == ("hexagon", 0)
    assert placed() == {"aicore": 3, "cpu": 1}
    with pytest.raises(ValueError, match="argument 'x' is 4"):
        loaded(torch.randn(4, 16))
    with pytest.raises(npu.DeviceError, match="beyond float16's range"):
        loaded(x * 1e9)
    with pytest.raises(npu.OptionError, match="built for the soc SM8750"):
        npu.load(path, options={"soc": "SM8650"})
    for spelling in ("sm-8750", "Snapdragon 8 Elite", 69):
        assert torch.equal(npu.load(path, options={"soc": spelling})(x)["y"], loaded(x)["y"])


@pytest.mark.parametrize("embedded", [True, False])
def test_a_context_model_from_qualcomms_tools(tmp_path, embedded):
    import onnx
    from onnx import helper

    x, weight = torch.randn(4, 16), torch.randn(16, 8)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [4, 16])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [4, 8])],
        [onnx.numpy_helper.from_array(weight.numpy(), "w")],
    )
    source, path = tmp_path / "source.onnx", tmp_path / "context.onnx"
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), source)
    save = {"enable": "1", "embed_mode": str(int(embedded)), "file_path": str(path)}
    chosen = provider.choose_provider(read_options(), provider.discover().mode)
    config = {f"ep.context_{key}": value for key, value in save.items()}
    vendor.open_session(source, chosen.kind, chosen.settings, config)

    loaded = npu.load(path)
    assert 0 < error(loaded(x), x @ weight) < FP16 and torch.equal(loaded(x=x), loaded(x))
    with pytest.raises(ValueError, match=r"'x' must have the shape \[4, 16\]"):
        loaded(x[:2])
    with pytest.raises(TypeError, match="'x' must have the dtype"):
        loaded(x.double())
    with pytest.raises(npu.PackageError, match="not a package"):
        npu.load(source)
    if embedded:
        path.write_bytes(path.read_bytes()[:-1000])
    else:
        next(tmp_path.glob("*.bin")).unlink()
    with pytest.raises(npu.PackageError, match="truncated" if embedded else "is missing"):
        npu.load(path)
