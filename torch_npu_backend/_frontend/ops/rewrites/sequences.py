"""Ops that carry a value along an axis, and a loss that codecs compute as they run."""

from typing import Any

from npu_codegen.errors import Unsupported
from npu_codegen.ir import composites, ops
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import pointwise
from torch_npu_backend._frontend.ops.reductions import mean_over
from torch_npu_backend._frontend.ops.table import (
    Call,
    at_least_1d,
    axis_of,
    fixed,
    promoted,
    require_floats,
    rewrites,
    widened,
)

MOST_STEPS = 256  # each becomes ops of its own
LSTM = 2  # oneDNN's number for it
NO_REDUCTION, MEAN = 0, 1


@rewrites("cumsum")
def running_sum(call: Call, x: Node, dim: int) -> Node:
    """Each round doubles the number of terms in every sum, so float16 rounds only a few times."""
    x = widened(ops.cast(at_least_1d(x), call.dtype))
    (size,), distance = fixed(x.shape[axis := axis_of(dim, x)]), 1
    while distance < size:
        earlier, later = (ops.slice_axis(x, axis, at, size - distance) for at in (0, distance))
        x = ops.concat([ops.slice_axis(x, axis, 0, distance), earlier + later], axis)
        distance *= 2
    return ops.reshape(x, call.shape)


@rewrites("mkldnn_rnn_layer", when=lambda node: node.args[8:10] == ([], LSTM))
def lstm_layer(call: Call, *arguments: Any) -> list[Node | None]:
    """One direction of one layer. Tracing spells out GRUs and other LSTMs by itself."""
    x, from_input, from_hidden, *biases, hidden, cell = map(widened, arguments[:7])
    reverse, has_biases, batch = arguments[7], arguments[12], x.shape[1]
    steps, width = fixed(x.shape[0], hidden.shape[-1])
    if steps > MOST_STEPS:
        raise Unsupported(f"the NPU has no loops, and it takes over {MOST_STEPS} steps")
    given = composites.matmul(
        ops.reshape(x, (steps * batch, x.shape[2])), ops.permute(from_input, (1, 0))
    )
    given = given + (biases[0] + biases[1]) if has_biases else given
    given = ops.reshape(given, (steps, batch, 4 * width))
    hidden, cell = (ops.reshape(state, (batch, width)) for state in (hidden, cell))
    outputs = {}
    for step in reversed(range(steps)) if reverse else range(steps):
        gates = composites.matmul(hidden, ops.permute(from_hidden, (1, 0)))
        gates = gates + ops.reshape(ops.slice_axis(given, 0, step, 1), gates.shape)
        opened = pointwise("sigmoid", gates)
        admit, keep, show = (ops.slice_axis(opened, 1, at * width, width) for at in (0, 1, 3))
        cell = keep * cell + admit * pointwise("tanh", ops.slice_axis(gates, 1, 2 * width, width))
        hidden = show * pointwise("tanh", cell)
        outputs[step] = ops.reshape(hidden, (1, batch, width))
    results = ops.concat([outputs[step] for step in range(steps)], 0), hidden, cell
    return [*(ops.reshape(y, call.shape_of(at)) for at, y in enumerate(results)), None]


@rewrites("mse_loss")
def squared_error(call: Call, x: Node, target: Node, reduction: int) -> Node:
    require_floats(x, target)
    difference = promoted(x, call.dtype) - promoted(target, call.dtype)
    squares, axes = difference * difference, range(difference.rank)
    if reduction == NO_REDUCTION:
        return squares
    total = mean_over(squares, axes) if reduction == MEAN else ops.reduce(squares, "sum", axes)
    return ops.reshape(total, ())
