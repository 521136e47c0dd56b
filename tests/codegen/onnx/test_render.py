"""The shape of rendered models. Their values are tested on the emulator, with the device."""

import math

import numpy as np
import onnx
import pytest

from npu_codegen.analysis.constants import value_of
from npu_codegen.ir import composites, control, ops
from npu_codegen.ir.composites import Window
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Output, TensorType
from npu_codegen.ir.sizes import dense_strides
from npu_codegen.passes.simplify import simplify
from npu_codegen.targets.hexagon.form import Form
from npu_codegen.targets.hexagon.legalize import legalize
from npu_codegen.targets.hexagon.model import render
from npu_codegen.targets.hexagon.target import TARGET
from npu_codegen.targets.refusals import refusal


def given(*shape, dtype=DType.f32):
    return ops.graph_input(TensorType(dtype, shape), dense_strides(shape))


def weight(*shape):
    values = np.random.default_rng(0).uniform(0.5, 1, shape).astype(np.float32)
    return ops.constant(TensorType(DType.f32, shape), values.tobytes())


def legal(inputs, *results, watched=True):
    outputs = [Output(result, dense_strides(result.shape)) for result in results]
    return legalize(simplify(Graph(inputs, outputs)), Form(watched))


@pytest.fixture
def model_of(tmp_path):
    def checked(inputs, *results):
        path = tmp_path / "model.onnx"
        render(legal(inputs, *results, watched=False).graph, path)
        onnx.checker.check_model(path, full_check=True)
        return onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True)

    return checked


def operators(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Identity"]


def test_batch_norm_folds_into_its_convolution(model_of):
    x, window = given(1, 8, 5, 32), Window((3, 3), (1, 1), (1, 1), (1, 1))
    y = composites.convolution(x, weight(8, 8, 3, 3), window, 1, (5, 32))
    mean, scale, bias = (weight(8, 1, 1) for _ in range(3))
    normal = (y - mean) * scale + bias
    assert operators(model_of([x], ops.pointwise("maximum", normal, 0))) == ["Conv", "Relu"]
    assert operators(model_of([x], 2 * (bias + scale * y) - 1)) == ["Conv"]
    # With another reader of the convolution, folding would compute it twice.
    assert operators(model_of([x], y * scale, y)) == ["Conv", "Mul"]


def test_a_linear_layer_is_one_operator(model_of):
    x = given(4, 32)
    y = composites.matmul(x, ops.permute(weight(64, 32), (1, 0))) + weight(64)
    views = ("Reshape", "Transpose")
    assert [op for op in operators(model_of([x], y)) if op not in views] == ["Conv"]


def test_rms_norm_is_whole_with_its_weight(model_of):
    x = given(4, 32)
    scale = 1 / ops.pointwise("sqrt", ops.reduce(x * x, "sum", [1]) / 32 + 1e-5)
    assert operators(model_of([x], weight(32) * (x * scale))) == ["RMSNormalization"]


def test_spelled_out_gelu_renders_as_gelu_does(model_of):
    x = given(16)
    whole = operators(model_of([x], ops.pointwise("gelu", x)))
    assert operators(model_of([x], x * 0.5 * (1 + ops.pointwise("erf", x / math.sqrt(2))))) == whole
    assert operators(model_of([x], x * 0.5 * (1 + ops.pointwise("erf", x / 2)))) != whole


def test_no_tensor_has_more_than_five_axes(model_of):
    x, y = given(2, 3, 2, 3, 2, 3, 2), given(2, 1, 2, 1, 2, 1, 2)
    mixed = ops.permute(x * y, (6, 4, 2, 0, 5, 3, 1))
    graph = model_of([x, y], ops.concat([mixed, ops.reduce(mixed, "sum", [4])], 4)).graph
    tensors = [*graph.input, *graph.value_info, *graph.output]
    assert max(len(tensor.type.tensor_type.shape.dim) for tensor in tensors) <= 5


def test_control_flow_and_custom_kernels_are_refused_by_name():
    x, parameter = given(4), given(4)
    branch = Graph([parameter], [Output(parameter + 1, (1,))])
    (chosen,) = control.cond(given(dtype=DType.bool), [x], branch, branch)
    assert refusal(TARGET, chosen.inputs[0]) == "the NPU has no control flow"
    (custom,) = composites.custom_call(ops.Function("", b"", "f", True), [x], [x.type], False)
    assert refusal(TARGET, custom.inputs[0]) == "its kernel is for the CPU"


def test_only_what_ends_in_a_softmax_is_a_mask():
    scores, mask = given(4, 4), given(4, 4)
    weights = composites.softmax(scores + mask, 1)
    assert legal([scores, mask], weights).limits[1].mask_levels
    for leak in (mask + 1, composites.softmax(scores - mask, 1), composites.softmax(mask * -1, 1)):
        assert not legal([scores, mask], weights, leak).limits[1].mask_levels


def test_integer_limits_rule_out_overflow_and_no_more():
    x, y, ids = (given(8, dtype=DType.i64) for _ in range(3))
    rows = ops.gather(weight(4, 2), [ops.check_index(ids, 4, wrap=False)], 0)
    graph = legal([x, y, ids], ops.reduce(x * x, "sum", [0]), ops.cast(y, DType.f32), rows)
    squared, narrowed, index = (limits.largest for limits in graph.limits)
    assert 2**22 < 8 * squared**2 <= 2**24  # the NPU adds integers up in float32
    assert 2048 / 4 < narrowed <= 2048
    assert index == 2**31 - 1


def test_what_the_bounds_prove_safe_is_not_measured():
    x = given(4, 32)
    normal = composites.rms_norm(x, [1], 1e-5)
    safe = legal([x], ops.pointwise("tanh", composites.matmul(normal, weight(32, 32)) + 1))
    assert not safe.measures
    unsafe = legal([x], ops.pointwise("tanh", composites.matmul(x, weight(32, 32)) + 1))
    assert unsafe.measures
    assert unsafe.graph.outputs[-1].value.shape == (1,)


def test_constants_are_evaluated_without_copying_weights():
    table = weight(4, 6)
    view = value_of(ops.slice_axis(ops.permute(table, (1, 0)), 0, 5, 3, -2))
    assert np.array_equal(view, value_of(table).T[::-2])
    assert np.shares_memory(view, value_of(table))
    assert value_of((ops.iota(4) - 3) / 2).tolist() == [-1, -1, 0, 0]
