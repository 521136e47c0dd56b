"""Our bytes against those of the onnx package."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from npu_codegen.render.onnx import proto


@pytest.mark.parametrize("dtype", proto.ELEMENT_TYPES)
@pytest.mark.parametrize("shape", [(), (1,), (3, 200)])
def test_tensors_and_declarations(dtype, shape):
    array = np.ones(shape, dtype)
    want = numpy_helper.from_array(array, "x")
    assert onnx.TensorProto.FromString(proto.tensor(array, "x")) == want
    declared = onnx.ValueInfoProto.FromString(proto.declaration("x", dtype, shape))
    assert declared == helper.make_tensor_value_info("x", want.data_type, shape)


def test_attributes():
    attrs = {"axis": -1, "zero": 0, "epsilon": 1e-12, "pads": (0, -2, 2**40), "perm": [1]}
    node = onnx.NodeProto.FromString(proto.node("Op", ["a", "b"], "y", attrs))
    assert node == helper.make_node("Op", ["a", "b"], ["y"], "y", **attrs)
