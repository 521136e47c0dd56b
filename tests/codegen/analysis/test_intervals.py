"""Bounds hold every value that an op can give from operands within their own bounds."""

import numpy as np
import pytest

from npu_codegen.analysis.constants import is_constant
from npu_codegen.analysis.intervals import Bounds, bounds_of, constant_bounds
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import TensorType, ancestors

SHAPE = (6, 8)
WEIGHT = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)


def weight():
    return ops.constant(TensorType(DType.f32, WEIGHT.shape), WEIGHT.tobytes())


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def rms(x):
    return x / np.sqrt((x * x).mean(1, keepdims=True))


def both(function):
    return function, function


def named(op, function):
    return (lambda *xs: ops.pointwise(op, *xs[: function.nin])), lambda *xs: function(
        *xs[: function.nin]
    )


CASES = {
    "sum and difference": both(lambda a, b: a + b - a * 3),
    "product": both(lambda a, b: a * b),
    "square": both(lambda a, b: a * a),
    "quotient": both(lambda a, b: a / b),
    **{op: named(op, getattr(np, op)) for op in ("exp", "log", "sqrt", "tanh", "floor", "sin")},
    **{op: named(op, getattr(np, op)) for op in ("abs", "maximum", "minimum")},
    "pow": named("pow", np.power),
    "row sums": (lambda a, b: ops.reduce(a, "sum", [1]), lambda a, b: a.sum(1)),
    "layer": (lambda a, b: composites.matmul(a, weight()), lambda a, b: a @ WEIGHT),
    "layer after a norm": (
        lambda a, b: composites.matmul(composites.rms_norm(a, [1], 0) * 2, weight()),
        lambda a, b: rms(a) * 2 @ WEIGHT,
    ),
    "columns of a norm": (
        lambda a, b: composites.matmul(ops.permute(composites.rms_norm(a, [1], 0), (1, 0)), b),
        lambda a, b: rms(a).T @ b,
    ),
    "weighted mean": (
        lambda a, b: composites.matmul(composites.softmax(a, 1), ops.permute(b, (1, 0))),
        lambda a, b: softmax(a) @ b.T,
    ),
    "log_softmax": (lambda a, b: composites.softmax(a, 1, True), lambda a, b: np.log(softmax(a))),
}


@pytest.mark.parametrize("name", CASES)
def test_values_lie_within_their_bounds(name):
    build, compute = CASES[name]
    random = np.random.default_rng(1)
    inputs = [ops.graph_input(TensorType(DType.f32, SHAPE), (8, 1)) for _ in range(2)]
    result, bounded = build(*inputs), 0
    for _ in range(100):
        ends = np.sort(random.uniform(-4, 8, (2, 2)))
        bounds = {node: Bounds(*pair) for node, pair in zip(inputs, ends.tolist(), strict=True)}
        for node in ancestors([result], inputs):
            operands = [bounds[source] for source in node.inputs]
            bounds[node] = constant_bounds(node) if is_constant(node) else bounds_of(node, operands)
        # The ends of a range are where a bound is met.
        operands = [random.choice([*pair, random.uniform(*pair)], SHAPE) for pair in ends]
        with np.errstate(all="ignore"):
            values = compute(*operands)
        slack = 1e-5 * np.abs(values)
        assert not (values + slack < bounds[result].low).any()
        assert not (values - slack > bounds[result].high).any()
        bounded += bounds[result].largest < np.inf
    assert bounded > 30
